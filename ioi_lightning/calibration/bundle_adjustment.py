"""Bundle adjustment on feature tracks.

Each track is a free 3D point in a link's frame, with a Gaussian prior around the matched surface sample. Cables and
mounts that the URDF lacks therefore still constrain the link's motion.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.matching import Tolerance, match_tracks
from ioi_lightning.calibration.parameters import TRANSLATION, Estimate
from ioi_lightning.calibration.projection_jacobian import compute_camera_jacobian
from ioi_lightning.calibration.tracking import TRACK_LENGTH, Tracks

_MIN_TOLERANCE_PIXELS = 3
_POINT_STEPS = 2


class NormalEquations(NamedTuple):
    """A least-squares term, whose Gauss-Newton step solves ``hessian @ step = -gradient``."""

    hessian: np.ndarray
    gradient: np.ndarray


class TrackBundle:
    """The optimal 3D point of each of N tracks, under a fixed ``estimate``.

    Args:
        tolerance: Its ``position`` is a fraction of ``body.size`` here, and not a number of pixels.
    """

    def __init__(
        self, body: Body, observations: Observations, tracks: Tracks, estimate: Estimate, tolerance: Tolerance
    ) -> None:
        frames, pose_indices = np.unique(tracks.frames, return_inverse=True)
        self._estimate = estimate
        self._tracks = tracks
        self._pose_indices = pose_indices.reshape(tracks.frames.shape)
        self._posed = PosedBody.from_frames(body, observations, frames, estimate.correction)

        samples = body.dense_samples
        pixel_tolerance = max(tolerance.position * self._posed.compute_apparent_size(estimate), _MIN_TOLERANCE_PIXELS)
        (matches,), _ = match_tracks(
            estimate.camera.projection_matrix[None],
            self._posed.poses,
            self._pose_indices,
            replace(tracks, pixels=estimate.undistort(tracks.pixels)),
            samples,
            tolerance._replace(position=pixel_tolerance),
        )
        self._links = samples.links[matches, None]
        self._point_means = samples.points[matches]
        normals = samples.normals[matches]
        # The prior is weaker along the surface, so that the gaps between samples do not bias the estimate.
        anisotropy = 0.25 * np.eye(3) + 0.75 * normals[:, :, None] * normals[:, None]
        self._point_precision = anisotropy / (body.size * tolerance.position) ** 2
        self._pixel_std = tolerance.compute_motion_pixels(tracks) * np.sqrt(TRACK_LENGTH)

        self._points = self._point_means.copy()
        for _ in range(_POINT_STEPS):
            self._linearize()
            gradient = self._point_jacobian.mT @ self._residuals + self._compute_prior_gradient()
            self._points -= np.linalg.solve(self._compute_point_hessian(), gradient)[..., 0]
        self._linearize()
        deviations = self._points - self._point_means
        self._prior_costs = np.einsum("ni,nij,nj->n", deviations, self._point_precision, deviations)
        self._reprojection_costs = (self._residuals**2).sum((1, 2))

    def _linearize(self) -> None:
        """Update the whitened residuals (N, 2 * TRACK_LENGTH, 1) and their Jacobian by each track's point."""
        estimate = self._estimate
        self._world_points = self._posed.transform_points(self._pose_indices, self._links, self._points[:, None])
        d_camera_point = compute_camera_jacobian(estimate, self._world_points)[..., TRANSLATION]
        camera_from_link = estimate.camera.rotation @ self._posed.poses[self._pose_indices, self._links, :3, :3]
        self._point_jacobian = self._whiten(d_camera_point @ camera_from_link)
        self._residuals = self._whiten((estimate.project(self._world_points) - self._tracks.pixels)[..., None])

    def _whiten(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), 2 * TRACK_LENGTH, -1) / self._pixel_std[:, None, None]

    def _compute_prior_gradient(self) -> np.ndarray:
        return self._point_precision @ (self._points - self._point_means)[..., None]

    def _compute_point_hessian(self) -> np.ndarray:
        return self._point_jacobian.mT @ self._point_jacobian + self._point_precision

    @property
    def support(self) -> np.ndarray:
        """(N,) soft inlier scores in (0, 1]. A track with an error of one tolerance scores 0.5."""
        return 1 / (1 + self._reprojection_costs + self._prior_costs)

    @property
    def reprojection_errors(self) -> np.ndarray:
        """(N,) root mean square reprojection errors, in pixels."""
        return np.sqrt(self._reprojection_costs / TRACK_LENGTH) * self._pixel_std

    def build_normal_equations(self) -> NormalEquations:
        """Return the normal equations with Geman-McClure weights. The Schur complement eliminates the points."""
        jacobian = self._posed.compute_jacobian(self._estimate, self._pose_indices, self._links, self._world_points)
        augmented = np.concatenate([self._whiten(jacobian), self._residuals], -1)  # [J | r]
        cross_terms = self._point_jacobian.mT @ augmented
        cross_terms[..., -1:] += self._compute_prior_gradient()
        eliminated = np.linalg.solve(self._compute_point_hessian(), cross_terms)
        weights = self.support[:, None, None] ** 2
        system = np.tensordot(augmented * weights, augmented, ((0, 1), (0, 1)))
        system -= np.tensordot(cross_terms * weights, eliminated, ((0, 1), (0, 1)))
        return NormalEquations(system[:-1, :-1], system[:-1, -1])
