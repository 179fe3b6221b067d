"""The interface through which data preparation reads episodes from a recording or the simulator."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from ioi_lightning.recordings.faults import Fault
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.provenance import Provenance
from ioi_lightning.recordings.selection import EpisodeSelection
from ioi_lightning.render.camera import Calibration
from ioi_lightning.robot.embodiment import Embodiment


class EpisodeInfo(NamedTuple):
    """The metadata of an episode, which is available without reading its content."""

    id: str
    task: str
    instruction: str
    split: str | None
    """train, validation or test, if the dataset assigns one."""
    frame_count: int
    """After ``data.frame_stride``."""
    recording: str = ""
    """The label of its source in a ``ConcatSource``."""
    fps: float | None = None
    """After ``data.frame_stride``, if known."""


class EpisodeDigests(NamedTuple):
    """Digests of an episode's content, independent of its id and path. Split manifests store the fields by position."""

    signals: str
    """Digest of the recorded signals from which the joints are computed."""
    frames: str
    """Digest of the episode's length and of three recorded frames."""
    content: str
    """Digest of everything that determines the prepared frames and joints."""
    calibration: str = ""
    """Digest of the camera calibration that ``content`` does not cover."""
    seed: int = 0
    """The seed of this episode's random samples."""


class EpisodeData(NamedTuple):
    """An episode at the model's size and frame rate. Index k of every field corresponds to frame k."""

    frames: Iterable[np.ndarray]
    """Each (H, W, 3) uint8 RGB."""
    joints: np.ndarray
    """(T, J) absolute positions, in the embodiment's order."""
    calibration: Calibration | None = None
    labels: np.ndarray | None = None
    """(T, H, W) uint8: 1 on the robot, 2 + i on object i, 0 elsewhere. For evaluation only."""
    objects: np.ndarray | None = None
    """(T, objects, 3) positions. For evaluation only."""

    def slice_frames(self, start: int, stop: int) -> EpisodeData:
        """Return the frames in [``start``, ``stop``), with the corresponding part of every other field."""
        indices = slice(start, stop)
        return EpisodeData(
            frames=islice(self.frames, start, stop),
            joints=self.joints[indices],
            calibration=None if self.calibration is None else self.calibration.rows(indices),
            labels=None if self.labels is None else self.labels[indices],
            objects=None if self.objects is None else self.objects[indices],
        )


class Source(Protocol):
    """A sequence of episodes of one robot. Methods take an index into ``episodes``."""

    name: str
    episodes: list[EpisodeInfo]
    embodiment: Embodiment
    workspace: np.ndarray | None
    """(2, 3) lower and upper corner of the orthographic views, if the mapping specifies them."""
    calibrated: bool
    """Whether every episode has a camera pose."""
    cameras: tuple[str, ...]
    """The cameras that are tiled horizontally into each frame."""
    notes: list[str]
    """Warnings for the report, such as the episodes that were skipped."""
    selection: EpisodeSelection
    """The episodes that ``data.include`` and ``data.exclude`` omit."""
    faults: dict[str, Fault]
    """The selected episodes, by id, that are omitted from ``episodes`` because they are unusable."""
    episodes_without_pose: list[str]
    """The ids of the ``episodes`` that have no camera pose."""
    calibration_errors: list[str]
    """A message for each camera whose calibration is ignored because it does not fit the recording."""

    @property
    def digests(self) -> list[EpisodeDigests]:
        """One for each episode."""

    @property
    def fingerprints(self) -> list[EpisodeFingerprint]:
        """One for each episode."""

    @property
    def provenance(self) -> Provenance:
        """The episodes from which the source's calibration or its generated video was made."""

    @property
    def aspect_ratio(self) -> float:
        """The width divided by the height of the frames, after cropping and tiling and before resizing."""

    @property
    def signal_names(self) -> tuple[str, ...]:
        """The signals from which the joints are computed."""

    def validate_episode(self, index: int) -> None:
        """Raise ``InputError`` if a fast check fails, so that preparation does not fail after a long time."""

    def read_trajectory(self, index: int) -> np.ndarray:
        """Return the joints (T, J) of every recorded frame, from which the episode's keyframes are subsampled."""

    def read_joints(self, index: int) -> np.ndarray:
        """Return ``read_episode(index).joints``."""

    def read_episode(self, index: int) -> EpisodeData:
        """Return the episode at the model's size and frame rate."""
