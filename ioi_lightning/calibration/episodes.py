"""Opens the episodes of a calibration, and identifies those that are unreadable."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.actions import ActionConverter, check_joint_limits
from ioi_lightning.recordings.channel_order import apply_channel_order
from ioi_lightning.recordings.concat_source import get_unique_suffixes
from ioi_lightning.recordings.content_hash import TrackedSignals
from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.faults import MappingMismatchError
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import Mapping, load_mapping
from ioi_lightning.recordings.recorded_source import resolve_mapping_name

MAX_RANGE_RATIO = 1.5
"""No sign or offset can correct values that span more than this multiple of a joint's range."""


class UnreadableEpisodesError(InputError):
    """Some episodes cannot be read. ``causes`` has the error message of each, by ``SourceEpisode.name``."""

    def __init__(self, causes: dict[str, str]) -> None:
        super().__init__(" ".join(causes.values()))
        self.causes = causes


class SourceEpisode(NamedTuple):
    """An episode, and the recording that it belongs to."""

    recording_path: str
    recording_name: str
    """The shortest suffix of ``recording_path`` that is unique among the recordings."""
    episode: Episode

    @property
    def name(self) -> str:
        """An identifier that is unique across recordings."""
        return f"{self.recording_name}/{self.episode.id}"

    @property
    def location(self) -> str:
        """The file and the episode id, for error messages."""
        return f"{self.episode.file} (episode {self.episode.id})"

    def read_joints(self, converter: ActionConverter, signals: TrackedSignals | None = None) -> np.ndarray:
        """Return the (T, J) joint values. ``signals`` are the episode's signals, if they are already loaded."""
        joints = converter(self.episode.signals() if signals is None else signals, self.location)
        if len(joints) != self.episode.length:
            raise InputError(
                f"{self.location} has {len(joints)} rows of joints for {self.episode.length} frames. "
                "Give one row per frame."
            )
        return joints

    def read_frames(self, camera: str, frame_indices: range) -> Iterator[np.ndarray]:
        """Yield the (H, W, 3) frames of ``camera``. Raises ``UnreadableEpisodesError`` if the video is damaged."""
        with self.wrap_read_errors():
            yield from self.episode.cameras[camera].read(frame_indices)

    @contextmanager
    def wrap_read_errors(self) -> Iterator[None]:
        """Convert an ``InputError`` to an ``UnreadableEpisodesError`` that names this episode."""
        try:
            yield
        except InputError as error:
            raise UnreadableEpisodesError({self.name: str(error)}) from error


def normalize_path(name: str) -> str:
    """Return the ``SourceEpisode.recording_path`` of the recording ``name``."""
    return os.path.normpath(Path(name).expanduser().absolute())


def open_episodes(
    data: Sequence[str], mapping: str | None, cameras: Sequence[str], reader: str | None
) -> tuple[list[SourceEpisode], Mapping, Recording]:
    """Open the recordings ``data``.

    Returns:
        The non-empty episodes, their common mapping, and one ``Recording`` that merges them. Its ``unreadable`` has
        keys in the form of ``SourceEpisode.name``.
    """
    names_by_path = {normalize_path(name): name for name in data}
    episodes = []
    mappings = []
    notes = []
    unreadable: dict[str, str] = {}
    for (path, name), suffix in zip(names_by_path.items(), get_unique_suffixes(list(names_by_path))):
        directory, recording = open_recording(name, reader, cameras)
        mapping_name = resolve_mapping_name(directory, recording, mapping)
        if not mapping_name:
            raise InputError(
                f"{name} does not record its robot and units. Give --mapping: a bundled one such as so101_degrees, or "
                "the draft from 'ioi inspect DATA --robot URDF'. Its signs and offsets may be wrong."
            )
        mappings.append(load_mapping(mapping_name))
        recording = apply_channel_order(recording, mappings[-1].channel_order)
        episodes += [SourceEpisode(path, suffix, episode) for episode in recording.episodes if episode.length > 0]
        notes += recording.notes
        unreadable |= {f"{suffix}/{episode_id}": cause for episode_id, cause in recording.unreadable.items()}
    if any(other != mappings[0] for other in mappings):
        raise InputError(
            f"{format_list(data)} have different mappings. Choose one with --mapping, or calibrate each separately."
        )
    if not episodes:
        raise InputError(f"{format_list(data)}: every episode is empty. Copy or download them again.")
    merged = Recording(recording.format, [source.episode for source in episodes], notes=notes, unreadable=unreadable)
    return episodes, mappings[0], merged


def screen_signals(
    episodes: Iterable[SourceEpisode], converter: ActionConverter
) -> tuple[dict[str, str], dict[str, str]]:
    """Read the joints of ``episodes``, without decoding video.

    Returns:
        By ``SourceEpisode.name``: ``EpisodeFingerprint.signals`` of the intact episodes, and the others' errors.
    """
    digests = {}
    errors = {}
    for source in episodes:
        try:
            signals = TrackedSignals(source.episode.signals())
            _check_for_spikes(source.read_joints(converter, signals), converter, source.location)
        except InputError as error:
            errors[source.name] = str(error)
        else:
            digests[source.name] = signals.hash_accessed_columns()
    return digests, errors


def _check_for_spikes(joints: np.ndarray, converter: ActionConverter, location: str) -> None:
    """Raise for sensor spikes that no sign or offset explains. Other limit violations are expected at this stage."""
    for index, name in enumerate(converter.embodiment.joint_names):
        joint = converter.robot.joints[name]
        if np.ptp(joints[:, index]) > MAX_RANGE_RATIO * (joint.upper - joint.lower):
            with suppress(MappingMismatchError):
                check_joint_limits(converter.robot, [name], joints[:, [index]], location)


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return up to ``max_count`` evenly spaced elements of ``items``, starting with the first."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]
