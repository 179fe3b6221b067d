"""Reader for plain files: one signal table per episode, and one video or image sequence per camera.

Either ``name.csv`` is beside ``name.mp4`` or a directory ``name``, or each episode has a directory with one table.
"""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media import image_sequence, video
from ioi_lightning.media.csv_table import CsvTable
from ioi_lightning.media.image_decoding import count_channels, is_depth_image, is_depth_name
from ioi_lightning.media.image_sequence import ImageSequence, find_image_sequences
from ioi_lightning.recordings.episode import Episode, Footage, Recording, check_frame_count, to_signal_array
from ioi_lightning.recordings.formats._coercion import collect_strings
from ioi_lightning.recordings.formats._files import (
    episode_id,
    files_under,
    format_depth_notes,
    format_skipped_notes,
    infer_task_and_split,
)
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES
from ioi_lightning.runtime.files import require_file

RANK = 2
"""Last, because other formats also have tables beside videos."""
_TABLE_SUFFIXES = (".csv", ".tsv", ".npz")

FrameSource = Path | ImageSequence
"""A video file or an image sequence."""


def read(path: Path) -> Recording | None:
    """Return the episodes under ``path``, or None if it has no tables or no frames."""
    tables = files_under(path, _TABLE_SUFFIXES)
    if not tables:
        return None
    images = files_under(path, image_sequence.SUFFIXES)
    sequences = [sequence for sequence in find_image_sequences(images) if len(sequence.files) > 1]
    videos = files_under(path, video.SUFFIXES)
    if not videos and not sequences:
        return None
    collector = _EpisodeCollector(path)
    for (table, task_directory), sources in _match_sources_to_tables(path, tables, [*videos, *sequences]).items():
        collector.add_episode(table, task_directory, sources)

    unmatched = [str(file.relative_to(path)) for file in (*tables, *videos) if file not in collector.used_paths]
    for sequence in sequences:
        if sequence.path not in collector.used_paths:
            unmatched.append(f"{sequence.path.relative_to(path)} ({len(sequence.files)} images)")
    notes = format_skipped_notes("file(s) without a matching video or table", unmatched, MAX_LISTED_EPISODES)
    notes += format_depth_notes(collector.depth_names)
    return Recording("folder", list(collector.episodes.values()), notes=notes, unreadable=collector.unreadable)


def _match_sources_to_tables(
    root: Path, tables: list[Path], sources: list[FrameSource]
) -> dict[tuple[Path, Path], dict[str, FrameSource]]:
    """Return the frame sources by camera name, for each pair of a table and the directory that names its task.

    A source belongs to the episode path nearest above it: a table's path without its suffix, or a table's directory.
    """
    tables_by_stem: dict[Path, list[Path]] = defaultdict(list)
    tables_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for table in tables:
        tables_by_stem[table.with_suffix("")].append(table)
        tables_by_directory[table.parent].append(table)
    stems = [source.with_suffix("") if isinstance(source, Path) else source.path for source in sources]
    # A directory in which a table and a source have the same stem holds episodes, and is not itself an episode.
    multi_episode_directories = {stem.parent for stem in stems if stem in tables_by_stem}

    @cache
    def find_episode_tables(episode_path: Path) -> list[Path]:
        # The tables inside a directory take precedence over a table with the directory's name.
        if episode_path not in tables_by_directory:
            return tables_by_stem[episode_path]
        candidates = tables_by_directory[episode_path]
        if len(candidates) > 1:
            candidates = [table for table in candidates if _has_signals(table)]
        return candidates if len(candidates) == 1 and episode_path not in multi_episode_directories else []

    matches: dict[tuple[Path, Path], dict[str, FrameSource]] = defaultdict(dict)
    for source, stem in zip(sources, stems):
        ancestors = [path for path in (stem, *stem.parents) if path.is_relative_to(root)]
        episode_path = next((path for path in ancestors if path in tables_by_stem or path in tables_by_directory), None)
        if episode_path is None:
            continue
        camera = "camera" if stem == episode_path else stem.relative_to(episode_path).as_posix()
        for table in find_episode_tables(episode_path):
            first_source = matches[table, episode_path.parent].setdefault(camera, source)
            if isinstance(source, Path) and first_source != source:
                raise InputError(f"{first_source} and {source} are both videos for one camera. Keep one.")
    table_indices = {table: index for index, table in enumerate(tables)}
    return {key: matches[key] for key in sorted(matches, key=lambda key: table_indices[key[0]])}


def _has_signals(table: Path) -> bool:
    try:
        return bool(read_signals(table))
    except InputError:
        return False


class _EpisodeCollector:
    """Builds episodes from matched files, and records which files were used or unreadable."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.episodes: dict[str, Episode] = {}
        self.unreadable: dict[str, str] = {}
        self.used_paths: set[Path] = set()
        self.depth_names: list[str] = []

    def add_episode(self, table: Path, task_directory: Path, sources: dict[str, FrameSource]) -> None:
        name = episode_id(table, self.root)
        if name in self.episodes:
            raise InputError(f"{table} and {self.episodes[name].file} are both tables for one video. Keep one.")
        try:
            signals = read_signals(table)
        except InputError as error:
            self.unreadable[name] = str(error)
            self.used_paths.add(table)
            self.used_paths.update(source if isinstance(source, Path) else source.path for source in sources.values())
            return
        length = signals.row_count if isinstance(signals, CsvTable) else max(map(len, signals.values()), default=0)
        cameras = {}
        fps = None
        for camera, source in sources.items():
            if isinstance(source, Path):
                header = video.read_header(source)
                is_depth = header.is_depth
                footage = Footage.in_video(source, length)
                fps = fps or header.fps
                self.used_paths.add(source)
            elif len(source.files) < length / 2:  # So few images are plots or previews, not frames.
                continue
            else:
                is_depth = _is_depth_sequence(source)
                footage = _make_sequence_footage(source, length)
                self.used_paths.add(source.path)
            if is_depth or is_depth_name(camera):
                self.depth_names.append(camera)
            else:
                cameras[camera] = footage
        if cameras:
            self.used_paths.add(table)
            task, split = infer_task_and_split(task_directory, self.root)
            self.episodes[name] = Episode(
                name, length, table, partial(read_signals, table), cameras, task=task, split=split, fps=fps
            )


def _is_depth_sequence(sequence: ImageSequence) -> bool:
    with suppress(InputError):  # A damaged image is reported when its episode is screened.
        return is_depth_image(require_file(sequence.files[0]).read_bytes())
    return False


def _make_sequence_footage(sequence: ImageSequence, length: int) -> Footage:
    validate = partial(check_frame_count, sequence.path, len(sequence.files), length)
    read_frames = partial(_read_sequence_frames, sequence, validate)
    return Footage(sequence.files[0], read_frames, validate, extra_files=tuple(sequence.files[1:]))


def _read_sequence_frames(
    sequence: ImageSequence, validate: Callable[[], None], frame_indices: range
) -> Iterator[np.ndarray]:
    validate()
    return sequence.read_frames(frame_indices)


def read_signals(file: Path) -> Mapping[str, np.ndarray]:
    """Return the columns of a CSV file, or the numeric arrays of an NPZ file, each as (rows, width).

    If an NPZ file has ``joints`` and ``joint_names``, each joint is also a signal under its name.
    """
    if file.suffix.lower() != ".npz":
        return CsvTable(file)
    arrays = _load_npz_arrays(file)
    signals = {
        name: to_signal_array(array)
        for name, array in arrays.items()
        if array.ndim in (1, 2, 3) and array.dtype.kind in "fiub" and not count_channels(array.shape)
    }
    joint_names = collect_strings(arrays.get("joint_names"))
    if "joints" in signals and len(joint_names) == signals["joints"].shape[1]:
        signals |= {name: signals["joints"][:, [index]] for index, name in enumerate(joint_names)}
    return signals


def _load_npz_arrays(file: Path) -> dict[str, np.ndarray]:
    """Return the arrays that are not pickled. Raises ``InputError`` if joint data, or every entry, is pickled."""
    require_file(file)
    arrays = {}
    try:
        with np.load(file, allow_pickle=False) as archive:
            names = list(archive)
            for name in names:
                with suppress(ValueError):
                    arrays[name] = np.asarray(archive[name])
    except ValueError, OSError, EOFError, TypeError, zipfile.BadZipFile, zlib.error:
        raise InputError(f"{file} is damaged, or was not written by numpy.savez. Copy or save it again.") from None
    pickled_names = [name for name in names if name not in arrays]
    if pickled_names and (not arrays or any("joint" in name for name in pickled_names)):
        raise InputError(
            f"{file} stores {format_list(pickled_names)} as pickled objects, which are never loaded. Save plain arrays."
        )
    return arrays
