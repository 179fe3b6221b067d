"""The records that every reader returns. Signals and frames are loaded lazily."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.media import video

_SPLIT_ALIASES = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}


@dataclass(frozen=True)
class Footage:
    """The frames of one camera in one episode."""

    file: Path
    """The file that contains the frames. Its content is hashed into cache keys."""
    read: Callable[[range], Iterator[np.ndarray]]
    """Takes a range of frame indices, and yields a uint8 RGB array (H, W, 3) for each."""
    validate: Callable[[], None] = lambda: None
    """Raises ``InputError`` for a defect that can be detected without decoding, such as a wrong frame count."""
    calibration: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None
    """Returns intrinsics (3, 3) and ``camera_from_world`` (4, 4) in OpenCV's convention, or one of each per frame."""
    extra_files: tuple[Path, ...] = ()
    """Further files that contain frames, as in a directory of images."""
    is_bgr: bool = False
    """Whether the files store red and blue exchanged, which ``read`` reverses."""

    @property
    def files(self) -> tuple[Path, ...]:
        """All files that contain frames."""
        return self.file, *self.extra_files

    @classmethod
    def in_video(cls, file: Path, length: int, first_frame: int = 0, max_extra_frames: int = 0) -> Footage:
        """Read ``length`` consecutive frames of the video ``file``, starting at ``first_frame``.

        Args:
            max_extra_frames: The number of unused frames that validation accepts at the end of the file.
        """

        def validate() -> None:
            frame_count = video.count_frames(file)
            if frame_count < first_frame + length:
                video.check_not_truncated(file)
            check_frame_count(file, frame_count, first_frame + length, max_extra_frames)

        def read(indices: range) -> Iterator[np.ndarray]:
            return video.read_frames(file, range(first_frame + indices.start, first_frame + indices.stop, indices.step))

        return cls(file, read, validate)


@dataclass(frozen=True)
class Episode:
    """One recorded trajectory. Row k of each signal corresponds to frame k of each camera."""

    id: str
    """Unique within the recording."""
    length: int
    """The number of rows."""
    file: Path
    """The file that contains the signals."""
    signals: Callable[[], Mapping[str, np.ndarray]]
    """Returns arrays (length, width) by name, in the recorded units."""
    cameras: dict[str, Footage]
    """By camera name."""
    task: str = ""
    """The name by which splits and reports group episodes."""
    instruction: str = ""
    """The language instruction."""
    split: str | None = None
    """train, validation or test, if the dataset assigns one."""
    fps: float | None = None
    """Rows per second, if known."""
    hands: tuple[str, ...] = ()
    """Signals that start with an end effector's measured x, y and z in metres. They are used to check the mapping."""


@dataclass(frozen=True)
class Recording:
    """A dataset that a reader has opened."""

    format: str
    """The format's name, as ``ioi inspect`` prints it."""
    episodes: list[Episode]
    mapping: str | None = None
    """The name of the mapping that the format implies, if any."""
    metadata: list[Path] = field(default_factory=list)
    """Other files on which the episodes depend. Their content is hashed into cache keys."""
    notes: list[str] = field(default_factory=list)
    """Warnings for the user."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Maps alternative camera names, in lower case, to the names that the episodes use."""
    scene_cameras: tuple[str, ...] = ()
    """The format's conventional names for the main scene camera, which is the default if no camera is selected."""
    download: Callable[[Sequence[str]], None] = lambda cameras: None
    """Takes camera names and downloads their files, for a recording on the Hugging Face Hub."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The error message of each episode, by id, that is missing from ``episodes`` because its table is damaged."""
    robot_type: str = ""
    """The dataset's own name for its robot, if it has one."""

    @property
    def cameras(self) -> list[str]:
        """The camera names, in descending order of the number of episodes that have them."""
        counts = Counter(name for episode in self.episodes for name in episode.cameras)
        return [name for name, _ in counts.most_common()]

    def resolve_camera_name(self, name: str, location: object = "") -> str:
        """Return the full camera name for a name, an alias or a last component (``top`` in ``images.top``).

        Raises ``InputError``, prefixed with ``location``, unless exactly one camera matches.
        """
        cameras = self.cameras
        for candidate in (name, self.aliases.get(name.casefold())):
            if candidate in cameras:
                return candidate
        matches = [camera for camera in cameras if re.split(r"[./]", camera)[-1].casefold() == name.casefold()]
        if len(matches) != 1:
            raise make_unknown_name_error("camera", name, matches or cameras, location)
        return matches[0]


def parse_split_name(name: str) -> str | None:
    """Return train, validation or test for a common spelling of a split's name, or else None."""
    return _SPLIT_ALIASES.get(name.lower())


def check_frame_count(location: object, frame_count: int, row_count: int, max_extra_frames: int = 0) -> None:
    """Raise ``InputError`` unless ``frame_count`` is from ``row_count`` to ``row_count + max_extra_frames``."""
    if not row_count <= frame_count <= row_count + max_extra_frames:
        raise InputError(
            f"{location} has {frame_count} frames, but its joint rows need {row_count}, one per row. "
            "Trim the longer one, or resample if their rates differ."
        )


def to_signal_array(values: object) -> np.ndarray:
    """Convert ``values`` (T, ...) to a float64 array (T, width)."""
    array = np.asarray(values, float)
    return array.reshape(len(array), math.prod(array.shape[1:]))
