"""Removes the jumps of a revolute joint whose encoder wraps around, as from 180 to -180 degrees or from 360 to 0."""

import numpy as np

from ioi_lightning.robot.urdf import Joint

_MAX_STEP_FRACTION = 0.1
"""The largest motion across a wraparound, as a fraction of the period. Other jumps are left to the limit check."""


def unwrap_angles(angles: np.ndarray, period: float, joint: Joint) -> np.ndarray:
    """Return ``angles`` (T,) without jumps by about ``period``, in the revolution nearest to the centre of ``joint``.

    A series without such a jump is returned unchanged.
    """
    steps = np.diff(angles, prepend=angles[:1])
    is_wraparound = np.abs(np.abs(steps) - period) <= _MAX_STEP_FRACTION * period
    if not is_wraparound.any():
        return angles
    unwrapped = angles - period * np.cumsum(np.sign(steps) * is_wraparound)
    center = (joint.lower + joint.upper) / 2 if np.isfinite(joint.upper - joint.lower) else 0
    return np.asarray(unwrapped - period * np.round((np.median(unwrapped) - center) / period))
