"""Selects, for each evaluation clip, the donor clip whose actions replace its own for ``action_gain``."""

import numpy as np

NO_DONOR = -1
_JOINT_TOLERANCE = 1e-4
"""In radians or metres. Trajectories that differ by no more than this at every frame and joint are equal."""


def select_donor_indices(actions: np.ndarray) -> np.ndarray:
    """Return the index of each clip's donor, or ``NO_DONOR`` if no clip has different actions.

    The search starts at an offset of half the clip count and wraps around. The clips of an episode are contiguous,
    so that offset is in another episode unless one episode has most of the clips.

    Args:
        actions: (clips, future, J) joint values of the predicted frames.
    """
    clip_count = len(actions)
    donor_indices = np.full(clip_count, NO_DONOR)
    for offset in range(clip_count // 2, clip_count // 2 + clip_count):
        unmatched = np.flatnonzero(donor_indices == NO_DONOR)
        if not unmatched.size:
            break
        candidates = (unmatched + offset) % clip_count
        is_different = (np.abs(actions[unmatched] - actions[candidates]) > _JOINT_TOLERANCE).any((1, 2))
        donor_indices[unmatched[is_different]] = candidates[is_different]
    return donor_indices
