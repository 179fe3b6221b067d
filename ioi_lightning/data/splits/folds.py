"""Assigns duplicate groups to the folds of a cross-validation."""

from collections import Counter
from collections.abc import Mapping

from ioi_lightning.config.settings import SplitSettings
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.errors import InputError

_MIN_GROUP_COUNT = 4


def assign_fold_splits(
    hash_values: Mapping[str, float],
    recordings: Mapping[str, str],
    settings: SplitSettings,
    previous_splits: Mapping[int, Mapping[str, SplitName]],
) -> dict[str, SplitName]:
    """Return each group's split in fold ``settings.fold``. Every group is in the test split of exactly one fold.

    Args:
        hash_values: Each group's value in [0, 1), which orders the groups.
        recordings: Each group's recording. Every recording is spread evenly over the folds.
        previous_splits: By fold, the splits that earlier runs assigned to the groups. They are preserved.
    """
    min_count = max(settings.folds, _MIN_GROUP_COUNT)
    if len(hash_values) < min_count:
        raise InputError(
            f"{settings.folds} folds need at least {min_count} different episodes, but there are "
            f"{len(hash_values)}. Lower data.split.folds, or add episodes."
        )
    groups = sorted(hash_values, key=lambda group: (recordings[group], hash_values[group]))
    test_folds = _assign_test_folds(groups, settings.folds, previous_splits)
    distances = {group: (fold - settings.fold) % settings.folds for group, fold in test_folds.items()}
    remaining = [group for group in groups if distances[group]]
    remaining.sort(key=lambda group: (distances[group], hash_values[group]))
    validation_count = min(max(1, round(settings.validation * len(groups))), len(remaining) - 1)
    previous = previous_splits.get(settings.fold, {})
    splits: dict[str, SplitName] = dict.fromkeys(groups, "test")
    for rank, group in enumerate(remaining):
        default: SplitName = "validation" if rank < validation_count else "train"
        splits[group] = previous[group] if previous.get(group) in ("train", "validation") else default
    return splits


def _assign_test_folds(
    groups: list[str], fold_count: int, previous_splits: Mapping[int, Mapping[str, SplitName]]
) -> dict[str, int]:
    """Return the fold that tests on each group: round-robin, unless that contradicts ``previous_splits``."""
    allowed = {group: _get_allowed_folds(group, fold_count, previous_splits) for group in groups}
    round_robin = {group: index % fold_count for index, group in enumerate(groups)}
    if all(fold in allowed[group] for group, fold in round_robin.items()):
        return round_robin
    test_folds = {}
    fold_sizes = Counter[int]()
    for group in sorted(groups, key=lambda group: len(allowed[group])):
        test_folds[group] = min(allowed[group], key=fold_sizes.__getitem__)
        fold_sizes[test_folds[group]] += 1
    return test_folds


def _get_allowed_folds(
    group: str, fold_count: int, previous_splits: Mapping[int, Mapping[str, SplitName]]
) -> list[int]:
    """Return the fold that has tested on ``group``, or else the folds that have not trained or validated on it."""
    splits = [previous_splits.get(fold, {}).get(group) for fold in range(fold_count)]
    if "test" in splits:
        return [splits.index("test")]
    return [fold for fold, split in enumerate(splits) if split is None] or list(range(fold_count))
