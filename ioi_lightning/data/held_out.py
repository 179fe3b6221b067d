"""Reads the episodes that a model was not trained on, one at a time and without the episode cache."""

from collections.abc import Sequence

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.calibration_noise import perturb_calibration
from ioi_lightning.data.clips import get_round_robin_order
from ioi_lightning.data.sources import open_sources
from ioi_lightning.data.split_recovery import recover_split_manifest
from ioi_lightning.data.splits.manifest import Segment, SplitManifest, SplitName
from ioi_lightning.data.splits.upstream import UpstreamFilter
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.source import EpisodeData


def resolve_split_manifest(
    stored: SplitManifest | None, training_data: DataSettings, rig: Rig, source: ConcatSource | None = None
) -> SplitManifest:
    """Return a model's ``stored`` manifest, or recover it for ``demo`` and 0.2.0 models, which store none.

    Args:
        training_data: The data settings that the model was trained with.
        rig: The model's rig, which verifies a recovered manifest.
        source: Episodes to try before those of ``training_data``, in case the training data has moved.
    """
    if stored is not None:
        return stored
    if training_data.path and source and (manifest := recover_split_manifest(source, training_data, rig)):
        return manifest
    cause = (
        f"This model is from release 0.2.0, which did not store which episodes of {training_data.name} it trained on"
    )
    hint = "Pass that data unchanged, or train the model again."
    try:
        manifest = recover_split_manifest(open_sources(training_data), training_data, rig)
    except InputError as error:
        raise InputError(f"{cause}. {error} {hint}") from None
    if manifest is None:
        raise InputError(f"{cause}, and that data has changed since. {hint}")
    return manifest


class HeldOutEpisodes:
    """The episodes of ``source`` that ``split_manifest`` assigns to ``split``.

    Args:
        include_new: Append the episodes that neither the manifest nor any upstream artifact contains.

    Attributes:
        segments: Their frame ranges, in round-robin order over the tasks. Each is longer than ``data.history``.
    """

    def __init__(
        self,
        source: ConcatSource,
        data: DataSettings,
        split_manifest: SplitManifest,
        split: SplitName = "test",
        include_new: bool = False,
    ) -> None:
        self.source = source
        self.split_manifest = split_manifest
        self._data = data
        self._split = split
        self._matching_members = split_manifest.find_matching_members(source)
        self._upstream = UpstreamFilter(source, split_manifest.upstream)
        self.segments = self._interleave_tasks(split_manifest.locate_members(source).segments[split])
        if include_new:
            self.segments += self._interleave_tasks(self._find_new_segments())
        if not self.segments:
            raise InputError(
                f"{source.name} contains no {split} episode of this model, and no other episode that it was not "
                "trained on. Pass other recordings with --data."
            )

    def _find_new_segments(self) -> list[Segment]:
        return [
            self._get_full_segment(episode)
            for episode in range(self.source.main_episode_count)
            if not self._matching_members[episode] and not self._upstream.find_artifact(episode)
        ]

    def _interleave_tasks(self, segments: Sequence[Segment]) -> list[Segment]:
        """Return the ``segments`` that have a frame to predict, in round-robin order over their tasks."""
        usable = [segment for segment in segments if segment.stop - segment.start > self._data.history]
        tasks = [self.source.episodes[segment.episode].task for segment in usable]
        return [usable[index] for index in get_round_robin_order(tasks)]

    def _get_full_segment(self, episode: int) -> Segment:
        return Segment(episode, 0, self.source.episodes[episode].frame_count)

    def find_segment(self, name: str) -> Segment:
        """Return the held-out segment of the episode with id or index ``name``, or all its frames if it has none."""
        episode_ids = [episode.id for episode in self.source.episodes]
        if name in episode_ids:
            index = episode_ids.index(name)
        elif name.isdecimal() and int(name) < len(episode_ids):
            index = int(name)
        else:
            raise make_unknown_name_error("episode", name, episode_ids, self.source.name)
        return next((segment for segment in self.segments if segment.episode == index), self._get_full_segment(index))

    def is_training_data(self, segment: Segment) -> bool:
        """Return whether the model or an upstream artifact was trained on ``segment`` or on a copy of it."""
        if self._split != "train" and segment in self.segments:
            return False
        if self._upstream.find_artifact(segment.episode):
            return True
        return any("train" in member.spans for member in self._matching_members[segment.episode])

    def read_segment(self, segment: Segment, max_frames: int | None = None) -> EpisodeData:
        """Read up to ``max_frames`` frames of ``segment``, with ``data.render.calibration_error`` applied."""
        index, start, stop = segment
        if max_frames is not None:
            stop = min(stop, start + max_frames)
        episode = self.source.read_episode(index)
        calibration = perturb_calibration(episode.calibration, self.source.digests[index], self._data)
        return episode._replace(calibration=calibration).slice_frames(start, stop)
