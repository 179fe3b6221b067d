"""Pool the runs of all cross-validation folds into one run, whose test clips cover every episode."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ablations.records import FOLD_AXIS, Cell, StudyRecord
from ablations.report.row import get_record
from experiments.runs.directory import RunDirectory
from experiments.runs.records import ClipMetrics, RunRecord, RunResult
from ioi_lightning.storage import cache

_ID_FIELDS = ("id", "variant", "test_set", "backbone")
_CLIP_FIELDS = ("episode", "group", "recording", "task", "first_frame")


class PooledRun(RunDirectory):
    """The combined results of several folds. Videos and training costs are those of the first fold."""

    def __init__(self, folds: Sequence[RunDirectory]) -> None:
        super().__init__(folds[0].path)
        self.clips = _concatenate_clips([fold.clips for fold in folds])
        self.result = _pool_results([fold.result for fold in folds], self.clips)
        self.record = _pool_records(folds)


def pool_folds(study: StudyRecord, runs: Mapping[str, RunDirectory]) -> tuple[list[Cell], dict[str, RunDirectory]]:
    """Return the cells of ``study`` and their runs by id, with the fold axis pooled.

    The cells are returned unpooled if there is no fold axis, or if any run of any fold has no result.
    """
    cells = [cell for cell in study.cells if cell.run in runs]
    if not all(FOLD_AXIS in cell.axes and cell.run in runs and runs[cell.run].status == "done" for cell in study.cells):
        return cells, dict(runs)
    fold_count = len({cell.axes[FOLD_AXIS] for cell in cells})
    groups = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.axes[FOLD_AXIS]):
        other_axes = {key: value for key, value in cell.axes.items() if key != FOLD_AXIS}
        groups[cell.arm, cell.seed, str(other_axes)].append(cell.replace(axes=other_axes))
    if any(len(group) != fold_count for group in groups.values()):
        return cells, dict(runs)
    pooled_cells = []
    pooled_runs: dict[str, RunDirectory] = {}
    for group in groups.values():
        run = PooledRun([runs[cell.run] for cell in group])
        record = get_record(run)
        pooled_runs[record.id] = run
        pooled_cells.append(group[0].replace(run=record.id, variant=record.variant))
    return pooled_cells, pooled_runs


def pool_jackknife_replicates(mean: float, fold_replicates: Sequence[Sequence[float]]) -> list[float]:
    """Return jackknife replicates for the mean of K independent folds' estimates.

    Each fold's deviations are rescaled so that the jackknife variance of the result is sum(fold variances) / K^2.

    Args:
        mean: The mean of the folds' estimates.
        fold_replicates: Each fold's leave-one-out estimates. If a fold has none, the result is empty.
    """
    if not all(fold_replicates):
        return []
    total_count = sum(map(len, fold_replicates))
    pooled = []
    for replicates in map(np.array, fold_replicates):
        scale = np.sqrt((1 - 1 / len(replicates)) / (1 - 1 / total_count)) / len(fold_replicates)
        pooled += (mean + scale * (replicates - replicates.mean())).tolist()
    return pooled


def _concatenate_clips(folds: Sequence[ClipMetrics]) -> ClipMetrics:
    fields = {field: [value for fold in folds for value in getattr(fold, field)] for field in _CLIP_FIELDS}
    metrics = {}
    for name in dict.fromkeys(name for fold in folds for name in fold.metrics):
        metrics[name] = [value for fold in folds for value in fold.metrics.get(name, [None] * len(fold.episode))]
    return folds[0].replace(**fields, metrics=metrics)


def _pool_results(results: Sequence[RunResult], clips: ClipMetrics) -> RunResult:
    """Average per-clip metrics over ``clips``, and distribution distances over the folds."""
    metrics = {}
    for name, values in clips.metrics.items():
        clip_means = [np.mean(value) for value in values if value is not None]
        metrics[name] = float(np.mean(clip_means))
    jackknife = {}
    for name in results[0].jackknife:
        if all(name in result.metrics for result in results):
            metrics[name] = float(np.mean([result.metrics[name] for result in results]))
            jackknife[name] = pool_jackknife_replicates(metrics[name], [result.jackknife[name] for result in results])
    return results[0].replace(
        metrics=metrics,
        columns={name: column for result in results for name, column in result.columns.items() if name in metrics},
        clips=len(clips.episode),
        jackknife=jackknife,
        backbone_fingerprint=cache.compute_digest([result.backbone_fingerprint for result in results]),
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
    )


def _pool_records(folds: Sequence[RunDirectory]) -> RunRecord:
    records = [get_record(fold) for fold in folds]
    ids = {field: cache.compute_digest([getattr(record, field) for record in records]) for field in _ID_FIELDS}
    data_summary = records[0].data_summary
    if data_summary:
        test_count = sum(record.data_summary.episodes.get("test", 0) for record in records if record.data_summary)
        data_summary = data_summary.replace(episodes={"test": test_count})
    fold_count = records[0].config["data"]["split"]["folds"]
    scope = f"{len(folds)} folds" if len(folds) == fold_count else f"{len(folds)} of the {fold_count} folds"
    notes = [note for record in records for note in record.notes]
    notes.append(
        f"This table pools {scope}, each with separately trained models. {_describe_coverage(folds)} "
        "Distances between distributions, such as FVD, are averaged over the folds."
    )
    return records[0].replace(**ids, data_summary=data_summary, notes=tuple(dict.fromkeys(notes)))


def _describe_coverage(folds: Sequence[RunDirectory]) -> str:
    """Return a sentence on how many folds test each episode, counted from the clips that were scored."""
    fold_counts = Counter(episode for fold in folds for episode in set(fold.clips.episode))
    if repeated_count := sum(count > 1 for count in fold_counts.values()):
        return (
            f"{repeated_count} of its {len(fold_counts)} episodes are tested in several folds, because the data "
            "changed between the folds. Repeat the 'ioi ablate' command."
        )
    return f"Each of its {len(fold_counts)} episodes is tested once."
