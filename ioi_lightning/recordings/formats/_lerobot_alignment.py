"""Assigns a video frame to each row of a LeRobot episode, by timestamp."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media import video
from ioi_lightning.media.timestamps import TIME_TOLERANCE, are_aligned, estimate_period, find_nearest_indices

_METADATA_HINT = "The timestamps in meta/episodes are wrong, as after a faulty merge. Merge or convert the data again."


@dataclass(frozen=True)
class VideoSegment:
    """The time range of a video file, in seconds, that the metadata assigns to one episode."""

    file: Path
    episode_index: int
    start: float = 0.0
    end: float = np.inf
    has_surplus_frames: bool = False
    """Whether frames of a discarded recording are expected after those of the episode's rows."""


class _SegmentFrames(NamedTuple):
    first_index: int
    times: np.ndarray
    """Seconds from the segment's start."""
    bounding_segment: VideoSegment | None
    """The next segment, if its start ends this one."""


def align_rows_to_frames(segment: VideoSegment, row_times: np.ndarray, file_segments: list[VideoSegment]) -> np.ndarray:
    """Return the index, in the video file, of each row's frame. No frame is assigned to two episodes.

    Args:
        row_times: Increasing timestamps, in seconds from the start of ``segment``.
        file_segments: All segments of the file, including ``segment``.

    Raises:
        InputError: If the rows and the frames differ in duration or rate.
    """
    frames = _find_segment_frames(segment, file_segments)
    if row_times[0] > frames.times[-1]:  # The row timestamps are not relative to the episode's start.
        row_times = row_times - row_times[0]
    indices = find_nearest_indices(frames.times, row_times)
    is_exact_match = are_aligned(frames.times[indices], row_times) and (np.diff(indices) > 0).all()
    # Recorders that write one frame per row often use wall-clock timestamps for rows, and a fixed rate for frames.
    if not is_exact_match and len(frames.times) - len(row_times) in (0, 1):
        return frames.first_index + np.arange(len(row_times))

    location = f"{segment.file}, episode {segment.episode_index}"
    _check_duration(segment, frames, row_times, location)
    row_period = estimate_period(row_times)
    is_unmatched = np.abs(frames.times[indices] - row_times) > 1.01 * row_period + TIME_TOLERANCE
    is_repeated = np.diff(indices, prepend=-1) == 0
    if is_unmatched.any() or is_repeated.sum() > max(1, 0.05 * len(indices)):
        row = np.flatnonzero(is_unmatched | is_repeated)[0]
        raise InputError(
            f"{location}: row {row}, at {row_times[row]:.3f} s, has no matching frame. The video has "
            f"{1 / estimate_period(frames.times):.4g} frames per second, and the table {1 / row_period:.4g} rows per "
            "second. Resample the rows to the frame timestamps, or exclude the episode."
        )
    return frames.first_index + indices


def _check_duration(segment: VideoSegment, frames: _SegmentFrames, row_times: np.ndarray, location: str) -> None:
    frame_period = estimate_period(frames.times)
    rows_end = row_times[-1]
    frames_end = frames.times[-1]
    durations = (
        f"its {len(row_times)} rows end at {rows_end:.3f} s, and its {len(frames.times)} frames at {frames_end:.3f} s"
    )
    if rows_end > frames_end + 0.51 * frame_period:
        video.check_not_truncated(segment.file)
        next_segment = frames.bounding_segment
        if next_segment and segment.end > next_segment.start + frame_period / 2:
            raise InputError(
                f"{location} extends into episode {next_segment.episode_index}: {durations}. {_METADATA_HINT}"
            )
        missing_count = round((rows_end - frames_end) / frame_period)
        raise InputError(
            f"{location}: {durations}, so its video lacks {missing_count} frame(s). "
            "Encode it again with one frame per row, or exclude the episode."
        )
    is_too_long = frames_end - rows_end > max(5.5 * estimate_period(row_times), 0.02 * frames_end)
    if is_too_long and not segment.has_surplus_frames:
        raise InputError(
            f"{location}: {durations}. If they start together, trim the video's end. Otherwise exclude the episode."
        )


def _find_segment_frames(segment: VideoSegment, file_segments: list[VideoSegment]) -> _SegmentFrames:
    times = video.read_timeline(segment.file).times
    if not len(times):
        raise InputError(f"{segment.file} has no frames. Copy or encode it again.")
    half_period = estimate_period(times) / 2
    if min(other.start for other in file_segments) < times[0] - half_period:  # The video does not start at time zero.
        times = times - times[0]
    start_index = np.searchsorted(times, segment.start - half_period)
    if start_index == len(times):
        video.check_not_truncated(segment.file)
        raise InputError(
            f"{segment.file} ends at {times[-1]:.3f} s, before the from_timestamp of episode {segment.episode_index}, "
            f"{segment.start:.3f} s. {_METADATA_HINT}"
        )

    # Depending on the writer, to_timestamp is the time of the last frame or of the frame after it.
    stop_index = np.searchsorted(times, segment.end + half_period)
    later = [other for other in file_segments if other is not segment and other.start > segment.start - half_period]
    bounding_segment = None
    if later:
        next_segment = min(later, key=lambda other: other.start)
        next_start_index = np.searchsorted(times, next_segment.start - half_period)
        if next_start_index <= stop_index:
            stop_index = next_start_index
            bounding_segment = next_segment
    if stop_index <= start_index:
        if bounding_segment:
            first, second = sorted((segment.episode_index, bounding_segment.episode_index))
            raise InputError(f"{segment.file}: episode {second} overlaps episode {first}. {_METADATA_HINT}")
        raise InputError(
            f"{segment.file} has no frame in the time range of episode {segment.episode_index}. {_METADATA_HINT}"
        )
    return _SegmentFrames(int(start_index), times[start_index:stop_index] - segment.start, bounding_segment)
