"""Data association: matches each track to the surface sample whose projected path is most similar."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ioi_lightning.calibration.body import SurfaceSamples
from ioi_lightning.calibration.parameters import MIN_DEPTH
from ioi_lightning.calibration.tracking import TRACK_LENGTH, Tracks

MATCHED_INDICES = [0, TRACK_LENGTH // 2, TRACK_LENGTH - 1]
"""The points of a track that are compared: its first, middle and last."""


class Tolerance(NamedTuple):
    """The scales of the two terms of the matching cost."""

    position: float
    """The mean offset between a track and its sample's path, in pixels."""
    motion: float
    """The difference that remains after removing that offset, as a fraction of the track's extent."""

    def compute_motion_pixels(self, tracks: Tracks) -> np.ndarray:
        """Return ``motion`` in pixels, for each of ``tracks``."""
        return self.motion * (tracks.extent + 10)


def match_tracks(
    projections: np.ndarray,
    poses: np.ndarray,
    pose_indices: np.ndarray,
    tracks: Tracks,
    samples: SurfaceSamples,
    tolerance: Tolerance,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the best of ``samples`` for each of C cameras and N tracks, by exhaustive search.

    Args:
        projections: (C, 3, 4) projection matrices.
        poses: (F, links, 4, 4) ``world_from_link``.
        pose_indices: (N, TRACK_LENGTH) index into ``poses`` for each point of each track.

    Returns:
        The sample indices (C, N), and their costs (C, N) in squared tolerances.
    """
    links, link_starts = np.unique(samples.links, return_index=True)
    camera_positions = -np.linalg.solve(projections[..., :3], projections[..., 3:])[..., 0]
    float_arguments = (
        projections,
        camera_positions,
        poses[:, links, :3],
        tracks.pixels[:, MATCHED_INDICES],
        np.concatenate([samples.points, samples.normals], 1).T,
        np.full(len(tracks), tolerance.position) ** -2.0,
        tolerance.compute_motion_pixels(tracks) ** -2.0 / len(MATCHED_INDICES),
    )
    return _match_tracks(
        np.ascontiguousarray(pose_indices[:, MATCHED_INDICES], np.int64),
        np.append(link_starts, len(samples.links)).astype(np.uint64),
        *(np.ascontiguousarray(array, np.float32) for array in float_arguments),
    )


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _match_tracks(
    pose_indices: np.ndarray,
    link_starts: np.ndarray,
    projections: np.ndarray,
    camera_positions: np.ndarray,
    poses: np.ndarray,
    pixels: np.ndarray,
    samples: np.ndarray,
    position_weights: np.ndarray,
    motion_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """``samples`` is (6, samples): points and normals, transposed so that the inner loop vectorizes."""
    best_indices = np.empty((len(projections), len(pose_indices)), np.int64)
    best_costs = np.empty((len(projections), len(pose_indices)), np.float32)
    costs = np.empty(samples.shape[1], np.float32)
    third = np.float32(1 / 3)
    for camera in range(len(projections)):
        projection = projections[camera]
        for track in range(len(pose_indices)):
            position_weight = position_weights[track]
            motion_weight = motion_weights[track]
            for link in range(len(link_starts) - 1):
                first = _load_view(projection, poses[pose_indices[track, 0], link], pixels[track, 0])
                middle = _load_view(projection, poses[pose_indices[track, 1], link], pixels[track, 1])
                last = _load_view(projection, poses[pose_indices[track, 2], link], pixels[track, 2])
                eye = _transform_to_link(poses[pose_indices[track, 1], link], camera_positions[camera])
                for index in range(link_starts[link], link_starts[link + 1]):
                    point = samples[0, index], samples[1, index], samples[2, index]
                    u0, v0 = _compute_residual(first, point)
                    u1, v1 = _compute_residual(middle, point)
                    u2, v2 = _compute_residual(last, point)
                    u = (u0 + u1 + u2) * third
                    v = (v0 + v1 + v2) * third
                    motion_error = (u0 - u) ** 2 + (u1 - u) ** 2 + (u2 - u) ** 2
                    motion_error += (v0 - v) ** 2 + (v1 - v) ** 2 + (v2 - v) ** 2
                    normal_dot_view = (eye[0] - point[0]) * samples[3, index] + (eye[1] - point[1]) * samples[4, index]
                    normal_dot_view += (eye[2] - point[2]) * samples[5, index]
                    back_face_penalty = np.float32(normal_dot_view < 0)
                    costs[index] = position_weight * (u * u + v * v) + motion_weight * motion_error + back_face_penalty
            best_index = 0
            best_cost = costs[0]
            for index in range(len(costs)):
                if costs[index] < best_cost:
                    best_index = index
                    best_cost = costs[index]
            best_indices[camera, track] = best_index
            best_costs[camera, track] = best_cost
    return best_indices, best_costs


@njit(cache=True, nogil=True, fastmath=True, forceinline=True)
def _load_view(projection: np.ndarray, pose: np.ndarray, pixel: np.ndarray) -> tuple:
    """Return the rows of ``projection @ pose`` and the observed ``pixel``, as tuples so that they stay in registers."""
    return (
        _multiply_row(projection[0], pose),
        _multiply_row(projection[1], pose),
        _multiply_row(projection[2], pose),
        (pixel[0], pixel[1]),
    )


@njit(cache=True, nogil=True, fastmath=True, forceinline=True)
def _multiply_row(row: np.ndarray, pose: np.ndarray) -> tuple:
    return (
        row[0] * pose[0, 0] + row[1] * pose[1, 0] + row[2] * pose[2, 0],
        row[0] * pose[0, 1] + row[1] * pose[1, 1] + row[2] * pose[2, 1],
        row[0] * pose[0, 2] + row[1] * pose[1, 2] + row[2] * pose[2, 2],
        row[0] * pose[0, 3] + row[1] * pose[1, 3] + row[2] * pose[2, 3] + row[3],
    )


@njit(cache=True, nogil=True, fastmath=True, forceinline=True)
def _transform_to_link(world_from_link: np.ndarray, point: np.ndarray) -> tuple:
    x = point[0] - world_from_link[0, 3]
    y = point[1] - world_from_link[1, 3]
    z = point[2] - world_from_link[2, 3]
    return (
        x * world_from_link[0, 0] + y * world_from_link[1, 0] + z * world_from_link[2, 0],
        x * world_from_link[0, 1] + y * world_from_link[1, 1] + z * world_from_link[2, 1],
        x * world_from_link[0, 2] + y * world_from_link[1, 2] + z * world_from_link[2, 2],
    )


@njit(cache=True, nogil=True, fastmath=True, forceinline=True, error_model="numpy")
def _compute_residual(view: tuple, point: tuple) -> tuple:
    """Return the reprojection residual of ``point``. It is very large for a point before the near plane."""
    x_row, y_row, z_row, pixel = view
    x, y, z = point
    depth = z_row[0] * x + z_row[1] * y + z_row[2] * z + z_row[3]
    inverse_depth = np.float32(1) / (depth if depth > np.float32(MIN_DEPTH) else np.float32(1e-6))
    return (
        (x_row[0] * x + x_row[1] * y + x_row[2] * z + x_row[3]) * inverse_depth - pixel[0],
        (y_row[0] * x + y_row[1] * y + y_row[2] * z + y_row[3]) * inverse_depth - pixel[1],
    )
