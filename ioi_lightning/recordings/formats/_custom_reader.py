"""Runs a user's reader, and validates its episodes, signals and frames."""

import math
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.plugins.loader import load_plugin
from ioi_lightning.recordings.episode import Episode, Footage, Recording, parse_split_name, to_signal_array


def run_custom_reader(reader_file: Path, path: Path) -> Recording:
    """Call ``read(path)`` in ``reader_file``. The result's signals and frames are validated when they are read."""
    read = getattr(load_plugin(reader_file), "read", None)
    if not callable(read):
        raise InputError(f"{reader_file} has no function read(path). See docs/guides/custom-reader.md.")
    with _wrap_errors(reader_file, f"reading {path}"):
        recording = read(path)
    if recording is None:
        raise InputError(f"{reader_file}: read() returned None, so {path} is not in its format. Check the path.")
    require = partial(_require, reader_file)
    require(isinstance(recording, Recording), f"read() must return a Recording, not {_describe_type(recording)}")
    with _wrap_errors(reader_file, f"listing the episodes of {path}"):
        episodes = [_validate_episode(reader_file, episode) for episode in recording.episodes]
        # Listing the reader as metadata makes an edit to it invalidate the cached episodes.
        metadata = [*map(Path, recording.metadata), reader_file]
    id_counts = Counter(episode.id for episode in episodes)
    duplicates = [name for name, count in id_counts.items() if count > 1]
    require(not duplicates, f"episode ids must be unique, but these repeat: {format_list(duplicates, 5)}")
    return replace(recording, episodes=episodes, metadata=metadata)


def _describe_type(value: object) -> str:
    return f"{value.dtype} {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__


def _require(location: object, condition: object, message: str) -> None:
    if not condition:
        raise InputError(f"{location}: {message}. Correct the reader.")


@contextmanager
def _wrap_errors(reader_file: Path, operation: str) -> Iterator[None]:
    """Convert any exception to an ``InputError`` that names the innermost line of ``reader_file``."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        stack = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in stack if frame.filename == str(reader_file)]
        location = f"{reader_file}, line {line_numbers[-1]}," if line_numbers else reader_file
        raise InputError(f"{location} failed while {operation}: {type(error).__name__}: {error}") from error


def _validate_episode(reader_file: Path, episode: Episode) -> Episode:
    """Check the fields of ``episode``, and return a normalized copy whose read functions validate their output."""
    _require(reader_file, isinstance(episode, Episode), f"expected an Episode, not {_describe_type(episode)}")
    require = partial(_require, f"{reader_file}, episode {episode.id}")
    for field in ("id", "task", "instruction"):
        require(isinstance(getattr(episode, field), str), f"{field} must be a string")
    require(isinstance(episode.length, Integral) and episode.length >= 0, "length must be a non-negative integer")
    require(callable(episode.signals), "signals must be a function that returns arrays by name")
    require(episode.split is None or parse_split_name(str(episode.split)), "split must be train, validation or test")
    require(episode.fps is None or (isinstance(episode.fps, Real) and 0 < episode.fps < math.inf), "fps must be > 0")
    require(isinstance(episode.cameras, Mapping) and episode.cameras, "cameras must map names to Footage")
    files = [episode.file]
    for name, footage in episode.cameras.items():
        require(isinstance(name, str) and isinstance(footage, Footage), "cameras must map names to Footage")
        require(callable(footage.read), f"Footage.read of {name} must be a function from frame indices to frames")
        files += footage.files
    for file in files:
        require(Path(file).exists(), f"{file} does not exist")
    cameras = {
        name: replace(footage, file=Path(footage.file), read=partial(_read_frames, reader_file, episode, name))
        for name, footage in episode.cameras.items()
    }
    return replace(
        episode,
        length=int(episode.length),
        file=Path(episode.file),
        signals=partial(_read_signals, reader_file, episode),
        cameras=cameras,
        split=None if episode.split is None else parse_split_name(episode.split),
        fps=None if episode.fps is None else float(episode.fps),
    )


def _read_signals(reader_file: Path, episode: Episode) -> dict[str, np.ndarray]:
    require = partial(_require, f"{reader_file}, episode {episode.id}")
    with _wrap_errors(reader_file, f"reading the signals of episode {episode.id}"):
        arrays = episode.signals()
        require(isinstance(arrays, Mapping), f"signals() must return arrays by name, not {_describe_type(arrays)}")
        signals = {str(name): to_signal_array(values) for name, values in arrays.items()}
    for name, values in signals.items():
        require(len(values) == episode.length, f"'{name}' has {len(values)} rows, but length is {episode.length}")
    return signals


def _read_frames(reader_file: Path, episode: Episode, camera: str, frame_indices: range) -> Iterator[np.ndarray]:
    require = partial(_require, f"{reader_file}, episode {episode.id}, camera {camera}")
    expected_count = len(frame_indices)
    frame_count = 0
    with _wrap_errors(reader_file, f"reading the frames of episode {episode.id}"):
        for frame_count, frame in enumerate(episode.cameras[camera].read(frame_indices), 1):
            is_rgb = isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)
            require(is_rgb, f"a frame must be a uint8 array (height, width, 3), not {_describe_type(frame)}")
            require(frame_count <= expected_count, f"read({frame_indices}) yielded more than {expected_count} frames")
            yield frame
    require(
        frame_count == expected_count, f"read({frame_indices}) yielded {frame_count} frames, expected {expected_count}"
    )
