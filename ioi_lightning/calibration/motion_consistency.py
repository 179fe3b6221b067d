"""Detects cameras that project moving links onto static image texture, as most wrong cameras do."""

import numpy as np

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.parameters import MIN_DEPTH, Estimate, RobotCorrection, compute_distortion_scale
from ioi_lightning.render.camera import Camera

_MIN_MOTION_PIXELS = 1.5


class MotionConsistency:
    """Compares the projected motion of the robot's surface with the keyframes' motion labels."""

    def __init__(self, body: Body, observations: Observations, correction: RobotCorrection) -> None:
        frames = observations.keyframes.frames
        posed = PosedBody.from_frames(body, observations, np.concatenate([frames, frames + 1]), correction)
        world_points = posed.transform_samples(body.sparse_samples)
        self._homogeneous_points = np.insert(world_points, 3, 1, axis=-1).reshape(-1, 4).T.astype(np.float32)
        self._keyframe_indices = np.arange(len(frames)).repeat(len(body.sparse_samples.links))
        # Points outside the image are clamped to the border of zeros, where they are ignored.
        self._labels = np.pad(observations.keyframes.motion_labels, ((0, 0), (1, 1), (1, 1)))

    def compute_static_ratios(self, cameras: Camera, distortion: float = 0.0) -> np.ndarray:
        """Return, for each of a batch of ``cameras``, the fraction of moving points that lie on static texture.

        Points with an ambiguous label are ignored, and the fraction has Laplace smoothing.
        """
        # This is ``Camera.project`` in float32 and with the points on the last axis, for millions of projections.
        points = cameras.camera_from_world[:, :3].astype(np.float32) @ self._homogeneous_points
        normalized = points[:, :2] / np.maximum(points[:, 2:], np.float32(1e-6))
        if distortion:
            normalized *= compute_distortion_scale(normalized.mT, distortion).mT
        intrinsics = cameras.parameters.astype(np.float32)[..., None]
        before, after = np.split(normalized * intrinsics[:, :2] + intrinsics[:, 2:], 2, -1)
        is_in_front = points[:, 2, : before.shape[-1]] > MIN_DEPTH
        is_moving = is_in_front & (np.abs(after - before).max(1) > _MIN_MOTION_PIXELS)
        columns = np.clip(before[:, 0] + 1, 0, self._labels.shape[2] - 1).astype(int)
        rows = np.clip(before[:, 1] + 1, 0, self._labels.shape[1] - 1).astype(int)
        labels = self._labels[self._keyframe_indices, rows, columns] * is_moving
        return ((labels < 0).sum(1) + 1) / ((labels != 0).sum(1) + 2)


def compute_static_ratio(body: Body, observations: Observations, estimate: Estimate) -> float:
    """Return the fraction of the robot's moving points that ``estimate`` projects onto static texture."""
    consistency = MotionConsistency(body, observations, estimate.correction)
    return float(consistency.compute_static_ratios(estimate.camera.broadcast(1), estimate.distortion)[0])
