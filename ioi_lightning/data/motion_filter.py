"""Separates the clips in which the robot moves from those in which it is idle, without decoding any video."""

import numpy as np

from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.storage import cache

MIN_RANGE_FRACTION = 0.015
"""The motion threshold as a fraction of a joint's range, or of 2 pi for a joint without limits."""
MIN_GRIPPER_RANGE_FRACTION = 0.25
"""Higher for grippers, which cover few pixels and whose teleoperation signal jitters while the robot is idle."""


def detect_moving_clips(source: ConcatSource, table: np.ndarray, clip_length: int) -> np.ndarray:
    """Return (clips,) bool: whether any joint's peak-to-peak motion within the clip reaches its threshold.

    Args:
        table: (clips, 2) episode index and start frame.
    """
    thresholds = _get_motion_thresholds(source.embodiment)

    def compute_motion_flags(episode: int) -> str:
        """Return "1" or "0" for each possible start frame, as a string that is compact in the JSON memo."""
        windows = np.lib.stride_tricks.sliding_window_view(source.read_joints(episode), clip_length, 0)
        is_moving = (np.ptp(windows, axis=-1) >= thresholds).any(1)
        return "".join(np.where(is_moving, "1", "0"))

    keys = {episode: source.digests[episode].content for episode in table[:, 0].tolist()}
    memo = cache.Memo("pauses", source.name, clip_length, thresholds.tolist())
    uncached = [episode for episode, key in keys.items() if key not in memo]
    computed = parallel_map(compute_motion_flags, uncached)
    memo.save({keys[episode]: flags for episode, flags in zip(uncached, computed)})
    return np.array([memo[keys[episode]][clip_start] == "1" for episode, clip_start in table.tolist()], bool)


def _get_motion_thresholds(embodiment: Embodiment) -> np.ndarray:
    """Return (J,) thresholds in radians and metres."""
    robot = embodiment.robot
    ranges = np.ptp(robot.limits[robot.get_joint_indices(embodiment.joint_names)], axis=1)
    is_gripper = np.isin(embodiment.joint_names, [joint.name for joint in embodiment.grippers])
    fractions = np.where(is_gripper, MIN_GRIPPER_RANGE_FRACTION, MIN_RANGE_FRACTION)
    return fractions * np.where(np.isfinite(ranges) & (ranges > 0), ranges, 2 * np.pi)
