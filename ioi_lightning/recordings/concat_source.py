"""Concatenates the episodes of several sources under one index."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.calibration_coverage import explain_missing_calibration
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.source import EpisodeData, EpisodeDigests, EpisodeInfo, Source

_MAX_FPS_RATIO = 1.1


def get_unique_suffixes(paths: Sequence[str]) -> list[str]:
    """Return the fewest trailing components that distinguish ``paths``. Identical paths are numbered instead."""
    components = [Path(path).absolute().parts for path in paths]
    for count in range(1, max(map(len, components)) + 1):
        suffixes = [Path(*parts[-count:]).as_posix() for parts in components]
        if len(set(suffixes)) == len(suffixes):
            return suffixes
    return [f"{Path(path).name} ({number})" for number, path in enumerate(paths, 1)]


class ConcatSource:
    """The episodes of ``sources``, followed by those of ``test_sources``, which are used only for testing.

    All sources must have the same robot, driven joints and number of cameras. If there are several, each episode id is
    prefixed with its source's label.
    """

    def __init__(self, sources: Sequence[Source], test_sources: Sequence[Source] = ()) -> None:
        self.sources = [*sources, *test_sources]
        self.labels = get_unique_suffixes([source.name for source in self.sources])
        for source in self.sources[1:]:
            _check_compatible(sources[0], source)
        self.name = " and ".join(source.name for source in sources)
        self.embodiment = sources[0].embodiment
        self.cameras = sources[0].cameras
        self.calibrated = all(source.calibrated for source in self.sources)
        self.workspace = _merge_workspaces(sources)
        self.main_episode_count = sum(len(source.episodes) for source in sources)
        """The index of the first episode of ``test_sources``."""
        self.episodes: list[EpisodeInfo] = []
        self.notes: list[str] = []
        self._prefixes = [f"{label}/" if len(self.sources) > 1 else "" for label in self.labels]
        self._source_indices: list[tuple[Source, int]] = []
        for label, prefix, source in zip(self.labels, self._prefixes, self.sources):
            self.episodes += [episode._replace(id=prefix + episode.id, recording=label) for episode in source.episodes]
            self.notes += [f"{label}: {note}" if prefix else note for note in source.notes]
            self._source_indices += [(source, index) for index in range(len(source.episodes))]
        frame_rates = {episode.fps for episode in self.episodes if episode.fps}
        if frame_rates and max(frame_rates) > _MAX_FPS_RATIO * min(frame_rates):
            self.notes.append(
                f"The episodes have frame rates from {min(frame_rates):.3g} to {max(frame_rates):.3g} fps, so clips "
                "differ in duration."
            )

    @property
    def calibration_problem(self) -> str | None:
        """A message with the number of episodes that have a camera pose, and a hint. None if all have one."""
        return None if self.calibrated else explain_missing_calibration(self.sources, self._prefixes)

    @cached_property
    def digests(self) -> list[EpisodeDigests]:
        """One for each episode."""
        return [digests for source in self.sources for digests in source.digests]

    @cached_property
    def fingerprints(self) -> list[EpisodeFingerprint]:
        """One for each episode, named by the episode's prefixed id."""
        fingerprints = [fingerprint for source in self.sources for fingerprint in source.fingerprints]
        return [fingerprint.replace(name=episode.id) for fingerprint, episode in zip(fingerprints, self.episodes)]

    def explain_absence(self, episode_id: str) -> str | None:
        """Return why the episode that reports name ``episode_id`` is excluded or unusable, or None if it is neither."""
        for prefix, source in zip(self._prefixes, self.sources):
            source_id = episode_id.removeprefix(prefix)
            if setting := source.selection.omitted.get(source_id):
                return f"{episode_id} is excluded by {setting}."
            if fault := source.faults.get(source_id):
                return f"{episode_id} is unusable: {fault.message}"
        return None

    def is_generated(self, index: int) -> bool:
        """Return whether a world model generated the video of episode ``index``."""
        source, _ = self._source_indices[index]
        return source.provenance.generator is not None

    def check_joint_names(self, joint_names: Sequence[str]) -> None:
        """Raise ``InputError`` unless a model's ``joint_names`` equal the driven joints, in order."""
        driven = self.embodiment.joint_names
        if driven != list(joint_names):
            raise InputError(
                f"{self.name} drives {format_list(driven)}, but the model takes {format_list(joint_names)}. Use the "
                "mapping that it was trained with."
            )

    def validate_episode(self, index: int) -> None:
        """Raise ``InputError`` if episode ``index`` fails a check that needs no decoding."""
        source, source_index = self._source_indices[index]
        source.validate_episode(source_index)

    def read_trajectory(self, index: int) -> np.ndarray:
        """Return the joints (T, J) of every recorded frame of episode ``index``."""
        source, source_index = self._source_indices[index]
        return source.read_trajectory(source_index)

    def read_joints(self, index: int) -> np.ndarray:
        """Return the joints (T, J) of episode ``index`` at the model's frame rate."""
        source, source_index = self._source_indices[index]
        return source.read_joints(source_index)

    def read_episode(self, index: int) -> EpisodeData:
        """Return episode ``index`` at the model's size and frame rate."""
        source, source_index = self._source_indices[index]
        return source.read_episode(source_index)


def _check_compatible(first: Source, second: Source) -> None:
    expected = first.embodiment
    actual = second.embodiment
    names = f"{first.name} and {second.name}"
    if expected.joint_names != actual.joint_names:
        raise InputError(
            f"{names} drive different joints ({format_list(expected.joint_names)}; {format_list(actual.joint_names)}). "
            "Use mappings that list the same joints in the same order."
        )
    if expected.robot.fingerprint != actual.robot.fingerprint or expected.held_joints != actual.held_joints:
        raise InputError(f"{names} have different robots. Use mappings with the same robot, draw, colours and hold.")
    if len(first.cameras) != len(second.cameras):
        raise InputError(f"{names} have different numbers of cameras. Select the same number for each.")


def _merge_workspaces(sources: Sequence[Source]) -> np.ndarray | None:
    """Return the bounding box (2, 3) of the workspaces that ``sources`` specify, or None if none does."""
    workspaces = [source.workspace for source in sources if source.workspace is not None]
    if not workspaces:
        return None
    corners = np.concatenate(workspaces)
    return np.stack([corners.min(0), corners.max(0)])
