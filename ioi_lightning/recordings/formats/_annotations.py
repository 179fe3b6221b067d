"""The layout of Ctrl-World and IRASim: annotation/<split>/<id>.json holds an episode's signals and video paths."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media import video
from ioi_lightning.media.image_decoding import is_depth_name
from ioi_lightning.recordings.episode import Episode, Footage, parse_split_name, to_signal_array
from ioi_lightning.recordings.formats._coercion import to_dict, to_string
from ioi_lightning.recordings.formats._files import (
    episode_id,
    files_under,
    format_depth_notes,
    format_skipped_notes,
    sample_evenly,
)
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES
from ioi_lightning.runtime.files import read_json

SignalParser = Callable[[dict[str, Any], Path], dict[str, np.ndarray]]
"""Returns the signals of an annotation. The second argument is its file, for error messages."""

_SAMPLED_FILE_COUNT = 8


class AnnotatedEpisodes(NamedTuple):
    """The result of reading an annotation directory."""

    episodes: list[Episode]
    notes: list[str]
    common_signals: set[str]
    """The names of the signals that every episode has."""
    unreadable: dict[str, str]
    """The error message of each damaged annotation, by episode id."""


def read_annotations(path: Path, state_key: str, parse_signals: SignalParser, task: str) -> AnnotatedEpisodes | None:
    """Read the dataset at ``path``, or return None if its annotations lack ``state_key``.

    Args:
        state_key: The key of an array with one row per frame, which identifies the format.
        task: The task name of all episodes.
    """
    annotation_directory = path / "annotation"
    files = files_under(annotation_directory, [".json"])
    if not _has_key(sample_evenly(files, _SAMPLED_FILE_COUNT), state_key):
        return None
    episodes = []
    files_without_state = []
    episodes_without_video = []
    depth_names = []
    unreadable = {}
    common_signals: set[str] | None = None
    for file in files:
        name = episode_id(file, annotation_directory)
        try:
            annotation = _load_annotation(file)
            if not annotation.get(state_key):
                files_without_state.append(f"{name}.json")
                continue
            length = len(parse_array(annotation, state_key, file))
            signal_names = set(parse_signals(annotation, file))
        except InputError as error:
            unreadable[name] = str(error)
            continue
        video_files = _get_video_files(annotation, path)
        cameras = {}
        for camera, video_file in video_files.items():
            if is_depth_name(camera):
                depth_names.append(camera)
            elif video_file.is_file():
                cameras[camera] = Footage.in_video(video_file, length, max_extra_frames=1)
        if not cameras:
            expected_file = next(iter(video_files.values()), "no video path")
            episodes_without_video.append(f"{name} ({expected_file})")
            continue
        common_signals = signal_names if common_signals is None else common_signals & signal_names
        instruction = to_string(annotation.get("texts"))
        split = parse_split_name(file.parent.name)
        fps = video.read_header(next(iter(cameras.values())).file).fps
        read_signals = partial(_read_signals, parse_signals, file)
        episodes.append(Episode(name, length, file, read_signals, cameras, task, instruction, split, fps))
    notes = format_skipped_notes("episode(s) without video", episodes_without_video, MAX_LISTED_EPISODES)
    notes += format_skipped_notes(f"file(s) without '{state_key}'", files_without_state)
    notes += format_depth_notes(depth_names)
    return AnnotatedEpisodes(episodes, notes, common_signals or set(), unreadable)


def parse_array(annotation: dict[str, Any], key: str, file: Path) -> np.ndarray:
    """Return ``annotation[key]`` as a float array (rows, width). ``file`` is named in the error message."""
    try:
        return to_signal_array(annotation[key])
    except TypeError, ValueError:
        raise InputError(f"{file}: '{key}' is not a numeric array with rows of equal length. Correct it.") from None


def _has_key(files: Sequence[Path], key: str) -> bool:
    """Return whether one of ``files`` has ``key``. Raises ``InputError`` if all of them are damaged."""
    errors = []
    for file in files:
        try:
            if _load_annotation(file).get(key):
                return True
        except InputError as error:
            errors.append(error)
    if errors and len(errors) == len(files):
        raise errors[0]
    return False


def _load_annotation(file: Path) -> dict[str, Any]:
    return to_dict(read_json(file)) if file.is_file() and file.stat().st_size else {}


def _read_signals(parse_signals: SignalParser, file: Path) -> dict[str, np.ndarray]:
    return parse_signals(_load_annotation(file), file)


def _get_video_files(annotation: dict[str, Any], path: Path) -> dict[str, Path]:
    """Return the video files by camera name: the file's stem, prefixed with its directory if stems repeat."""
    entries = annotation.get("videos")
    if not isinstance(entries, list):
        entries = [entries]
    relative_paths = [to_string(to_dict(entry).get("video_path", entry)) for entry in entries]
    files = [path / relative_path.replace("\\", "/") for relative_path in relative_paths if relative_path]
    if len({file.stem for file in files}) == len(files):
        return {file.stem: file for file in files}
    return {f"{file.parent.name}/{file.stem}": file for file in files}
