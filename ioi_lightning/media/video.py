"""Frame-accurate video decoding and MP4 encoding, with PyAV."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media.packets import is_packet_suspect
from ioi_lightning.runtime.files import require_file
from ioi_lightning.storage.atomic import atomic_write

SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".gif")
_MAX_REORDER_DELAY = 2
"""With B-frames, a keyframe is indexed by a timestamp up to this many frames before its presentation timestamp."""
_MIN_SEEK_DISTANCE = 12
"""Decoding fewer frames than this is faster than reopening the file and seeking."""


class VideoHeader(NamedTuple):
    """The properties that a video file declares."""

    fps: float | None = None
    frame_count: int = 0
    """0 if the container does not store it."""
    is_depth: bool = False
    """Whether the pixel format has a single channel of more than 8 bits."""


class Timeline(NamedTuple):
    """The frames that a file contains according to its packets, in presentation order."""

    times: np.ndarray
    """Presentation times in seconds."""
    pts: np.ndarray | None
    """Presentation timestamps in the stream's time base, or None if they do not identify decoded frames."""
    is_truncated: bool
    keyframe_indices: np.ndarray
    """The frames at which decoding can start. Empty if ``pts`` is None."""
    suspect_indices: np.ndarray
    """The frames whose packets seem damaged. Empty if ``pts`` is None."""


@contextmanager
def _open_container(path: Path) -> Iterator[Any]:
    try:
        with require_file(path).open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise InputError(f"{path} has no video stream.")
            if container.streams.video[0].cctx is None:
                raise InputError(f"{path} uses a codec that FFmpeg cannot decode. Encode it as H.264.")
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{path} is damaged or truncated ({error.strerror}). Copy or download it again.") from None


def read_header(path: Path) -> VideoHeader:
    """Return the header of ``path``. A damaged file gives the default header, and raises when its frames are read."""
    try:
        with _open_container(path) as container:
            stream = container.streams.video[0]
            components = stream.cctx.format.components if stream.cctx.format else []
            is_depth = len(components) == 1 and components[0].bits > 8
            fps = float(stream.guessed_rate) if stream.guessed_rate else None
            return VideoHeader(fps, stream.frames, is_depth)
    except InputError:
        return VideoHeader()


def read_timeline(path: Path) -> Timeline:
    """Return the timeline of ``path`` without decoding. The result is cached until the file changes."""
    stat = require_file(path).stat()
    return _demux_timeline(path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ino)


@lru_cache(512)
def _demux_timeline(path: Path, *_cache_key: int) -> Timeline:
    with _open_container(path) as container:
        stream = container.streams.video[0]
        codec = stream.cctx.codec.canonical_name
        packet_dts = []
        frame_pts = []
        keyframe_pts = []
        suspect_pts = []
        for packet in container.demux(stream):
            if not packet.size or packet.is_corrupt:
                continue
            packet_dts.append(packet.dts or 0)
            if packet.is_discard:  # Trimming without re-encoding keeps the packets and marks them as discarded.
                continue
            frame_pts.append(packet.pts)
            if packet.is_keyframe:
                keyframe_pts.append(packet.pts)
            if is_packet_suspect(codec, bytes(packet)):
                suspect_pts.append(packet.pts)

        is_avi = container.format.name == "avi"
        is_truncated = _is_truncated(stream, packet_dts, is_avi)
        has_unique_pts = None not in frame_pts and len(set(frame_pts)) == len(frame_pts)
        if not has_unique_pts or (is_avi and stream.cctx.has_b_frames):
            times = np.arange(len(frame_pts)) / float(stream.guessed_rate or 1)
            return Timeline(times, None, is_truncated, np.empty(0, int), np.empty(0, int))
        pts = np.sort(np.array(frame_pts, np.int64))
        keyframe_indices = np.searchsorted(pts, sorted(keyframe_pts))
        suspect_indices = np.searchsorted(pts, suspect_pts)
        return Timeline(pts * float(stream.time_base), pts, is_truncated, keyframe_indices, suspect_indices)


def _is_truncated(stream: Any, packet_dts: list[int], is_avi: bool) -> bool:
    """Return whether the packets, given by their decoding timestamps, end before the declared end of ``stream``."""
    if is_avi and len(packet_dts) > 1:  # An AVI header counts time base ticks, including those without a frame.
        return bool(packet_dts[-1] + np.diff(packet_dts).max() < stream.frames)
    expected_count = stream.frames
    if stream.duration and stream.average_rate:  # A QuickTime trim shortens the duration and keeps the frame count.
        expected_count = min(expected_count, stream.duration * stream.time_base * stream.average_rate - 1)
    return bool(len(packet_dts) < expected_count)


def read_durations(path: Path) -> np.ndarray:
    """Return the seconds for which each frame of ``path`` is shown."""
    with _open_container(path) as container:
        packets = container.demux(video=0)
        return np.array([float(packet.duration * packet.time_base) for packet in packets if packet.size])


def count_frames(path: Path) -> int:
    """Return the number of frames that ``path`` contains, which can differ from the count in its header."""
    return len(read_timeline(path).times)


def check_not_truncated(path: Path) -> None:
    """Raise ``InputError`` if ``path`` has fewer frames than its header declares."""
    if read_timeline(path).is_truncated:
        raise InputError(f"{path} is truncated after {count_frames(path)} frames. Copy or download it again.")


def read_frames(path: Path, frame_indices: Sequence[int] | None = None) -> Iterator[np.ndarray]:
    """Yield uint8 RGB frames (H, W, 3), rotated and flipped by the video's display matrix.

    Args:
        frame_indices: Non-decreasing indices, which may skip or repeat frames. Defaults to all frames.
    """
    frame_count = count_frames(path)
    if frame_indices is None:
        check_not_truncated(path)
        frame_indices = range(frame_count)
    if not len(frame_indices):
        return
    if frame_indices[-1] >= frame_count:
        check_not_truncated(path)
        raise InputError(f"{path} has {frame_count} frames, but {frame_indices[-1] + 1} are needed.")
    for sequential_indices in _split_at_seeks(frame_indices, read_timeline(path)):
        yield from _read_sequentially(path, sequential_indices, frame_count)


def _split_at_seeks(frame_indices: Sequence[int], timeline: Timeline) -> Iterator[Sequence[int]]:
    """Split ``frame_indices`` wherever seeking to a keyframe skips more than ``_MIN_SEEK_DISTANCE`` frames.

    A suspect packet is never skipped, so that reading a sample of the frames raises the decoder's error for it.
    """
    start = 0
    gap_positions = np.flatnonzero(np.diff(frame_indices) > _MIN_SEEK_DISTANCE) + 1
    for position in gap_positions.tolist():
        previous = frame_indices[position - 1]
        target = frame_indices[position]
        has_keyframe = _contains_index(
            timeline.keyframe_indices, previous + _MIN_SEEK_DISTANCE, target - _MAX_REORDER_DELAY
        )
        if has_keyframe and not _contains_index(timeline.suspect_indices, previous, target):
            yield frame_indices[start:position]
            start = position
    yield frame_indices[start:]


def _contains_index(indices: np.ndarray, low: int, high: int) -> bool:
    """Return whether one of ``indices`` is above ``low`` and at most ``high``."""
    return bool(((low < indices) & (indices <= high)).any())


def _read_sequentially(path: Path, frame_indices: Sequence[int], frame_count: int) -> Iterator[np.ndarray]:
    """Yield the frames at ``frame_indices`` with a single seek, to the keyframe before the first."""
    decoded_index = -1
    frame: Any = None
    display_matrix = None
    with closing(_decode_from(path, frame_indices[0])) as frames:
        for index in frame_indices:
            while decoded_index < index:
                decoded_index, frame = next(frames, (frame_count, None))
            if decoded_index > index:
                raise InputError(f"{path} is damaged: frame {index} cannot be decoded. Copy or download it again.")
            if display_matrix is None:
                display_matrix = _get_display_matrix(frame)
            yield _apply_display_matrix(frame.to_ndarray(format="rgb24"), display_matrix)


def _decode_from(path: Path, first_index: int) -> Generator[tuple[int, Any]]:
    """Yield (index, frame) pairs, starting at or before ``first_index``."""
    pts = read_timeline(path).pts
    if pts is not None and first_index > _MAX_REORDER_DELAY:
        with _open_container(path) as container:
            container.seek(int(pts[first_index - _MAX_REORDER_DELAY]), stream=container.streams.video[0])
            frames = _enumerate_frames(container, pts)
            first_pair = next(frames, None)
            if first_pair and first_pair[0] <= first_index:  # Seeking can overshoot in a file without an index.
                yield first_pair
                yield from frames
                return
    with _open_container(path) as container:
        yield from _enumerate_frames(container, pts)


def _enumerate_frames(container: Any, pts: np.ndarray | None) -> Iterator[tuple[int, Any]]:
    for decoded_count, frame in enumerate(container.decode(video=0)):
        index = decoded_count if pts is None else int(np.searchsorted(pts, frame.pts))
        yield index, frame


def _get_display_matrix(frame: Any) -> np.ndarray:
    """Return the (2, 2) matrix that maps a stored pixel's row vector (x, y) to display coordinates."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]


def _apply_display_matrix(frame: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        frame = frame.swapaxes(0, 1)
        matrix = matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    return np.ascontiguousarray(frame[::y_step, ::x_step])


@contextmanager
def open_mp4_writer(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a uint8 RGB frame (H, W, 3) to an H.264 video, which is written atomically.

    H.264 requires even dimensions, so an odd height or width is padded by repeating the last row or column.
    """
    with atomic_write(path) as temp_path, av.open(str(temp_path), "w") as container:
        frame_rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", frame_rate, options={"crf": "12", "preset": "veryfast"})

        def write_frame(frame: np.ndarray) -> None:
            height, width = frame.shape[:2]
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
            if not stream.cctx.is_open:
                stream.cctx.height, stream.cctx.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

        yield write_frame
        container.mux(stream.encode())


def write_mp4(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write uint8 RGB ``frames``, each (H, W, 3), as an H.264 video."""
    with open_mp4_writer(path, fps) as write_frame:
        for frame in frames:
            write_frame(frame)
