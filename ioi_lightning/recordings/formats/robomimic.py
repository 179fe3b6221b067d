"""Reader for robomimic and LIBERO: HDF5 files with one group data/demo_<n>/obs per episode."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import format_list
from ioi_lightning.recordings.episode import Episode, Recording, parse_split_name
from ioi_lightning.recordings.formats import _hdf5
from ioi_lightning.recordings.formats._coercion import collect_strings, to_dict, to_positive_float, to_string
from ioi_lightning.recordings.formats._files import (
    episode_id,
    format_depth_notes,
    format_skipped_notes,
    make_natural_sort_key,
)
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES

_END_EFFECTOR_KEYS = ("ee_pos", "robot0_eef_pos", "robot1_eef_pos")


def read(path: Path) -> Recording | None:
    """Return the robomimic or LIBERO episodes under ``path``, or None if it has another format."""
    notes: list[str] = []
    collector = _DemoCollector(path)
    unreadable = _hdf5.read_matching_files(path, _list_demos, collector.add_file, notes)
    if not (collector.episodes or collector.demos_without_images or unreadable):
        return None
    format_name = "libero" if collector.mapping == "libero" else "robomimic"
    notes += collector.format_notes()
    return Recording(format_name, collector.episodes, collector.mapping, notes=notes, unreadable=unreadable)


def _list_demos(root: Any) -> list[str]:
    names = root["data"] if hasattr(root.get("data"), "keys") else ()
    return sorted((name for name in names if name.startswith("demo_")), key=make_natural_sort_key)


def _read_splits(root: Any) -> dict[str, str]:
    """Return the split of each demo that a dataset mask/<split> lists."""
    splits: dict[str, str] = {}
    for name, dataset in _hdf5.find_datasets(root.get("mask")).items():
        if split := parse_split_name(name):
            splits |= dict.fromkeys(collect_strings(dataset[:]), split)
    return splits


class _DemoCollector:
    """Builds an episode from each demo that has color images."""

    def __init__(self, path: Path) -> None:
        self.mapping: str | None = None
        self.episodes: list[Episode] = []
        self.demos_without_images: list[str] = []
        self._path = path
        self._observation_shapes: dict[str, tuple[int, ...]] = {}
        self._depth_names: list[str] = []
        self._has_assumed_flip = False
        self._has_encoded_images = False

    def add_file(self, file: Path, root: Any) -> None:
        attributes = root["data"].attrs
        image_convention = to_string(attributes.get("macros_image_convention"))
        instruction = to_string(to_dict(attributes.get("problem_info")).get("language_instruction"))
        env_kwargs = to_dict(to_dict(attributes.get("env_args")).get("env_kwargs"))
        splits = _read_splits(root)
        file_id = episode_id(file, self._path)
        for demo in _list_demos(root):
            observations = _hdf5.find_datasets(_hdf5.get_members(root["data"].get(demo)).get("obs"))
            streams = _hdf5.select_color_streams(observations, self._depth_names)
            if not streams:
                self.demos_without_images.append(f"{file_id}/{demo}")
                self._observation_shapes = {key: dataset.shape for key, dataset in observations.items()}
                continue
            self._has_encoded_images |= any(map(_hdf5.is_encoded, streams.values()))
            is_libero = "joint_states" in observations
            if is_libero:
                self.mapping = "libero"
            elif collect_strings(env_kwargs.get("robots")) == ["Panda"] and "robot0_joint_pos" in observations:
                self.mapping = "robomimic"
            # Scripts that replay LIBERO demos save frames in OpenGL orientation, and drop the attribute.
            is_flip_assumed = is_libero and not image_convention
            self._has_assumed_flip |= is_flip_assumed
            is_flipped = is_flip_assumed or image_convention == "opengl"
            length = min(map(len, streams.values()))
            episode = Episode(
                f"{file_id}/{demo}",
                length,
                file,
                partial(_read_signals, file, f"data/{demo}", length),
                {key: _hdf5.make_footage(file, dataset, length, is_flipped) for key, dataset in streams.items()},
                task=file_id.removesuffix("_demo"),
                instruction=instruction,
                split=splits.get(demo),
                fps=to_positive_float(env_kwargs.get("control_freq")),
                hands=tuple(f"obs/{key}" for key in _END_EFFECTOR_KEYS if key in observations),
            )
            self.episodes.append(episode)

    def format_notes(self) -> list[str]:
        notes = format_depth_notes(self._depth_names)
        notes += _hdf5.format_channel_order_notes(self.episodes, self._has_encoded_images)
        if self.episodes:
            notes += format_skipped_notes("demo(s) without images", self.demos_without_images, MAX_LISTED_EPISODES)
        else:
            shapes = format_list(f"{name} {shape}" for name, shape in self._observation_shapes.items())
            notes.append(f"Its demos contain no color images (observations: {shapes}). Use the image version.")
        if self._has_assumed_flip:
            notes.append(
                "The file does not specify an image orientation, so frames were flipped vertically, as LIBERO renders "
                "them upside down. If they are upright, set the attribute macros_image_convention of 'data' to "
                "'opencv'."
            )
        return notes


def _read_signals(file: Path, demo_key: str, length: int) -> dict[str, np.ndarray]:
    """Return ``actions``, the arrays under ``obs``, and the others that have one row per frame, by their paths."""
    with _hdf5.open_hdf5(file) as root:
        signals = _hdf5.read_signals(root[demo_key])
    names = [name for name in signals if name.startswith("obs/") or name == "actions" or len(signals[name]) == length]
    # Isaac Lab's states are absolute, whereas its observations are often relative to the home pose.
    names.sort(key=lambda name: (not name.startswith("states/articulation/"), not name.startswith("obs/")))
    return {name: signals[name] for name in names}
