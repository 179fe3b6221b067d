"""A reader for an example format: one NPZ file per episode, with ``frames`` (T, H, W, 3) and ``joints`` (T, J).

ioi inspect DATA --reader docs/examples/own_reader.py
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ioi_lightning.recordings.episode import Episode, Footage, Recording
from ioi_lightning.recordings.formats import episode_id, files_under


def read(path: Path) -> Recording | None:
    episodes = [read_episode(file, episode_id(file, path)) for file in files_under(path, [".npz"])]
    return Recording("npz_episodes", episodes) if episodes else None


def read_episode(file: Path, name: str) -> Episode:
    with np.load(file) as archive:
        joints = archive["joints"]

    def read_frames(frame_indices: range) -> Iterator[np.ndarray]:
        # Frames are large, so they are read on demand.
        with np.load(file) as archive:
            yield from archive["frames"][frame_indices]

    cameras = {"front": Footage(file, read_frames)}
    return Episode(name, len(joints), file, lambda: {"joints": joints}, cameras, fps=10)
