"""The split manifest: each episode's split, stored with a run. It identifies episodes by content, not by name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple

from ioi_lightning.config.settings import SplitSettings
from ioi_lightning.data.splits.deduplication import get_exact_copy_key, group_duplicates
from ioi_lightning.data.splits.upstream import UpstreamFilter
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.provenance import SeenEpisodes
from ioi_lightning.recordings.source import EpisodeDigests
from ioi_lightning.storage import cache
from ioi_lightning.storage.records import FrozenModel, Record

SplitName = Literal["train", "validation", "test"]
SPLIT_NAMES: tuple[SplitName, ...] = ("train", "validation", "test")


class Segment(NamedTuple):
    """The frames [``start``, ``stop``) of the episode with index ``episode`` in a source."""

    episode: int
    start: int
    stop: int


class SplitMember(FrozenModel):
    """One episode of a manifest."""

    name: str
    """The episode's id when the manifest was created. It is not used for matching."""
    recording: str
    digests: EpisodeDigests
    frames: int
    """The frame count."""
    spans: dict[SplitName, tuple[int, int]]
    """The start and stop frame in each split. There is one split, unless ``data.split.by_time`` is set."""
    keyframes: str = ""
    """See ``EpisodeFingerprint.keyframes``."""
    fps: float | None = None

    @property
    def fingerprint(self) -> EpisodeFingerprint:
        """The episode's fingerprint when the manifest was created."""
        return EpisodeFingerprint(
            name=self.name, signals=self.digests.signals, frames=self.digests.frames, keyframes=self.keyframes
        )


class LocatedSplits(NamedTuple):
    """The result of matching a manifest against the current episodes of a source."""

    segments: dict[SplitName, list[Segment]]
    """The members that were found, in the manifest's order."""
    missing: dict[SplitName, list[str]]
    """The names of the members that are not in the source."""
    excluded: dict[str, list[str]]
    """For each upstream artifact, the ids of the test episodes that it learned from. They are not in ``segments``."""


class SplitManifest(Record):
    """The episodes of each split, and the settings that assigned them."""

    KIND: ClassVar[str] = "split"
    REPAIR_HINT: ClassVar[str] = "Restore it from a copy. Both the run directory and its 'model' directory have one."

    settings: SplitSettings
    members: tuple[SplitMember, ...]
    upstream: tuple[SeenEpisodes, ...] = ()
    """What the run's backbone, search, calibration and generated data learned from. None of it is tested on."""

    def add_upstream(self, records: Iterable[SeenEpisodes]) -> SplitManifest:
        """Return this manifest with ``records`` added to ``upstream``."""
        return self.replace(upstream=tuple(dict.fromkeys([*self.upstream, *records])))

    def get_seen_episodes(self, *splits: SplitName) -> SeenEpisodes:
        """Return the record for an artifact that learned from the episodes in ``splits``, and so from ``upstream``."""
        stops: dict[str, int] = {}
        for split in SPLIT_NAMES:
            if split in splits:
                stops |= {member.name: stop for member, _, stop in self.get_spans(split)}
        members = [member for member in self.members if member.name in stops]
        seen_fractions = tuple((member.digests.signals, stops[member.name] / member.frames) for member in members)
        seen = SeenEpisodes(episodes=tuple(member.fingerprint for member in members), partial=seen_fractions)
        return SeenEpisodes.merge([seen, *self.upstream])

    def get_spans(self, split: SplitName) -> list[tuple[SplitMember, int, int]]:
        """Return (member, start frame, stop frame) for each member of ``split``."""
        return [(member, *member.spans[split]) for member in self.members if split in member.spans]

    def compute_digest(self, split: SplitName, include_calibration: bool = False) -> str:
        """Return a hash of the frames and joints of ``split`` in order, and optionally of their calibrations."""
        spans = self.get_spans(split)
        contents = [(member.digests.content, start, stop) for member, start, stop in spans]
        calibrations = [member.digests.calibration for member, _, _ in spans] if include_calibration else None
        return cache.compute_digest(contents, calibrations)

    def find_matching_members(self, source: ConcatSource) -> list[list[SplitMember]]:
        """Return, for each episode of ``source``, the members that are in its duplicate group."""
        fingerprints = [member.fingerprint for member in self.members]
        groups = group_duplicates(source, fingerprints, [member.recording for member in self.members])
        members_by_group: dict[str, list[SplitMember]] = {}
        for member, group in zip(self.members, groups.stored):
            members_by_group.setdefault(group, []).append(member)
        return [members_by_group.get(group, []) for group in groups.source]

    def locate_members(self, source: ConcatSource) -> LocatedSplits:
        """Find each member among the episodes of ``source``, excluding those of ``data.test_path``."""
        matching_members = self.find_matching_members(source)[: source.main_episode_count]
        episodes = self._match_episodes(source, matching_members)
        upstream = UpstreamFilter(source, self.upstream)
        located = LocatedSplits({split: [] for split in SPLIT_NAMES}, {split: [] for split in SPLIT_NAMES}, {})
        for member, episode in zip(self.members, episodes):
            for split, (start, _) in member.spans.items():
                if episode is None:
                    located.missing[split].append(member.name)
                elif split == "test" and (artifact := upstream.find_artifact(episode, start)):
                    located.excluded.setdefault(artifact, []).append(source.episodes[episode].id)
                elif segment := _get_segment(member, split, episode, matching_members[episode], source):
                    located.segments[split].append(segment)
                else:
                    located.missing[split].append(member.name)
        return located

    def _match_episodes(
        self, source: ConcatSource, matching_members: Sequence[Sequence[SplitMember]]
    ) -> list[int | None]:
        """Return each member's episode index: an exact copy, else an unused near-duplicate, else None."""
        exact_copies: dict[tuple[str, str], int] = {}
        duplicates: dict[int, list[int]] = defaultdict(list)  # Keyed by id(), since members are not hashable.
        for index, members in enumerate(matching_members):
            exact_copies.setdefault(get_exact_copy_key(source.digests[index]), index)
            for member in members:
                duplicates[id(member)].append(index)
        episodes = [exact_copies.get(get_exact_copy_key(member.digests)) for member in self.members]
        used = set(episodes)
        for position, member in enumerate(self.members):
            if episodes[position] is None:
                episodes[position] = next((index for index in duplicates[id(member)] if index not in used), None)
                used.add(episodes[position])
        return episodes

    def filter_unseen_episodes(self, source: ConcatSource, episodes: Sequence[int]) -> list[int]:
        """Return the ``episodes`` that match no member of the train or validation split."""
        matching_members = self.find_matching_members(source)
        return [
            index for index in episodes if all(member.spans.keys() == {"test"} for member in matching_members[index])
        ]


def _get_segment(
    member: SplitMember, split: SplitName, episode: int, matching_members: Sequence[SplitMember], source: ConcatSource
) -> Segment | None:
    """Return the frames of ``episode`` that stand for ``member`` in ``split``.

    Returns None if they could overlap with training frames: when an episode that was split by time has another length,
    or when a held-out episode also matches a training member.
    """
    frame_count = source.episodes[episode].frame_count
    if len(member.spans) > 1:
        return Segment(episode, *member.spans[split]) if frame_count == member.frames else None
    if split != "train" and any("train" in match.spans for match in matching_members):
        return None
    return Segment(episode, 0, frame_count)
