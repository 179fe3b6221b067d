"""Oversamples the training clips in which the robot approaches an object, since these decide a task's outcome."""

import numpy as np

from ioi_lightning.data.clip_index import ClipIndex

_CONTACT_DISTANCE = 0.08
"""Metres between a link's origin and an object."""
_MAX_RESTING_DISPLACEMENT = 0.03
"""Metres from an object's initial position, within which it counts as unmoved."""


def detect_contact_clips(
    link_positions: np.ndarray, object_positions: np.ndarray, clip_starts: np.ndarray, history: int, future: int
) -> np.ndarray:
    """Return (clips,) bool: whether a link comes near an object that is unmoved at the last history frame.

    The objects' future positions are not read, because selecting clips by outcome would bias the model's predictions.

    Args:
        link_positions: (T, links, 3) in metres.
        object_positions: (T, objects, 3) in metres.
        clip_starts: (clips,) start frames.
        history: History frames per clip.
        future: Future frames per clip.
    """
    current_frames = clip_starts + history - 1
    current_positions = object_positions[current_frames]  # clips objects 3
    is_unmoved = np.linalg.norm(current_positions - object_positions[0], axis=-1) < _MAX_RESTING_DISPLACEMENT
    frame_indices = current_frames[:, None] + np.arange(future + 1)
    link_paths = link_positions[frame_indices].reshape(len(clip_starts), -1, 1, 3)
    distances = np.linalg.norm(link_paths - current_positions[:, None], axis=-1).min(1)  # clips objects
    return (is_unmoved & (distances < _CONTACT_DISTANCE)).any(1)


def get_epoch_clip_indices(clip_index: ClipIndex) -> np.ndarray:
    """Return one epoch's indices into the training clips. A contact clip appears ``data.contact_repeats`` times."""
    data = clip_index.settings
    table = clip_index.get_clips("train").table
    indices = np.arange(len(table))
    if data.contact_repeats == 1:
        return indices
    repeats = np.ones_like(indices)
    episode_boundaries = np.flatnonzero(np.diff(table[:, 0])) + 1
    for episode_clips in np.split(indices, episode_boundaries):
        episode = int(table[episode_clips[0], 0])
        object_positions = clip_index.store.read_array(episode, "objects")
        if object_positions is None:
            continue
        poses = clip_index.source.embodiment.forward_kinematics(clip_index.store.read_joints(episode))
        clip_starts = table[episode_clips, 1]
        has_contact = detect_contact_clips(poses[..., :3, 3], object_positions, clip_starts, data.history, data.future)
        repeats[episode_clips[has_contact]] = data.contact_repeats
    return indices.repeat(repeats)
