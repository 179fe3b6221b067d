"""Pinhole cameras in OpenCV's axes: x right, y down, z forward. The top left pixel's center is at (0.5, 0.5)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

ORTHOGRAPHIC_VIEWS = {
    "front": ((0, 1, 0), (0, 0, -1), (-1, 0, 0)),
    "side": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
    "top": ((0, 1, 0), (1, 0, 0), (0, 0, -1)),
}
"""Each view's right, down and forward axes, in a world with z up and the robot facing +x."""

_PARAMETER_ROWS = (0, 1, 0, 1)
_PARAMETER_COLUMNS = (0, 1, 2, 2)


@dataclass(frozen=True)
class Camera:
    """A pinhole camera, or a batch of B cameras, such as one for each frame.

    A single camera takes points of any shape (..., D). A batch takes (B, N, D).
    """

    intrinsics: np.ndarray
    """(3, 3) or (B, 3, 3) camera matrix. Focal lengths are in pixels, or in pixels per metre if orthographic."""
    camera_from_world: np.ndarray
    """(4, 4) or (B, 4, 4) extrinsics."""
    size: tuple[int, int]
    """Image height and width."""
    orthographic: bool = False
    """Whether the rasterizers omit the perspective division. The projection methods always apply it."""
    near: float = 0.01
    """Depth of a perspective camera's near plane. Triangles are clipped to it, and points' depths are clamped to it."""

    @classmethod
    def from_parameters(
        cls,
        parameters: np.ndarray | Sequence[float],
        camera_from_world: np.ndarray,
        size: tuple[int, int],
        near: float = near,
    ) -> Camera:
        """Build a perspective camera from ``parameters``, which are (4,) or (B, 4): fx, fy, cx and cy."""
        intrinsics = np.zeros((*np.shape(parameters)[:-1], 3, 3))
        intrinsics[..., _PARAMETER_ROWS, _PARAMETER_COLUMNS] = parameters
        intrinsics[..., 2, 2] = 1
        return cls(intrinsics, camera_from_world, size, near=near)

    @property
    def parameters(self) -> np.ndarray:
        """(..., 4) fx, fy, cx and cy."""
        return self.intrinsics[..., _PARAMETER_ROWS, _PARAMETER_COLUMNS]

    @property
    def focal_length(self) -> np.ndarray:
        """(..., 2) fx and fy."""
        return self.intrinsics.diagonal(axis1=-2, axis2=-1)[..., :2]

    @property
    def principal_point(self) -> np.ndarray:
        """(..., 2) cx and cy."""
        return self.intrinsics[..., :2, 2]

    @property
    def rotation(self) -> np.ndarray:
        """(..., 3, 3) rotation from world axes to camera axes."""
        return self.camera_from_world[..., :3, :3]

    @property
    def position(self) -> np.ndarray:
        """(..., 3) optical center in the world."""
        return -np.einsum("...ji,...j->...i", self.rotation, self.camera_from_world[..., :3, 3])

    @property
    def projection_matrix(self) -> np.ndarray:
        """(..., 3, 4) matrix K [R | t]."""
        return self.intrinsics @ self.camera_from_world[..., :3, :]

    def resize(self, size: tuple[int, int]) -> Camera:
        """Return the camera of the same image after resizing it to ``size``."""
        scale = np.array([[size[1] / self.size[1]], [size[0] / self.size[0]], [1.0]])
        return replace(self, intrinsics=self.intrinsics * scale, size=size)

    def broadcast(self, batch_size: int) -> Camera:
        """Return a batch of ``batch_size`` cameras in contiguous float64 arrays, as the rasterizers require."""
        intrinsics = np.array(np.broadcast_to(self.intrinsics, (batch_size, 3, 3)), float, order="C")
        camera_from_world = np.array(np.broadcast_to(self.camera_from_world, (batch_size, 4, 4)), float, order="C")
        return replace(self, intrinsics=intrinsics, camera_from_world=camera_from_world)

    def select(self, indices: int | slice | np.ndarray) -> Camera:
        """Return the cameras of a batch at ``indices``."""
        return replace(self, intrinsics=self.intrinsics[indices], camera_from_world=self.camera_from_world[indices])

    def transform_poses(self, world_from_part: np.ndarray) -> np.ndarray:
        """Return the contiguous ``camera_from_part`` for poses (B, parts, 4, 4)."""
        return np.ascontiguousarray(self.camera_from_world.reshape(-1, 1, 4, 4) @ world_from_part)

    def transform_points(self, world_points: np.ndarray) -> np.ndarray:
        """Transform points from the world frame to the camera frame."""
        return world_points @ self.rotation.swapaxes(-1, -2) + _add_point_axis(self.camera_from_world[..., :3, 3])

    def project_normalized(self, world_points: np.ndarray) -> np.ndarray:
        """Project points to normalized image coordinates (x / z, y / z)."""
        points = self.transform_points(world_points)
        return points[..., :2] / np.maximum(points[..., 2:], self.near)

    def project(self, world_points: np.ndarray) -> np.ndarray:
        """Project points to pixel coordinates (x, y)."""
        return self.denormalize(self.project_normalized(world_points))

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to normalized image coordinates."""
        return (pixels - _add_point_axis(self.principal_point)) / _add_point_axis(self.focal_length)

    def denormalize(self, normalized: np.ndarray) -> np.ndarray:
        """Convert normalized image coordinates to pixel coordinates."""
        return normalized * _add_point_axis(self.focal_length) + _add_point_axis(self.principal_point)


def _add_point_axis(vectors: np.ndarray) -> np.ndarray:
    """Reshape a batch's vectors (B, D) to broadcast against points (B, N, D). A single vector is unchanged."""
    return vectors[:, None] if vectors.ndim == 2 else vectors


def build_orthographic_camera(view: str, workspace: np.ndarray, size: tuple[int, int]) -> Camera:
    """Build the camera of ``view`` in which the box ``workspace`` (2, 3) is centered and fills the image."""
    rotation = np.array(ORTHOGRAPHIC_VIEWS[view], float)
    low, high = np.asarray(workspace, float)
    width, height, depth = np.abs(rotation) @ (high - low)
    pixels_per_metre = min(size[1] / width, size[0] / height)
    camera_from_world = np.eye(4)
    camera_from_world[:3, :3] = rotation
    camera_from_world[:3, 3] = -rotation @ (low + high) / 2 + (0, 0, depth)
    return Camera(build_intrinsics(pixels_per_metre, size), camera_from_world, size, orthographic=True)


def build_intrinsics(focal_length: float, size: tuple[int, int]) -> np.ndarray:
    """Build a (3, 3) camera matrix with square pixels and the principal point at the image center."""
    return np.array([[focal_length, 0, size[1] / 2], [0, focal_length, size[0] / 2], [0, 0, 1]], float)


def look_at(eye: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return ``camera_from_world`` of a camera at ``eye`` that points at ``target``, with the world's z axis up."""
    forward = (target - eye) / np.linalg.norm(target - eye)
    right = np.cross(forward, (0.0, 0.0, 1.0))
    right /= np.linalg.norm(right)
    camera_from_world = np.eye(4)
    camera_from_world[:3, :3] = right, np.cross(forward, right), forward
    camera_from_world[:3, 3] = -camera_from_world[:3, :3] @ eye
    return camera_from_world


class Calibration(NamedTuple):
    """Intrinsics and extrinsics for each frame and each camera that is tiled into it. T = 1 applies to all frames."""

    intrinsics: np.ndarray
    """(T, cameras, 3, 3), in the pixels of one tile."""
    camera_from_world: np.ndarray
    """(T, cameras, 4, 4)."""

    def rows(self, rows: slice | np.ndarray) -> Calibration:
        """Return the calibration of the frames with the indices ``rows``."""
        if len(self.intrinsics) == 1:
            return self
        return Calibration(self.intrinsics[rows], self.camera_from_world[rows])

    def cameras(self, size: tuple[int, int]) -> list[Camera]:
        """Return a ``Camera`` for each tile of a frame of ``size``, from left to right."""
        tile_count = self.intrinsics.shape[1]
        tile_size = size[0], size[1] // tile_count
        return [
            Camera(self.intrinsics[:, tile], self.camera_from_world[:, tile], tile_size) for tile in range(tile_count)
        ]

    def project(self, points: np.ndarray, tile: int = 0) -> np.ndarray:
        """Project one world point for each frame, (T, 3), to pixel coordinates (T, 2) within the tile ``tile``."""
        camera = Camera(self.intrinsics[:, tile], self.camera_from_world[:, tile], size=(0, 0), near=-np.inf)
        return camera.project(points[..., None, :])[:, 0]
