"""Reader for LeRobot v2 and v3.

Published datasets often declare wrong shapes, dtypes and codecs, so those are taken from the data files.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.formats._coercion import collect_strings, to_int, to_string
from ioi_lightning.recordings.formats._files import episode_id, format_skipped_notes
from ioi_lightning.recordings.formats._lerobot_cameras import CameraIndex, EpisodeRows, FileDownloader
from ioi_lightning.recordings.formats._lerobot_conventions import (
    find_calibration_keys,
    infer_convention,
    read_calibration,
)
from ioi_lightning.recordings.formats._lerobot_metadata import INFO_FILE, LeRobotMetadata
from ioi_lightning.recordings.formats._parquet import convert_to_array, is_numeric, read_columns
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES

RANK = -3
_INDEX_COLUMNS = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
_MAX_SIGNAL_WIDTH = 4096


def read(path: Path, download_file: FileDownloader | None = None) -> Recording | None:
    """Return the LeRobot episodes at ``path``, or None if it has another format.

    Args:
        download_file: Called with a missing video or image file when its frames are read.
    """
    if not (path / INFO_FILE).exists():
        return None
    return _LeRobotReader(LeRobotMetadata(path)).read_recording(download_file)


class _LeRobotReader:
    def __init__(self, metadata: LeRobotMetadata) -> None:
        self._metadata = metadata
        self._table_notes: list[str] = []
        self._unreadable: dict[str, str] = {}
        signal_keys = [key for key in metadata.features if key not in metadata.camera_keys]
        self._oversized_keys = [key for key in signal_keys if self._get_feature_width(key) > _MAX_SIGNAL_WIDTH]
        self._get_signal_table = lru_cache(2)(self._read_signal_table)  # Many v3 episodes share one file.

    def _get_feature_width(self, key: str) -> int:
        shape = self._metadata.features[key].get("shape")
        dimensions = shape if isinstance(shape, list) else [shape]
        return math.prod(to_int(dimension) or 1 for dimension in dimensions)

    def read_recording(self, download_file: FileDownloader | None) -> Recording:
        metadata = self._metadata
        episode_rows = self._find_episode_rows()
        camera_index = CameraIndex(metadata, episode_rows, download_file)
        sample_signals = self._read_sample_signals(episode_rows)
        robot_type = to_string(metadata.info.get("robot_type"))
        convention = infer_convention(sample_signals, robot_type.lower())
        calibration_keys = {key: find_calibration_keys(sample_signals, key) for key in camera_index.footage}
        episodes = {}
        for rows in episode_rows:
            index = rows.episode_index
            cameras = {key: footage[index] for key, footage in camera_index.footage.items() if index in footage}
            if not cameras:
                continue
            read_signals = partial(self._read_signals, rows)
            for key, footage in cameras.items():
                if matrix_keys := calibration_keys[key]:
                    cameras[key] = replace(footage, calibration=partial(read_calibration, read_signals, matrix_keys))
            task = metadata.get_task(index, rows.task_index)
            episodes[index] = Episode(
                f"episode_{index}",
                len(rows.row_indices),
                rows.file,
                read_signals,
                cameras,
                task=task,
                instruction=task,
                split=metadata.get_split(index),
                fps=metadata.fps,
                hands=convention.hands,
            )
        notes = self._format_missing_episode_notes(episodes, camera_index.missing_videos, bool(episode_rows))
        notes += camera_index.notes + self._table_notes
        notes += format_skipped_notes(f"column(s) with over {_MAX_SIGNAL_WIDTH} values per row", self._oversized_keys)
        scene_cameras = [key for key in camera_index.footage if key.rpartition(".")[2] in convention.scene_cameras]
        return Recording(
            f"lerobot_{metadata.version}",
            list(episodes.values()),
            convention.mapping,
            metadata.files,
            notes,
            scene_cameras=tuple(scene_cameras[:1]),
            unreadable=self._unreadable,
            robot_type=robot_type,
        )

    def _format_missing_episode_notes(
        self, episodes: dict[int, Episode], missing_videos: dict[int, Path], has_rows: bool
    ) -> list[str]:
        metadata = self._metadata
        declared_count = to_int(metadata.info.get("total_episodes")) or 0
        listed_indices = metadata.episodes or sorted({*range(declared_count), *missing_videos})
        missing_indices = [
            str(index)
            for index in listed_indices
            if index not in episodes and f"episode_{index}" not in self._unreadable
        ]
        notes = format_skipped_notes(
            "listed episode(s) whose data or videos are not on disk", missing_indices, MAX_LISTED_EPISODES
        )
        if not has_rows:
            notes.append(f"No data file matches {metadata.path / metadata.get_glob_pattern('data_path')}.")
        elif not episodes and missing_videos:
            notes.append(f"According to {INFO_FILE}, the first video should be {next(iter(missing_videos.values()))}.")
        elif not metadata.camera_keys:
            notes.append(f"{INFO_FILE} lists no feature whose dtype is video or image.")
        return notes

    def _read_sample_signals(self, episode_rows: list[EpisodeRows]) -> dict[str, np.ndarray]:
        """Return the signals of the first readable episode."""
        for rows in episode_rows:
            with suppress(InputError):  # Screening reports a damaged table.
                return self._read_signals(rows)
        return {}

    def _find_episode_rows(self) -> list[EpisodeRows]:
        """Return the rows of each listed episode, ignoring the stale rows that deleting or merging leaves behind."""
        metadata = self._metadata
        candidates: dict[int, list[EpisodeRows]] = {}
        files_without_episodes = []
        for file in sorted(metadata.path.glob(metadata.get_glob_pattern("data_path"))):
            try:
                file_episodes = list(self._group_rows_by_episode(file))
            except InputError as error:
                self._unreadable |= dict.fromkeys(self._get_episode_ids(file), str(error))
                continue
            if not file_episodes:
                files_without_episodes.append(file.name)
            for rows in file_episodes:
                candidates.setdefault(rows.episode_index, []).append(rows)
        unlisted_indices = candidates.keys() - metadata.episodes.keys() if metadata.episodes else set()
        self._table_notes += format_skipped_notes("data file(s) without episode rows", files_without_episodes)
        self._table_notes += format_skipped_notes(
            "episode(s) that the dataset no longer lists", [str(index) for index in sorted(unlisted_indices)]
        )
        episode_rows = []
        for index in sorted(candidates.keys() - unlisted_indices):
            try:
                episode_rows.append(self._select_rows(index, candidates[index]))
            except InputError as error:
                self._unreadable[f"episode_{index}"] = str(error)
            else:
                self._unreadable.pop(f"episode_{index}", None)
        return episode_rows

    def _get_episode_ids(self, file: Path) -> list[str]:
        """Return the ids of the episodes that the metadata assigns to ``file``, or else the file's own id."""
        metadata = self._metadata
        indices = [index for index in metadata.episodes if metadata.get_episode_file("data_path", index) == file]
        return [f"episode_{index}" for index in indices] or [episode_id(file, metadata.path)]

    def _select_rows(self, episode_index: int, candidates: list[EpisodeRows]) -> EpisodeRows:
        """Return the candidate in the file that the metadata assigns to the episode, and check its length."""
        rows = candidates[0]
        if len(candidates) > 1:
            listed_file = self._metadata.get_episode_file("data_path", episode_index)
            listed_candidates = [candidate for candidate in candidates if candidate.file == listed_file]
            if not listed_candidates:
                raise InputError(
                    f"{candidates[0].file} and {candidates[1].file} both have rows of episode {episode_index}. "
                    "Keep one."
                )
            rows = listed_candidates[0]
            stale_files = [candidate.file.name for candidate in candidates if candidate is not rows]
            self._table_notes += format_skipped_notes(f"other data file(s) of episode {episode_index}", stale_files)
        declared_length = to_int(self._metadata.episodes.get(episode_index, {}).get("length"))
        if declared_length is not None and declared_length != len(rows.row_indices):
            raise InputError(
                f"{rows.file} has {len(rows.row_indices)} rows of episode {episode_index}, but its length in "
                f"meta/episodes is {declared_length}. Correct the one that is out of date."
            )
        return rows

    def _group_rows_by_episode(self, file: Path) -> Iterator[EpisodeRows]:
        if not file.is_file() or file.name.startswith(".") or not file.stat().st_size:
            return
        table = read_columns(file, lambda field: field.name in _INDEX_COLUMNS and is_numeric(field.type))
        if "episode_index" not in table.column_names or not table.num_rows:
            return
        columns = {name: convert_to_array(table[name])[:, 0] for name in table.column_names}
        episode_indices = columns["episode_index"]
        is_missing = np.isnan(episode_indices)
        if is_missing.any():
            raise InputError(f"{file}, row {is_missing.argmax()}: the episode_index is missing. Fill it in.")
        frame_indices = columns.get("frame_index", np.arange(table.num_rows))
        order = np.lexsort([frame_indices, episode_indices])
        episode_starts = np.flatnonzero(np.diff(episode_indices[order])) + 1
        for row_indices in np.split(order, episode_starts):
            first_row = row_indices[0]
            task_index = to_int(columns["task_index"][first_row]) if "task_index" in columns else None
            times = self._compute_row_times(columns, row_indices)
            yield EpisodeRows(int(episode_indices[first_row]), file, row_indices, times, task_index, table.num_rows)

    def _compute_row_times(self, columns: dict[str, np.ndarray], row_indices: np.ndarray) -> np.ndarray:
        """Return seconds from ``timestamp`` or ``frame_index`` if strictly increasing, or else from the row order."""
        fps = self._metadata.fps
        for name, units_per_second in (("timestamp", 1), ("frame_index", fps)):
            if name in columns and units_per_second:
                times = columns[name][row_indices] / units_per_second
                if np.isfinite(times).all() and (np.diff(times) > 0).all():
                    return times
        if not fps:
            raise InputError(f"{self._metadata.path / INFO_FILE} has no fps, and the rows have no timestamps. Add fps.")
        return np.arange(len(row_indices)) / fps

    def _read_signal_table(self, file: Path) -> Any:
        excluded_keys = {*_INDEX_COLUMNS, *self._oversized_keys, *self._metadata.camera_keys}
        return read_columns(file, lambda field: field.name not in excluded_keys and is_numeric(field.type)).flatten()

    def _read_signals(self, rows: EpisodeRows) -> dict[str, np.ndarray]:
        """Return each numeric column, and each of its named components as "<column>/<name>"."""
        table = self._get_signal_table(rows.file)
        signals = {}
        for key in table.column_names:
            values = convert_to_array(table[key].take(rows.row_indices))
            width = values.shape[1]
            if width:
                signals[key] = values
            names = collect_strings(self._metadata.features.get(key, {}).get("names"))
            if width > 1 and len(set(names)) == len(names) == width:
                signals |= {f"{key}/{name}": values[:, [index]] for index, name in enumerate(names)}
        return signals
