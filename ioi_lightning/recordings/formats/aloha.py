"""Reader for ALOHA and ACT: one HDF5 file per episode, with observations/qpos and observations/images/<camera>."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.formats import _hdf5
from ioi_lightning.recordings.formats._coercion import to_int, to_positive_float, to_string
from ioi_lightning.recordings.formats._files import episode_id, format_depth_notes, infer_task_and_split

RANK = 1
"""After RoboTwin, whose directories often contain copies of the episodes in this layout."""
_JOINTS_KEY = "observations/qpos"
_BGR_WRITER_KEYS = ("compress_len", "observations/left_arm_dim")
"""Datasets that identify Mobile ALOHA's recorder and RoboTwin's converters, which store red and blue exchanged."""


def read(path: Path) -> Recording | None:
    """Return the ALOHA episodes under ``path``, or None if it has another format."""
    episodes: list[Episode] = []
    notes: list[str] = []
    depth_names: list[str] = []
    encoded_flags: set[bool] = set()

    def add_file(file: Path, root: Any) -> None:
        length = len(root[_JOINTS_KEY])
        streams = _hdf5.select_color_streams(_hdf5.find_datasets(root["observations"]), depth_names)
        encoded_flags.update(map(_hdf5.is_encoded, streams.values()))
        is_bgr = bool(to_int(root.attrs.get("compress"))) or any(key in root for key in _BGR_WRITER_KEYS)
        cameras = {
            name.removeprefix("images/"): _hdf5.make_footage(file, dataset, length, is_bgr=is_bgr)
            for name, dataset in streams.items()
        }
        task, split = infer_task_and_split(file.parent, path)
        instruction = to_string([_hdf5.read_value(root, key) for key in ("instruction", "language_raw")])
        fps = to_positive_float(root.attrs.get("fps"))
        signals = partial(_read_signals, file)
        episodes.append(Episode(episode_id(file, path), length, file, signals, cameras, task, instruction, split, fps))

    unreadable = _hdf5.read_matching_files(path, _has_joints, add_file, notes)
    if not episodes and not unreadable:
        return None
    if not any(episode.cameras for episode in episodes):
        episodes = []
        notes = ["Its ALOHA files contain no color images."]
    notes += format_depth_notes(depth_names)
    notes += _hdf5.format_channel_order_notes(episodes, any(encoded_flags))
    return Recording("aloha", episodes, notes=notes, unreadable=unreadable)


def _has_joints(root: Any) -> bool:
    joints = _hdf5.get_members(root.get("observations")).get("qpos")
    return bool(getattr(joints, "shape", None))


def _read_signals(file: Path) -> dict[str, np.ndarray]:
    """Return the signals that have one row per frame, with the joints first."""
    with _hdf5.open_hdf5(file) as root:
        signals = _hdf5.read_signals(root)
        length = len(root[_JOINTS_KEY])
    names = sorted(signals, key=lambda name: name != _JOINTS_KEY)
    return {name: signals[name] for name in names if len(signals[name]) == length}
