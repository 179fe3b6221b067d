"""Assigns episodes to splits. The assignment depends on the data and ``data.split``, and never on a run's seed."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ioi_lightning.config.settings import DataSettings, SplitSettings
from ioi_lightning.data.splits.deduplication import get_exact_copy_key, group_duplicates
from ioi_lightning.data.splits.folds import assign_fold_splits
from ioi_lightning.data.splits.manifest import SPLIT_NAMES, SplitManifest, SplitMember, SplitName
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.fingerprint import hash_to_unit_interval
from ioi_lightning.recordings.source import EpisodeInfo

EpisodeSplits = dict[int, SplitName]
"""The split of each episode index."""
GroupSplits = dict[str, SplitName]
"""The split of each duplicate group."""

# Regardless of hash values, a recording with 4 duplicate groups has one in the test split. With 8 it has two, which a
# confidence interval needs.
_GROUPS_PER_GUARANTEED_TEST = 4
_MAX_GUARANTEED_TESTS = 2


def assign_splits(
    source: ConcatSource, data: DataSettings, previous_manifests: Sequence[SplitManifest] = ()
) -> SplitManifest:
    """Assign the usable episodes of ``source`` to splits, with exact copies counted once.

    Args:
        previous_manifests: An episode keeps the split that it has in one of these with the same split settings.
    """
    if data.split.folds > 1 and data.test_path:
        raise InputError(
            "data.split.folds tests on the dataset's own episodes, so it cannot be combined with --test-data."
        )
    if data.is_simulated and data.split.folds == 1:
        return assign_splits_by_position(source, data)
    first_copies: dict[tuple[str, str], int] = {}
    for index in sorted(_find_usable_episodes(source, data), key=lambda index: source.digests[index].content):
        first_copies.setdefault(get_exact_copy_key(source.digests[index]), index)
    distinct = list(first_copies.values())
    # Generated video is not ground truth, so it is held out only if there is no recorded video.
    recorded = [index for index in distinct if not source.is_generated(index)] or distinct
    if data.split.by_time:
        return _build_manifest(source, distinct, dict.fromkeys(set(distinct) - set(recorded), "train"), data)
    all_groups = group_duplicates(source).source
    groups = {index: all_groups[index] for index in recorded}
    assign_groups = _assign_groups_to_folds if data.split.folds > 1 else _assign_groups_by_hash
    group_splits = assign_groups(source, groups, data.split, previous_manifests)
    splits = {index: group_splits[group] for index, group in groups.items()}
    # A generated episode is trained on, unless it is a copy of a validation episode.
    included = [index for index in distinct if index in splits or group_splits.get(all_groups[index]) != "validation"]
    return _build_manifest(source, included, splits, data)


def assign_splits_by_position(source: ConcatSource, data: DataSettings) -> SplitManifest:
    """Assign exact fractions of the episodes, stratified by task, for data whose episode ids never change.

    Release 0.2.0 split all data this way.
    """
    usable = _find_usable_episodes(source, data)
    if data.split.by_time:
        return _build_manifest(source, usable, {}, data)
    splits = _get_declared_splits(source.episodes, usable, data.split)
    fractions: dict[SplitName, float] = {"test": data.split.test, "validation": data.split.validation}
    for split, fraction in fractions.items():
        if split not in splits.values():
            unassigned = [index for index in usable if index not in splits]
            selected = _sample_stratified(source.episodes, unassigned, fraction * len(usable))
            splits |= dict.fromkeys(selected, split)
    return _build_manifest(source, usable, splits, data)


def _find_usable_episodes(source: ConcatSource, data: DataSettings) -> list[int]:
    """Validate ``data.split``, and return the indices of the episodes that are at least one clip long."""
    episodes = source.episodes[: source.main_episode_count]
    tasks = dict.fromkeys(episode.task for episode in episodes)
    for task in data.split.test_tasks:
        if task not in tasks:
            raise make_unknown_name_error("task", task, tasks, "data.split.test_tasks")
    if data.split.by_time and data.split.test_tasks:
        raise InputError("data.split.by_time trains on every episode, so it cannot hold out test_tasks. Choose one.")
    usable = [index for index, episode in enumerate(episodes) if episode.frame_count >= data.clip_length]
    if not usable:
        raise InputError(
            f"{source.name}: a clip has {data.clip_length} frames, but the longest episode has "
            f"{max(episode.frame_count for episode in episodes)}. Lower data.future or data.frame_stride."
        )
    return usable


def _build_manifest(
    source: ConcatSource, indices: Sequence[int], splits: EpisodeSplits, data: DataSettings
) -> SplitManifest:
    """Build the manifest of the episodes ``indices``. One that ``splits`` omits is split by time, or trained on."""
    members = []
    for index in indices:
        episode = source.episodes[index]
        if data.split.by_time and index not in splits:
            spans = _split_by_time(episode, data)
        else:
            spans = {splits.get(index, "train"): (0, episode.frame_count)}
        member = SplitMember(
            name=episode.id,
            recording=episode.recording,
            digests=source.digests[index],
            frames=episode.frame_count,
            spans=spans,
            keyframes=source.fingerprints[index].keyframes,
            fps=episode.fps,
        )
        members.append(member)
    return SplitManifest(settings=data.split, members=tuple(members))


def _split_by_time(episode: EpisodeInfo, data: DataSettings) -> dict[SplitName, tuple[int, int]]:
    """Return consecutive frame ranges for training, validation (at least one clip) and testing (at least two)."""
    frame_count = episode.frame_count
    test_start = frame_count - max(2 * data.clip_length, round(data.split.test * frame_count))
    validation_start = test_start - max(data.clip_length, round(data.split.validation * frame_count))
    if validation_start < data.clip_length:
        raise InputError(
            f"Episode {episode.id} has too few frames ({frame_count}) for data.split.by_time. Lower data.future."
        )
    return {
        "train": (0, validation_start),
        "validation": (validation_start, test_start),
        "test": (test_start, frame_count),
    }


def _get_declared_splits(
    episodes: Sequence[EpisodeInfo], indices: Sequence[int], settings: SplitSettings
) -> EpisodeSplits:
    """Return the splits of the episodes among ``indices`` that ``test_tasks`` or the dataset itself holds out."""
    if settings.test_tasks:
        return {index: "test" for index in indices if episodes[index].task in settings.test_tasks}
    test = [index for index in indices if episodes[index].split == "test"]
    validation = [index for index in indices if episodes[index].split == "validation"]
    if not test:  # If a dataset has only a validation split, published results are on that split.
        test = validation
        validation = []
    if len(test) == len(indices):
        return {}
    splits: EpisodeSplits = dict.fromkeys(test, "test")
    return splits | dict.fromkeys(validation, "validation")


def _sample_stratified(episodes: Sequence[EpisodeInfo], candidates: Sequence[int], target_count: float) -> list[int]:
    """Return about ``target_count`` of the ``candidates``, by systematic sampling after sorting them by task."""
    ordered = sorted(candidates, key=lambda index: (episodes[index].task, zlib.crc32(episodes[index].id.encode())))
    count = min(len(ordered), max(1, round(target_count)))
    return [ordered[int((step + 0.5) * len(ordered) / count)] for step in range(count)]


def _get_previous_splits(
    source: ConcatSource, groups: Mapping[int, str], settings: SplitSettings, manifests: Sequence[SplitManifest]
) -> GroupSplits:
    """Return the splits that the ``manifests`` with equal ``settings`` assigned to the episodes' ``groups``."""
    splits: GroupSplits = {}
    for manifest in manifests:
        if manifest.settings != settings:
            continue
        matching_members = manifest.find_matching_members(source)
        for index, group in groups.items():
            if member_splits := [split for member in matching_members[index] for split in member.spans]:
                splits.setdefault(group, min(member_splits, key=SPLIT_NAMES.index))
    return splits


def _assign_groups_to_folds(
    source: ConcatSource, groups: Mapping[int, str], settings: SplitSettings, manifests: Sequence[SplitManifest]
) -> GroupSplits:
    """Return the split of each duplicate group in fold ``settings.fold`` of a cross-validation."""
    hash_values = {group: hash_to_unit_interval(group) for group in groups.values()}
    recordings = {group: source.episodes[index].recording for index, group in groups.items()}
    previous_splits = {
        fold: _get_previous_splits(source, groups, settings.replace(fold=fold), manifests)
        for fold in range(settings.folds)
    }
    return assign_fold_splits(hash_values, recordings, settings, previous_splits)


def _assign_groups_by_hash(
    source: ConcatSource, groups: Mapping[int, str], settings: SplitSettings, manifests: Sequence[SplitManifest]
) -> GroupSplits:
    """Hash each duplicate group to u in [0, 1), and return its split.

    A group is in the test split if u < ``settings.test``, and in validation if 1 - u < ``settings.validation``. Its
    value does not depend on other episodes, so the assignment is stable as a dataset grows. Declared splits take
    precedence, and then those in ``manifests``.
    """
    hash_values = {group: hash_to_unit_interval(group) for group in groups.values()}
    recordings: dict[str, list[int]] = defaultdict(list)
    for index in groups:
        recordings[source.episodes[index].recording].append(index)
    declared = {name: _get_declared_splits(source.episodes, indices, settings) for name, indices in recordings.items()}
    declared_splits: GroupSplits = {}
    for episode_splits in declared.values():
        for index, split in episode_splits.items():
            if declared_splits.get(groups[index]) != "test":
                declared_splits[groups[index]] = split

    splits = _get_previous_splits(source, groups, settings, manifests) | declared_splits
    fixed_groups = set(splits)
    for name, indices in recordings.items():
        recording_hashes = {groups[index]: hash_values[groups[index]] for index in indices}
        if "validation" not in declared[name].values():
            for group, hash_value in recording_hashes.items():
                if 1 - hash_value < settings.validation:
                    splits.setdefault(group, "validation")
        if "test" not in declared[name].values() and not settings.test_tasks:
            splits |= dict.fromkeys(_select_test_groups(recording_hashes, splits, fixed_groups, settings.test), "test")
    splits |= dict.fromkeys(hash_values.keys() - splits.keys(), "train")
    _fill_empty_splits(hash_values, splits, set(declared_splits))
    return splits


def _select_test_groups(
    hash_values: Mapping[str, float], splits: GroupSplits, fixed_groups: set[str], test_fraction: float
) -> list[str]:
    """Return the groups of one recording, other than ``fixed_groups``, that go to the test split."""
    candidates = sorted(hash_values.keys() - fixed_groups, key=hash_values.__getitem__)
    guaranteed_count = min(_MAX_GUARANTEED_TESTS, len(hash_values) // _GROUPS_PER_GUARANTEED_TEST)
    fixed_count = sum(splits.get(group) == "test" for group in hash_values.keys() & fixed_groups)
    min_count = guaranteed_count - fixed_count
    return [group for rank, group in enumerate(candidates) if hash_values[group] < test_fraction or rank < min_count]


def _fill_empty_splits(hash_values: Mapping[str, float], splits: GroupSplits, declared_groups: set[str]) -> None:
    """Move into each empty split the group with the nearest hash value, from a split that has several groups."""
    targets: dict[SplitName, float] = {"test": 0, "validation": 1, "train": 0.5}
    for split, target in targets.items():
        sizes = Counter(splits.values())
        candidates = [group for group in hash_values if group not in declared_groups and sizes[splits[group]] > 1]
        if candidates and not sizes[split]:
            nearest = min(candidates, key=lambda group: abs(hash_values[group] - target))
            splits[nearest] = split
