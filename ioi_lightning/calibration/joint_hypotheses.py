"""Discrete hypotheses that local optimization cannot reach: reversed signs, offsets of 90 degrees, and large lags."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.parameters import Prior, RobotCorrection

MAX_LAG = 15
_QUARTER_TURNS = np.pi * np.array([0.5, -0.5, 1, -1])


class JointHypothesis(NamedTuple):
    """A value of ``RobotCorrection.gain`` and ``RobotCorrection.offset`` for one joint."""

    joint: int
    gain: float
    offset: float
    is_rotated: bool = False
    """Whether ``offset`` includes a rotation by 90 or 180 degrees."""

    def apply(self, correction: RobotCorrection) -> RobotCorrection:
        """Return ``correction`` with this joint's values replaced."""
        mask = np.arange(len(correction.gain)) == self.joint
        gain = np.where(mask, self.gain, correction.gain)
        offset = np.where(mask, self.offset, correction.offset)
        return correction._replace(gain=gain, offset=offset)

    def apply_to_prior(self, prior: Prior) -> Prior:
        """Return ``prior`` with this joint's mean replaced."""
        return replace(prior, correction=self.apply(prior.correction))

    def is_applied(self, correction: RobotCorrection) -> bool:
        """Return whether ``correction`` has this joint's values."""
        return bool(correction.gain[self.joint] == self.gain and correction.offset[self.joint] == self.offset)


def list_joint_hypotheses(body: Body, observations: Observations, prior: Prior, joint: int) -> list[JointHypothesis]:
    """Return the distinct hypotheses that keep ``joint`` approximately within its limits, the most likely first."""
    lower, upper = body.joint_limits[joint]
    pivot = body.pivot[joint]
    unchanged = JointHypothesis(joint, 1, 0)

    def reflect_about(center: float) -> JointHypothesis:
        return JointHypothesis(joint, -1, 2 * (center - pivot))

    if body.is_root_joint[joint]:  # the camera pose absorbs this joint's offset
        return [unchanged, reflect_about(body.mapping_offsets[joint])]
    centers = [body.mapping_offsets[joint], pivot, 0.0]
    if np.isfinite(upper - lower):
        centers.append((lower + upper) / 2)
    hypotheses = [unchanged, *map(reflect_about, centers)]
    if body.is_revolute[joint]:
        for base in hypotheses[:2]:
            hypotheses += [base._replace(offset=base.offset + angle, is_rotated=True) for angle in _QUARTER_TURNS]

    centered_values = observations.joints[:, joint] - pivot
    margin = 1.75 * prior.offset_std[joint]
    feasible: list[JointHypothesis] = []
    for hypothesis in hypotheses:
        values = pivot + hypothesis.offset + hypothesis.gain * centered_values
        is_duplicate = any(
            other.gain == hypothesis.gain and abs(other.offset - hypothesis.offset) < margin for other in feasible
        )
        if lower - margin <= values.min() and values.max() <= upper + margin and not is_duplicate:
            feasible.append(hypothesis)
    centering_offset = (lower + upper) / 2 - pivot
    return feasible or [JointHypothesis(joint, 1, centering_offset), JointHypothesis(joint, -1, centering_offset)]


def compute_displacement(
    body: Body, observations: Observations, correction: RobotCorrection, hypothesis: JointHypothesis
) -> float:
    """Return the mean distance by which ``hypothesis`` moves one robot arm's surface, relative to ``body.size``."""
    frames = observations.keyframes.frames
    before = PosedBody.from_frames(body, observations, frames, correction)
    after = PosedBody.from_frames(body, observations, frames, hypothesis.apply(correction))
    displacements = after.transform_samples(body.sparse_samples) - before.transform_samples(body.sparse_samples)
    return float(np.linalg.norm(displacements, axis=-1).mean()) * len(body.arms) / body.size


def estimate_lag(body: Body, observations: Observations, correction: RobotCorrection) -> float:
    """Return the integer lag with the highest rank correlation of track speed and robot speed. It needs no camera."""
    tracks = observations.training_tracks
    pixel_distances = np.linalg.norm(np.diff(tracks.pixels, axis=1), axis=-1)
    is_segment = np.diff(tracks.frames, axis=1) > 0
    segment_frames = np.stack([tracks.frames[:, :-1][is_segment], tracks.frames[:, 1:][is_segment]])  # 2 segments
    timesteps = observations.timesteps[segment_frames]
    durations = timesteps[1] - timesteps[0]
    track_speed_ranks = rankdata(pixel_distances[is_segment] / durations)

    all_frames = np.arange(len(observations.timesteps))
    posed = PosedBody.from_frames(body, observations, all_frames, correction._replace(lag=0.0))
    samples = body.sparse_samples
    world_points = posed.transform_points(all_frames[:, None], samples.links[::8], samples.points[::8])
    displacements = np.diff(world_points, axis=0, prepend=world_points[:1])
    path_length = np.cumsum(np.linalg.norm(displacements, axis=-1).mean(1))

    def compute_correlation(lag: int) -> float:
        lagged = np.clip(timesteps - lag, *observations.clip_bounds[segment_frames[0]].T)
        start, end = np.interp(lagged, observations.timesteps, path_length)
        return float((track_speed_ranks - track_speed_ranks.mean()) @ rankdata((end - start) / durations))

    lags = sorted(range(-MAX_LAG, MAX_LAG + 1), key=abs)  # the smallest lag wins a tie
    return float(max(lags, key=compute_correlation))
