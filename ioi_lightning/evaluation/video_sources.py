"""Finds the videos at a path: video files, NumPy arrays and directories of images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media import image_sequence, video
from ioi_lightning.media.image_decoding import count_channels, read_array_frames
from ioi_lightning.media.image_sequence import find_image_sequences, read_image
from ioi_lightning.recordings.formats import episode_id, files_under, format_skipped_notes
from ioi_lightning.runtime.files import require_file


@dataclass(frozen=True)
class VideoSource:
    """A video file, an array or an image sequence, whose frames are read on demand."""

    path: Path
    frame_count: int
    read_frames: Callable[[Sequence[int]], Iterator[np.ndarray]]
    """Yields the uint8 RGB frames (H, W, 3) at the given indices."""
    times: np.ndarray | None = None
    """For a video file, each frame's time in seconds from the first frame."""
    frame_ids: Sequence[object] | None = None
    """For images, each frame's number, or its file stem if the files have no numbers."""
    durations: np.ndarray | None = None
    """For a GIF, the seconds for which each frame is shown."""

    def repeat_frames(self, counts: np.ndarray) -> VideoSource:
        """Return this GIF at a constant frame rate, with frame k repeated ``counts[k]`` times."""
        assert self.durations is not None
        stored_indices = np.arange(self.frame_count).repeat(counts)

        def read_frames(frame_indices: Sequence[int]) -> Iterator[np.ndarray]:
            return self.read_frames(stored_indices[frame_indices].tolist())

        times = np.arange(len(stored_indices)) * np.median(self.durations / counts)
        return VideoSource(self.path, len(times), read_frames, times)


def find_videos(path: Path, notes: list[str]) -> dict[str, VideoSource]:
    """Return the videos at or below ``path`` by relative name, and list the skipped files in ``notes``."""
    if not path.is_dir():
        return {"": _open_file(require_file(path))}
    files = files_under(path, (*video.SUFFIXES, ".npy"))
    files_by_name = {episode_id(file, path): file for file in files}
    image_videos = _find_image_videos(path, notes)
    # If there are both video files and image sequences, the less numerous are previews or thumbnails.
    sequence_names = {name for name, source in image_videos.items() if source.frame_count > 1}
    if not files or (len(sequence_names) >= len(files) and sequence_names != files_by_name.keys()):
        if not image_videos:
            raise InputError(
                f"{path} contains no videos or images. Use files ending in {format_list(video.SUFFIXES)} or .npy."
            )
        notes += format_skipped_notes("video(s) beside image sequences", [str(file) for file in files])
        return image_videos
    if len(files_by_name) < len(files):
        raise InputError(f"{path} has videos whose names differ only in their suffix. Keep one of each.")
    sequence_paths = [str(source.path) for source in image_videos.values()]
    notes += format_skipped_notes("image sequence(s) beside videos", sequence_paths)
    return {name: _open_file(file) for name, file in files_by_name.items()}


def _find_image_videos(path: Path, notes: list[str]) -> dict[str, VideoSource]:
    """Return the numbered image sequences or, if there are none, one video per directory of images."""
    images = files_under(path, image_sequence.SUFFIXES)
    sequences = find_image_sequences(images)
    numbered_files = {file for sequence in sequences for file in sequence.files}
    unnumbered_files = [file for file in images if file not in numbered_files]
    sources = [_open_images(sequence.path, sequence.files, sequence.frame_numbers) for sequence in sequences]
    if sources:
        notes += format_skipped_notes("image(s) without a frame number", [str(file) for file in unnumbered_files])
    else:
        for directory in dict.fromkeys(file.parent for file in unnumbered_files):
            files = [file for file in unnumbered_files if file.parent == directory]
            sources.append(_open_images(directory, files, [file.stem for file in files]))
    return {source.path.relative_to(path).as_posix(): source for source in sources}


def _open_images(path: Path, files: list[Path], frame_ids: Sequence[object] | None) -> VideoSource:
    def read_frames(frame_indices: Sequence[int]) -> Iterator[np.ndarray]:
        return (read_image(files[index]) for index in frame_indices)

    return VideoSource(path, len(files), read_frames, frame_ids=frame_ids)


def _open_file(file: Path) -> VideoSource:
    suffix = file.suffix.lower()
    if suffix in image_sequence.SUFFIXES:
        return _open_images(file, [file], None)
    if suffix == ".npy":
        frames = _LazyArray(file)
        return VideoSource(file, len(frames), partial(read_array_frames, frames, location=file))
    video.check_not_truncated(file)
    times = video.read_timeline(file).times
    durations = video.read_durations(file) if suffix == ".gif" and len(times) else None
    return VideoSource(file, len(times), partial(video.read_frames, file), times - times[:1], durations=durations)


class _LazyArray:
    """Memory-maps a .npy file anew for each frame, because a persistent map would keep all of it resident."""

    def __init__(self, file: Path) -> None:
        require_file(file)
        self._open_memmap = partial(np.lib.format.open_memmap, file, "r")
        try:
            array = self._open_memmap()
        except ValueError:
            raise InputError(
                f"{file} is damaged, or contains pickled objects, which are never loaded. Save a plain array."
            ) from None
        self.shape = array.shape
        self.dtype = array.dtype
        if count_channels(self.shape) is None:
            raise InputError(f"{file} is {self.dtype} {self.shape}. Save it as uint8 (frames, height, width, 3).")

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(self._open_memmap()[index])
