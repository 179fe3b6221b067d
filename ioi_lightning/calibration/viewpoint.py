"""Refines a camera pose by direct photometric alignment of robot renders with frames in which the joints are known.

It needs no calibration and no mask. Each frame is modelled as a multiple of the render's brightness plus a smooth
background, so the robot's true colours may be unknown. Coarse-to-fine blur widens the basin of convergence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from ioi_lightning.render.camera import Camera, build_intrinsics
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer

_RESOLUTION = 64
"""The shorter side of the images that are compared. Blur sigmas are in pixels at this size."""
_COARSE_SIGMA = 3.0
_MEDIUM_SIGMA = 1.5
_FINE_SIGMA = 0.6
_MAX_FRAMES = 3
_STEPS_PER_SIGMA = 5
_RELATIVE_DAMPINGS = (1e-5, 3e-3, 0.1)
_MAX_UNEXPLAINED_VARIANCE = 0.15
"""If a fit leaves more than this fraction of the frames' variance unexplained, further initializations are tried."""
_MAX_COST_RATIO = 0.85
"""Shadows and uneven lighting can give a slightly wrong camera up to 10% less cost than the true one."""


@dataclass(frozen=True)
class Viewpoint:
    """A resolution-independent camera with a central principal point. The field names are keys of exported models."""

    camera_from_world: np.ndarray
    focal: float
    """fx, in units of the frame's shorter side."""
    aspect: float = 1.0
    """fy / fx."""

    def to_camera(self, size: tuple[int, int]) -> Camera:
        """Return the camera for frames of ``size``."""
        intrinsics = build_intrinsics(self.focal * min(size), size)
        intrinsics[1, 1] *= self.aspect
        return Camera(intrinsics, self.camera_from_world, size)

    def apply_step(self, step: np.ndarray, pivot: np.ndarray) -> Viewpoint:
        """Move the camera relative to the world point ``pivot``.

        Args:
            step: (6,) a rotation vector about ``pivot``, a translation parallel to the image (2), and the log of the
                magnification by approaching ``pivot``. Their effects on the image are nearly independent.
        """
        from scipy.spatial.transform import Rotation

        camera_pivot = self.camera_from_world[:3] @ np.append(pivot, 1)
        translation = camera_pivot[2] / self.focal * np.append(step[3:5], 0) / 2
        camera_pivot = (camera_pivot + translation) * (1, 1, np.exp(-step[5]))
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_rotvec(step[:3]).as_matrix() @ self.camera_from_world[:3, :3]
        pose[:3, 3] = camera_pivot - pose[:3, :3] @ pivot
        return replace(self, camera_from_world=pose)

    def apply_dolly_zoom(self, factor: float, pivot: np.ndarray) -> Viewpoint:
        """Scale the focal length and the depth of ``pivot`` by ``factor``, which preserves the image scale there."""
        moved = self.apply_step(np.array([0, 0, 0, 0, 0, -np.log(factor)]), pivot)
        return replace(moved, focal=self.focal * factor)


def refine_viewpoint(mesh: Mesh, poses: np.ndarray, frames: np.ndarray, nominal: Viewpoint) -> Viewpoint:
    """Return the viewpoint that best explains the last few ``frames``, if it is clearly better than ``nominal``.

    Args:
        poses: (T, links, 4, 4) ``world_from_link`` in each frame.
        frames: (T, H, W, 3) uint8.
        nominal: The dataset's nominal viewpoint, which is the initialization and the fallback.
    """
    alignment = _PhotometricAlignment(mesh, poses[-_MAX_FRAMES:], frames[-_MAX_FRAMES:])
    refined = alignment.search(nominal)
    refined_cost, nominal_cost = alignment.compute_costs([refined, nominal], _FINE_SIGMA)
    return refined if refined_cost < _MAX_COST_RATIO * nominal_cost else nominal


class _PhotometricAlignment:
    """The least-squares problem of explaining ``frames`` (T, H, W, 3) by renders of ``mesh`` in ``poses``."""

    def __init__(self, mesh: Mesh, poses: np.ndarray, frames: np.ndarray) -> None:
        self._mesh = mesh
        self._poses = poses
        self._frames = np.moveaxis(frames, -1, 1).astype(np.float32) / 255  # T 3 H W
        height, width = frames.shape[1:3]
        scale = _RESOLUTION / min(height, width)
        self._size = round(height * scale), round(width * scale)
        self._pivot = mesh.compute_bounds(poses).mean(0)
        self._variance = np.var(self._blur_frames(_FINE_SIGMA), -1).mean() + 1e-12

    def compute_costs(self, viewpoints: Sequence[Viewpoint], sigma: float) -> np.ndarray:
        """Return the mean squared residual of each of ``viewpoints``, at the blur ``sigma``."""
        return np.square(self._compute_residuals(viewpoints, sigma, self._blur_frames(sigma))).mean(1)

    def search(self, nominal: Viewpoint) -> Viewpoint:
        """Optimize from several initializations near ``nominal`` until one fits well, and return the best."""
        # The background misleads optimization at a coarse blur, so a grid search at a finer blur comes first.
        rolls = [np.append(nominal.camera_from_world[:3, 2] * angle, np.zeros(3)) for angle in (-0.3, 0.0, 0.3)]
        translations = [np.array([0, 0, 0, x, y, 0]) for x, y in product((-0.1, 0.0, 0.1), repeat=2)]
        grid = [
            nominal.apply_step(roll + translation, self._pivot) for roll, translation in product(rolls, translations)
        ]
        grid_costs = self.compute_costs(grid, _MEDIUM_SIGMA)
        sigmas = (_MEDIUM_SIGMA, _FINE_SIGMA)
        attempts = [(grid[grid_costs.argmin()], sigmas), (nominal, (_COARSE_SIGMA, *sigmas))]
        attempts += [(grid[index], sigmas) for index in grid_costs.argsort()[1:4]]
        results = []
        for start, schedule in attempts:
            cost, viewpoint = self._optimize(start, schedule)
            results.append((cost, viewpoint))
            if cost < _MAX_UNEXPLAINED_VARIANCE * self._variance:
                break
        return min(results, key=lambda result: result[0])[1]

    def _optimize(self, viewpoint: Viewpoint, sigmas: Sequence[float]) -> tuple[float, Viewpoint]:
        """Run Levenberg-Marquardt with finite differences at each of ``sigmas``. Return the final cost and result."""
        for sigma in sigmas:
            target = self._blur_frames(sigma)
            residual = self._compute_residuals([viewpoint], sigma, target)[0]
            delta = sigma / 60
            for _ in range(_STEPS_PER_SIGMA):
                delta = -delta  # alternating forward and backward differences cancels their bias
                perturbed = [viewpoint.apply_step(delta * axis, self._pivot) for axis in np.eye(6)]
                jacobian = (self._compute_residuals(perturbed, sigma, target) - residual) / delta
                candidates = [viewpoint.apply_step(step, self._pivot) for step in _solve_steps(jacobian, residual)]
                residuals = self._compute_residuals(candidates, sigma, target)
                best = int(np.argmin(np.square(residuals).sum(1)))
                improvement = 1 - np.square(residuals[best]).sum() / (np.square(residual).sum() + 1e-12)
                if improvement > 0:
                    viewpoint = candidates[best]
                    residual = residuals[best]
                if improvement < 0.003:
                    break
        return float(np.mean(residual**2)), viewpoint

    def _blur_frames(self, sigma: float) -> np.ndarray:
        """Return the blurred and subsampled frames, (T, 3, pixels)."""
        blur_y = _build_blur_matrix(self._size[0], self._frames.shape[2], sigma)
        blur_x = _build_blur_matrix(self._size[1], self._frames.shape[3], sigma)
        return (blur_y @ self._frames @ blur_x.T).reshape(len(self._frames), 3, -1)

    def _compute_residuals(self, viewpoints: Sequence[Viewpoint], sigma: float, target: np.ndarray) -> np.ndarray:
        """Return (viewpoints, T * 3 * pixels) residuals of ``target``, regressed on each render and a smooth basis."""
        frame_count = len(self._poses)
        extrinsics = np.repeat([viewpoint.camera_from_world for viewpoint in viewpoints], frame_count, 0)
        camera = replace(viewpoints[0].to_camera(self._size), camera_from_world=extrinsics)
        poses = np.tile(self._poses, (len(viewpoints), 1, 1, 1))
        rgb = Renderer(samples=1 if sigma > 1 else 2)(self._mesh, poses, camera).rgb
        brightness = rgb @ np.full(3, 1 / (3 * 255), np.float32)
        blur_y, blur_x = (_build_blur_matrix(length, length, sigma) for length in self._size)
        render = (blur_y @ brightness @ blur_x.T).reshape(len(viewpoints), frame_count, 1, -1)
        basis = _build_dct_basis(len(blur_y), len(blur_x), 2 if sigma > 1 else 6)
        render = render - render @ basis @ basis.T
        target = target - target @ basis @ basis.T
        gain = (render * target).sum(-1, keepdims=True) / (np.square(render).sum(-1, keepdims=True) + 1e-6)
        return (target - gain * render).reshape(len(viewpoints), -1)


def _solve_steps(jacobian: np.ndarray, residual: np.ndarray) -> list[np.ndarray]:
    """Return an over-relaxed step of bounded size for each damping. ``jacobian`` is (6, residuals)."""
    hessian = jacobian @ jacobian.T
    steps = []
    for relative_damping in _RELATIVE_DAMPINGS:
        damping = hessian.trace() * relative_damping + 1e-9
        step = -np.linalg.solve(hessian + damping * np.eye(6), jacobian @ residual)
        steps.append(1.3 * step / max(1.0, np.abs(step).max() / 0.12))
    return steps


@cache
def _build_blur_matrix(length: int, source_length: int, sigma: float) -> np.ndarray:
    """Return (samples, source_length) weights that blur and subsample an axis. ``sigma`` is relative to ``length``."""
    sample_count = max(4, round(length / max(1.0, sigma)))
    offsets = (np.arange(sample_count)[:, None] + 0.5) / sample_count - (np.arange(source_length) + 0.5) / source_length
    weights = np.exp(-0.5 * (offsets * length / sigma) ** 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _build_dct_basis(height: int, width: int, frequency_count: int) -> np.ndarray:
    """Return the (height * width, frequency_count ** 2) orthonormal DCT basis of the lowest frequencies."""
    frequencies = np.arange(frequency_count)
    basis_y, basis_x = (np.cos(np.pi * np.outer((np.arange(n) + 0.5) / n, frequencies)) for n in (height, width))
    basis = np.kron(basis_y, basis_x)
    return (basis / np.linalg.norm(basis, axis=0)).astype(np.float32)
