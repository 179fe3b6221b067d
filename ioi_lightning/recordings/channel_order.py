"""Applies a mapping's ``channel_order`` to the frames of a recording."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ioi_lightning.recordings.episode import Footage, Recording

CHANNEL_ORDER_NOTES = {
    True: "Red and blue were exchanged in its encoded images, because the program that wrote them stores BGR. If the "
    "colours are wrong, add 'channel_order: rgb' to the mapping.",
    False: "Its encoded images are read with the colours that they store. If red and blue are exchanged, as after "
    "cv2.imencode of RGB arrays, add 'channel_order: bgr' to the mapping.",
}
"""By ``Footage.is_bgr``, for the formats in which either order occurs."""


def apply_channel_order(recording: Recording, channel_order: str | None) -> Recording:
    """Return ``recording`` with its files read as "rgb" or "bgr", or unchanged if ``channel_order`` is None."""
    if channel_order is None:
        return recording
    episodes = []
    for episode in recording.episodes:
        cameras = {name: _set_order(footage, channel_order == "bgr") for name, footage in episode.cameras.items()}
        episodes.append(replace(episode, cameras=cameras))
    notes = [note for note in recording.notes if note not in CHANNEL_ORDER_NOTES.values()]
    return replace(recording, episodes=episodes, notes=notes)


def _set_order(footage: Footage, is_bgr: bool) -> Footage:
    def read_frames(frame_indices: range) -> Iterator[np.ndarray]:
        return (frame[..., ::-1] for frame in footage.read(frame_indices))

    return footage if footage.is_bgr == is_bgr else replace(footage, read=read_frames, is_bgr=is_bgr)
