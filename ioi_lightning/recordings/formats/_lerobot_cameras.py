"""Locates the frames of LeRobot episodes, in video files that episodes may share or in image columns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media import video
from ioi_lightning.media.image_decoding import decode_image, is_depth_image
from ioi_lightning.recordings.episode import Footage
from ioi_lightning.recordings.formats._coercion import to_float
from ioi_lightning.recordings.formats._files import format_depth_notes, format_skipped_notes, sample_evenly
from ioi_lightning.recordings.formats._lerobot_alignment import VideoSegment, align_rows_to_frames
from ioi_lightning.recordings.formats._lerobot_metadata import LeRobotMetadata
from ioi_lightning.recordings.formats._parquet import read_cells, read_column_names
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES
from ioi_lightning.runtime.files import require_file

FileDownloader = Callable[[Path], None]
"""Downloads a missing file of the dataset, given its local path."""

_SAMPLED_VIDEO_COUNT = 50
_MAX_UNREPORTED_SURPLUS = 4


class EpisodeRows(NamedTuple):
    """The rows of one episode in a Parquet file."""

    episode_index: int
    file: Path
    row_indices: np.ndarray
    times: np.ndarray
    """The timestamp of each row, in seconds."""
    task_index: int | None
    file_row_count: int
    """The number of rows in the file, over all episodes."""


class CameraIndex:
    """Builds the ``Footage`` of each color camera and episode.

    Args:
        download_file: If given, missing files are downloaded when they are read. Otherwise they are skipped.
    """

    def __init__(
        self, metadata: LeRobotMetadata, episodes: list[EpisodeRows], download_file: FileDownloader | None
    ) -> None:
        self._metadata = metadata
        self._download_file = download_file
        self._segments: dict[tuple[str, Path], list[VideoSegment]] = defaultdict(list)
        self.footage: dict[str, dict[int, Footage]] = {}
        """By camera key, then by episode index."""
        self.notes: list[str] = []
        self.missing_videos: dict[int, Path] = {}
        """The expected path of the first missing video of each episode, by episode index."""

        depth_keys = []
        for key in metadata.camera_keys:
            if metadata.is_depth(key):
                depth_keys.append(key)
                continue
            is_video = metadata.features[key]["dtype"] == "video"
            footage = self._index_videos(key, episodes) if is_video else self._index_images(key, episodes)
            if footage and self._contains_depth(key, next(iter(footage.values())).file):
                depth_keys.append(key)
            else:
                self.footage[key] = footage
        self.notes += self._format_missing_camera_notes()
        self.notes += format_depth_notes(depth_keys)

    def _format_missing_camera_notes(self) -> list[str]:
        missing_keys = [key for key, footage in self.footage.items() if not footage]
        description = "listed camera(s) with no video on disk"
        if missing_keys and self._metadata.info.get("video_path"):
            video_key = missing_keys[0] if len(missing_keys) == 1 else "*"
            description += f" at {self._metadata.get_glob_pattern('video_path', video_key)}"
        return format_skipped_notes(description, missing_keys)

    def _contains_depth(self, key: str, file: Path) -> bool:
        if file.suffix != ".parquet":
            return video.read_header(file).is_depth
        with suppress(InputError):  # A damaged image is reported when its episode is read.
            (cell,) = read_cells(file, key, [0])
            return is_depth_image(self._read_image_bytes(cell, file))
        return False

    def _index_videos(self, key: str, episodes: list[EpisodeRows]) -> dict[int, Footage]:
        surplus_counts = self._find_surplus_frames(key, episodes)
        if surplus_counts:
            counts = [f"{count} in episode_{index}" for index, count in surplus_counts.items()]
            self.notes.append(
                f"Videos of {key} have surplus frames after the last row, as happens when an episode is re-recorded: "
                f"{format_list(counts, MAX_LISTED_EPISODES)}. Each row uses the frame at its timestamp."
            )
        footage_by_episode = {}
        for rows in episodes:
            footage = self._make_video_footage(key, rows, rows.episode_index in surplus_counts)
            if footage is None:
                continue
            if self._download_file:
                footage_by_episode[rows.episode_index] = self._add_lazy_download(footage)
            elif footage.file.exists():
                footage_by_episode[rows.episode_index] = footage
            else:
                self.missing_videos.setdefault(rows.episode_index, footage.file)
        if self._metadata.is_v2:
            self._report_long_videos(key, episodes, footage_by_episode)
        return footage_by_episode

    def _report_long_videos(self, key: str, episodes: list[EpisodeRows], footage: dict[int, Footage]) -> None:
        """Add a note if sampled v2 videos, which hold one episode each, have more frames than rows."""
        episode_indices = []
        for rows in sample_evenly(episodes, _SAMPLED_VIDEO_COUNT):
            index = rows.episode_index
            if index in footage and video.read_header(footage[index].file).frame_count > rows.file_row_count + 1:
                episode_indices.append(index)
        if episode_indices:
            self.notes.append(
                f"Videos of {key} have more frames than rows, as in episode(s) {format_list(episode_indices, 5)}. "
                "Each row uses the frame at its timestamp."
            )

    def _find_surplus_frames(self, key: str, episodes: list[EpisodeRows]) -> dict[int, int]:
        """Return, by episode index, how many frames the metadata lists after the episode's last row.

        The result is empty unless such episodes are a minority. Otherwise the likely cause is a wrong frame rate.
        """
        fps = self._metadata.fps
        counts = {}
        for rows in episodes:
            record = self._metadata.episodes.get(rows.episode_index, {})
            start = to_float(record.get(f"videos/{key}/from_timestamp"))
            end = to_float(record.get(f"videos/{key}/to_timestamp"))
            if not fps or start is None or end is None or not np.isfinite(end - start):
                continue
            used_count = max(len(rows.times), round((rows.times[-1] - rows.times[0]) * fps) + 1)
            surplus_count = round((end - start) * fps) - used_count
            if surplus_count > _MAX_UNREPORTED_SURPLUS:
                counts[rows.episode_index] = surplus_count
        return counts if 2 * len(counts) < len(episodes) else {}

    def _make_video_footage(self, key: str, rows: EpisodeRows, has_surplus_frames: bool) -> Footage | None:
        """Return the episode's footage, or None if its metadata has a null video location."""
        metadata = self._metadata
        record = metadata.episodes.get(rows.episode_index, {})
        if metadata.is_v2:
            file = metadata.get_episode_file("video_path", rows.episode_index, key)
            assert file is not None
            segment = VideoSegment(file, rows.episode_index)
        elif f"videos/{key}/from_timestamp" in record:
            file = metadata.get_episode_file("video_path", rows.episode_index, key)
            start = to_float(record[f"videos/{key}/from_timestamp"])
            if file is None or start is None:
                return None
            end = to_float(record.get(f"videos/{key}/to_timestamp"))
            if end is None:
                end = start + len(rows.row_indices) / metadata.fps if metadata.fps else np.inf
            segment = VideoSegment(file, rows.episode_index, start, end, has_surplus_frames)
        else:  # Without video metadata, assume the chunk and file indices of the data file, and one frame per row.
            path_numbers = re.findall(r"\d+", rows.file.relative_to(metadata.path).as_posix())
            *_, chunk_index, file_index = 0, 0, *map(int, path_numbers)
            file = metadata.format_path("video_path", rows.episode_index, chunk_index, file_index, key)
            if len(rows.row_indices) < rows.file_row_count:
                return _make_row_aligned_footage(file, rows)
            segment = VideoSegment(file, rows.episode_index)
        # The list is shared, and complete by the time that frames are read.
        file_segments = self._segments[key, file]
        file_segments.append(segment)

        def read_frames(frame_indices: range) -> Iterator[np.ndarray]:
            video_indices = align_rows_to_frames(segment, rows.times, file_segments)
            return video.read_frames(segment.file, video_indices[frame_indices].tolist())

        def validate() -> None:
            align_rows_to_frames(segment, rows.times, file_segments)

        return Footage(file, read_frames, validate)

    def _add_lazy_download(self, footage: Footage) -> Footage:
        def read_frames(frame_indices: range) -> Iterator[np.ndarray]:
            self._ensure_local(footage.file)
            return footage.read(frame_indices)

        def validate() -> None:
            if footage.file.exists():
                footage.validate()

        return Footage(footage.file, read_frames, validate)

    def _ensure_local(self, file: Path) -> Path:
        if self._download_file and not file.exists():
            self._download_file(file)
        return require_file(file)

    def _index_images(self, key: str, episodes: list[EpisodeRows]) -> dict[int, Footage]:
        files = {rows.file for rows in episodes}
        files_with_column = {file for file in files if key in read_column_names(file)}
        return {
            rows.episode_index: Footage(rows.file, partial(self._read_images, key, rows))
            for rows in episodes
            if rows.file in files_with_column
        }

    def _read_images(self, key: str, rows: EpisodeRows, frame_indices: range) -> Iterator[np.ndarray]:
        cells = read_cells(rows.file, key, rows.row_indices[frame_indices].tolist())
        for index, cell in zip(frame_indices, cells, strict=True):
            location = f"{rows.file}: {key}, episode {rows.episode_index}, frame {index},"
            yield np.asarray(decode_image(self._read_image_bytes(cell, location), location))

    def _read_image_bytes(self, cell: Any, location: object) -> bytes:
        """Return the encoded image of a cell that holds bytes, a path, or a struct with both."""
        candidates = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell,)
        for candidate in candidates:
            if candidate and isinstance(candidate, bytes):
                return candidate
            if candidate and isinstance(candidate, str):
                return self._ensure_local(self._metadata.path / candidate).read_bytes()
        raise InputError(f"{location} contains neither an encoded image nor a path. Store the frames as PNG or JPEG.")


def _make_row_aligned_footage(file: Path, rows: EpisodeRows) -> Footage:
    """Return the footage of a video whose frame k belongs to row k of a data file with several episodes."""

    def read_frames(frame_indices: range) -> Iterator[np.ndarray]:
        return video.read_frames(file, rows.row_indices[frame_indices].tolist())

    return Footage(file, read_frames, Footage.in_video(file, rows.file_row_count, max_extra_frames=1).validate)
