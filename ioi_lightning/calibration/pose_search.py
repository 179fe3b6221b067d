"""Global camera search, as in preemptive RANSAC: samples cameras from single tracks, then prunes and refines them."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.evidence import MIN_KEYPOINTS, Observations
from ioi_lightning.calibration.keypoints import sample_keypoint_cameras
from ioi_lightning.calibration.matching import MATCHED_INDICES, Tolerance, match_tracks
from ioi_lightning.calibration.motion_consistency import MotionConsistency
from ioi_lightning.calibration.parameters import FOCAL, MIN_DEPTH, POSE, Estimate, Prior, update_camera
from ioi_lightning.calibration.priors import sample_intrinsics
from ioi_lightning.calibration.projection_jacobian import compute_pinhole_jacobian
from ioi_lightning.calibration.tracking import Tracks
from ioi_lightning.render.camera import Camera

_SAMPLE_COUNT = 4000
_ROUNDS = (
    (160, 48, Tolerance(32, 0.16)),
    (80, 96, Tolerance(20, 0.10)),
    (30, 160, Tolerance(12, 0.06)),
)
"""The number of cameras, the number of tracks and the tolerance of each round."""
_STEPS_PER_ROUND = 5
_DAMPING = 4


def search_cameras(body: Body, observations: Observations, prior: Prior, max_count: int) -> list[Estimate]:
    """Return up to ``max_count`` distinct coarse estimates, the best first. The robot is fixed at the prior mean."""
    posed = PosedBody.from_frames(body, observations, np.arange(len(observations.timesteps)), prior.correction)
    consistency = MotionConsistency(body, observations, prior.correction)

    def select_best(cameras: Camera, tracks: Tracks, tolerance: Tolerance, count: int) -> Camera:
        _, costs = _match(cameras, posed, tracks, tolerance)
        support = (1 / (1 + costs)).mean(1)
        shortlist = np.argsort(-support)[: 4 * count]
        scores = support[shortlist] * (1 - consistency.compute_static_ratios(cameras.select(shortlist)))
        return _suppress_duplicates(cameras.select(shortlist[np.argsort(-scores)]), body.size, count)

    keypoints = [keypoint for keypoint in observations.keypoints if body.is_moving_link[keypoint.link]]
    if len(keypoints) >= MIN_KEYPOINTS:
        cameras = sample_keypoint_cameras(body, keypoints, prior, observations.size)
    else:
        cameras = _sample_cameras(posed, observations.training_tracks, prior, observations.size)
    if not len(cameras.intrinsics):
        return []
    for camera_count, track_count, tolerance in _ROUNDS:
        tracks = observations.training_tracks.subsample(track_count)
        cameras = select_best(cameras, tracks, tolerance, camera_count)
        for _ in range(_STEPS_PER_ROUND):
            cameras = _take_step(cameras, posed, tracks, tolerance, prior)
    cameras = select_best(cameras, tracks, tolerance, max_count)
    return [Estimate(cameras.select(index), prior.correction) for index in range(len(cameras.intrinsics))]


def _match(cameras: Camera, posed: PosedBody, tracks: Tracks, tolerance: Tolerance) -> tuple[np.ndarray, np.ndarray]:
    samples = posed.body.sparse_samples
    return match_tracks(cameras.projection_matrix, posed.poses, tracks.frames, tracks, samples, tolerance)


def _sample_cameras(posed: PosedBody, tracks: Tracks, prior: Prior, size: tuple[int, int]) -> Camera:
    """Sample a batch of cameras, each from a random track, surface point, focal length and viewing direction.

    The track's direction then determines the camera's roll, and its length determines the distance.
    """
    generator = np.random.default_rng(0)
    samples = posed.body.sparse_samples
    tracks = tracks[generator.choice(len(tracks), _SAMPLE_COUNT, p=tracks.extent / tracks.extent.sum())]
    indices = generator.integers(len(samples.links), size=(_SAMPLE_COUNT, 1))
    endpoints = posed.transform_points(tracks.frames[:, [0, -1]], samples.links[indices], samples.points[indices])
    intrinsics = sample_intrinsics(prior, _SAMPLE_COUNT, generator)
    cameras = Camera.from_parameters(intrinsics, np.eye(4), size, MIN_DEPTH)

    rays = _normalize(np.insert(cameras.normalize(tracks.pixels[:, [0, -1]]), 2, 1, axis=-1))
    camera_axes, angles = _build_triad(rays.mean(1), rays[:, 1] - rays[:, 0])
    view_directions = generator.normal(size=(_SAMPLE_COUNT, 3))
    world_axes, distances = _build_triad(view_directions, endpoints[:, 1] - endpoints[:, 0])
    poses = np.tile(np.eye(4), (_SAMPLE_COUNT, 1, 1))
    poses[:, :3, :3] = camera_axes.mT @ world_axes
    camera_midpoints = camera_axes[:, 0] * (distances / angles)[:, None]
    poses[:, :3, 3] = camera_midpoints - np.einsum("cij,cj->ci", poses[:, :3, :3], endpoints.mean(1))
    is_valid = (distances > MIN_DEPTH * angles) & (angles > 1e-3)
    return replace(cameras, camera_from_world=poses).select(is_valid)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _build_triad(view: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal axes (C, 3, 3) from ``view`` and the perpendicular part of ``motion``, and its length."""
    view = _normalize(view)
    perpendicular = motion - view * (view * motion).sum(-1, keepdims=True)
    length = np.maximum(np.linalg.norm(perpendicular, axis=-1), 1e-12)
    direction = _normalize(perpendicular)
    return np.stack([view, direction, np.cross(view, direction)], 1), length


def _take_step(cameras: Camera, posed: PosedBody, tracks: Tracks, tolerance: Tolerance, prior: Prior) -> Camera:
    """Match the tracks, and take one reweighted Gauss-Newton step on each camera's pose and focal length."""
    samples = posed.body.sparse_samples
    matches, costs = _match(cameras, posed, tracks, tolerance)
    camera_count = len(matches)
    pose_indices = tracks.frames[:, None, MATCHED_INDICES]
    world_points = posed.transform_points(pose_indices, samples.links[:, None], samples.points[:, None])
    world_points = world_points[np.arange(len(tracks)), matches]  # cameras tracks points 3
    camera_points = cameras.transform_points(world_points.reshape(camera_count, -1, 3)).reshape(world_points.shape)
    jacobian = compute_pinhole_jacobian(camera_points, cameras.focal_length[:, None, None])
    pixels = jacobian[..., FOCAL] + cameras.principal_point[:, None, None]
    residuals = pixels - tracks.pixels[:, MATCHED_INDICES]

    # As in the matching cost, a track's mean offset and the remainder have separate tolerances.
    augmented = np.concatenate([jacobian, residuals[..., None]], -1)  # [J | r]
    mean = augmented.mean(2, keepdims=True)
    motion_tolerance = tolerance.compute_motion_pixels(tracks)[:, None, None, None]
    augmented = (augmented - mean) / motion_tolerance + mean / tolerance.position
    augmented = (augmented / (1 + costs)[..., None, None, None]).reshape(camera_count, -1, 8)
    system = augmented.mT @ augmented
    focal_precision = max(prior.focal_std, 1e-6) ** -2
    system[:, FOCAL, FOCAL] += focal_precision
    system[:, FOCAL, -1] += focal_precision * np.log(cameras.focal_length[:, 0] / prior.intrinsics[0])
    steps = -np.linalg.solve(system[:, :-1, :-1] + _DAMPING * np.eye(7), system[:, :-1, -1:])[..., 0]
    return update_camera(cameras, steps[:, POSE], steps[:, FOCAL:])


def _suppress_duplicates(cameras: Camera, robot_size: float, max_count: int) -> Camera:
    """Return the first ``max_count`` cameras whose pose is not close to an earlier one (non-maximum suppression)."""
    quaternions = Rotation.from_matrix(cameras.rotation).as_quat()
    positions = cameras.position
    kept: list[int] = []
    for index in range(len(quaternions)):
        is_aligned = np.abs(quaternions[kept] @ quaternions[index]) > np.cos(np.radians(10) / 2)
        is_nearby = np.linalg.norm(positions[kept] - positions[index], axis=1) < 0.15 * robot_size
        if not (is_aligned & is_nearby).any():
            kept.append(index)
        if len(kept) == max_count:
            break
    return cameras.select(np.array(kept, int))
