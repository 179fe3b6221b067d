"""The clips of each split, for a source of episodes and a split manifest."""

from functools import cached_property

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.clips import ClipSet, build_clip_table, get_clip_starts, subsample_clips
from ioi_lightning.data.episode_store import EpisodeStore
from ioi_lightning.data.motion_filter import detect_moving_clips
from ioi_lightning.data.splits.deduplication import get_exact_copy_key, group_duplicates
from ioi_lightning.data.splits.manifest import Segment, SplitManifest, SplitName
from ioi_lightning.data.splits.upstream import UpstreamFilter
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.storage import cache

_MIN_CLIP_COUNTS = {"train": 1, "validation": 1, "test": 2}


class NoUnseenEpisodesError(InputError):
    """Upstream artifacts learned from so many of the test episodes that too few are left."""

    def __init__(self, dataset_name: str, excluded: dict[str, list[str]]) -> None:
        self.artifacts = list(excluded)
        causes = [f"{artifact} learned from {format_list(names, 5)}" for artifact, names in excluded.items()]
        super().__init__(
            f"{dataset_name}: too few test episodes are left, because {', and '.join(causes)}. Choose a data.split "
            "that tests on other episodes, or pass new recordings with --test-data."
        )


class ClipIndex:
    """Lists the train, validation and test clips. Construction is cheap, since episodes are decoded on first read.

    If ``source`` includes the recordings of ``data.test_path``, they replace the manifest's test split.

    Attributes:
        segments: The frame ranges of each split, as located in ``source``.
        store: Reads the decoded episodes.
    """

    def __init__(self, source: ConcatSource, split_manifest: SplitManifest, settings: DataSettings) -> None:
        self.source = source
        self.split_manifest = split_manifest
        self.settings = settings
        self.store = EpisodeStore(source, settings)
        self.segments, self._missing, self._excluded = split_manifest.locate_members(source)
        self._clips: dict[SplitName, ClipSet] = {}
        self._test_data_notes: list[str] = []
        if source.main_episode_count < len(source.episodes):
            self._use_test_data()

    def _use_test_data(self) -> None:
        """Replace the test split by the distinct episodes of ``data.test_path`` that no stage has learned from."""
        source = self.source
        candidates = range(source.main_episode_count, len(source.episodes))
        unseen = self.split_manifest.filter_unseen_episodes(source, candidates)
        unseen.sort(key=lambda index: source.digests[index].content)
        if not unseen:
            raise InputError(
                "Every episode of --test-data is a training or validation episode, or a copy of one. Pass recordings "
                "that are not in --data."
            )
        if seen_ids := [source.episodes[index].id for index in sorted(set(candidates) - set(unseen))]:
            self._test_data_notes.append(
                f"Left out {len(seen_ids)} test episode(s) that training or validation used: "
                f"{format_list(seen_ids, 5)}."
            )
        self.segments["test"] = []
        self._missing["test"] = []
        self._excluded = {}
        distinct = {get_exact_copy_key(source.digests[index]): index for index in unseen}
        upstream = UpstreamFilter(source, self.split_manifest.upstream)
        for index in distinct.values():
            if artifact := upstream.find_artifact(index):
                self._excluded.setdefault(artifact, []).append(source.episodes[index].id)
            else:
                self.segments["test"].append(Segment(index, 0, source.episodes[index].frame_count))

    @cached_property
    def notes(self) -> list[str]:
        """Warnings about omitted episodes and possible leakage, for the report."""
        source = self.source
        notes = source.notes + self._test_data_notes
        if short_ids := [episode.id for episode in source.episodes if episode.frame_count < self.settings.clip_length]:
            notes.append(
                f"Left out {len(short_ids)} episode(s) that are shorter than a clip: {format_list(short_ids, 5)}."
            )
        distinct_keys = {get_exact_copy_key(digests) for digests in source.digests[: source.main_episode_count]}
        if duplicate_count := source.main_episode_count - len(distinct_keys):
            notes.append(f"{duplicate_count} episode(s) repeat others, and count once.")
        if missing := self._missing["test"]:
            notes.append(f"{len(missing)} of the run's test episodes are not in this data: {format_list(missing, 5)}.")
        for artifact, names in self._excluded.items():
            notes.append(
                f"Left out {len(names)} test episode(s) that {artifact} learned from: {format_list(names, 5)}."
            )
        if self.split_manifest.settings.by_time and not self.settings.test_path:
            notes.append(
                "Test clips are the ends of the training episodes and show the same scenes, so the results "
                "overestimate generalization."
            )
        return notes + self._describe_provenance()

    def list_rollout_clips(self, chunk_count: int) -> list[int]:
        """Return the indices of the test clips whose segments continue for ``chunk_count`` chunks after the history."""
        stops = {segment.episode: segment.stop for segment in self.segments["test"]}
        table = self.get_clips("test").table.tolist()
        frame_counts = [stops[episode] - clip_start - self.settings.history for episode, clip_start in table]
        max_chunk_count = max(frame_counts) // self.settings.future
        if chunk_count > max_chunk_count:
            raise InputError(
                f"metrics.rollout_chunks is {chunk_count}, but no test clip of {self.settings.name} continues for more "
                f"than {max_chunk_count} chunks of {self.settings.future} frames. Use at most {max_chunk_count}."
            )
        return [index for index, count in enumerate(frame_counts) if count >= chunk_count * self.settings.future]

    def _describe_provenance(self) -> list[str]:
        """Return notes on generated episodes, and on test episodes whose video the calibration used."""
        source = self.source
        notes = []
        if generated_count := sum(source.is_generated(segment.episode) for segment in self.segments["train"]):
            notes.append(f"A world model generated {generated_count} of the training episodes.")
        if any(source.is_generated(segment.episode) for segment in self.segments["test"]):
            notes.append("The test video was generated by a world model, and is not ground truth.")
        pose_signals: set[str] = set()
        calibration_signals: set[str] = set()
        for recording in source.sources:
            provenance = recording.provenance
            pose_signals.update(episode.signals for episode in provenance.camera_pose_episodes)
            if provenance.calibration:
                calibration_signals.update(episode.signals for episode in provenance.calibration.episodes)
        if names := self._find_test_episodes(pose_signals):
            notes.append(
                f"The camera had moved, so its pose was fitted to the video of {len(names)} test episode(s): "
                f"{format_list(names, 5)}."
            )
        if names := self._find_test_episodes(calibration_signals):
            notes.append(f"The calibration was fitted to all frames of {format_list(names, 5)}, test clips included.")
        return notes

    def _find_test_episodes(self, signal_digests: set[str]) -> list[str]:
        """Return the ids of the test episodes whose digest of signals is among ``signal_digests``."""
        fingerprints = [self.source.fingerprints[segment.episode] for segment in self.segments["test"]]
        return [fingerprint.name for fingerprint in fingerprints if fingerprint.signals in signal_digests]

    @property
    def has_all_training_episodes(self) -> bool:
        """Whether every training episode of the manifest is in ``source``, unchanged."""
        actual = [self.source.digests[segment.episode] for segment in self.segments["train"]]
        expected = [member.digests for member, _, _ in self.split_manifest.get_spans("train")]
        return actual == expected

    def get_clips(self, split: SplitName) -> ClipSet:
        """Return the clips of ``split``, or raise ``InputError`` if there are too few.

        Validation and test clips are subsampled to ``data.validation_clips`` and ``data.test_clips``.
        """
        if split not in self._clips:
            self._clips[split] = self._select_clips(split)
        return self._clips[split]

    def _select_clips(self, split: SplitName) -> ClipSet:
        settings = self.settings
        table = build_clip_table(self.segments[split], settings)
        self._check_clip_count(split, len(table))
        if settings.moving_clips and (not settings.is_simulated or split == "test"):
            table = self._filter_moving_clips(split, table)
        if split == "train":
            return ClipSet(table)
        first_id = self._count_manifest_clips("train")
        max_count = settings.validation_clips
        if split == "test":
            first_id += min(self._count_manifest_clips("validation"), settings.validation_clips)
            max_count = settings.test_clips
        return ClipSet(subsample_clips(table, max_count, self.source.episodes), first_id)

    def _check_clip_count(self, split: SplitName, clip_count: int) -> None:
        """Raise ``InputError`` if ``split`` has too few clips, or if a training episode is missing."""
        name = self.source.name
        missing = self._missing[split]
        has_too_few = clip_count < _MIN_CLIP_COUNTS[split]
        if has_too_few and split == "test" and self._excluded:
            raise NoUnseenEpisodesError(name, self._excluded)
        if missing and (has_too_few or split == "train"):
            summary = f"{name} lacks {len(missing)} of the run's {split} episodes, such as {missing[0]}."
            hint = "Pass the data that the run was trained with. To test on other recordings, use --test-data."
            raise InputError(" ".join(filter(None, [summary, self.source.explain_absence(missing[0]), hint])))
        if has_too_few:
            raise InputError(
                f"{name}: {len(self.split_manifest.members)} episode(s) give {clip_count} {split} clips of "
                f"{self.settings.clip_length} frames, which is too few. Add episodes, lower data.clip_stride, or "
                "split each episode by time with --set data.split.by_time=true."
            )

    def _filter_moving_clips(self, split: SplitName, table: np.ndarray) -> np.ndarray:
        moving = table[detect_moving_clips(self.source, table, self.settings.clip_length)]
        if len(moving) < _MIN_CLIP_COUNTS[split]:
            raise InputError(
                f"{self.source.name}: the joints move in only {len(moving)} of {len(table)} {split} clips. Check that "
                "the mapping reads the correct signals, raise data.frame_stride, or set data.moving_clips=false."
            )
        return moving

    def _count_manifest_clips(self, split: SplitName) -> int:
        """Count the clips of ``split`` in the manifest, including those of episodes that ``source`` lacks."""
        spans = self.split_manifest.get_spans(split)
        return sum(len(get_clip_starts(start, stop, self.settings)) for _, start, stop in spans)

    def compute_digest(self, split: SplitName, include_calibration: bool = False) -> str:
        """Return a hash of the content, start frames and noise seeds of the clips of ``split``."""
        table, first_id = self.get_clips(split)
        clip_digests = [self.source.digests[episode] for episode in table[:, 0]]
        contents = [digests.content for digests in clip_digests]
        calibrations = [digests.calibration for digests in clip_digests] if include_calibration else None
        clip_shape = self.settings.history, self.settings.future
        return cache.compute_digest(contents, calibrations, table[:, 1].tolist(), first_id, clip_shape)

    @cached_property
    def duplicate_groups(self) -> list[str]:
        """The name of each episode's duplicate group. Confidence intervals treat a group as one observation."""
        return group_duplicates(self.source).source
