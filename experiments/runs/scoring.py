"""Write accumulated metrics as a run's result."""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from experiments.reporting.statistics import compute_jackknife_distances
from experiments.runs.directory import CLIPS_FILE, RESULT_FILE, VIDEOS_FILE
from experiments.runs.records import ClipMetrics, RunResult
from ioi_lightning.evaluation.accumulator import SplitAccumulator
from ioi_lightning.evaluation.distances import collect_feature_sets
from ioi_lightning.storage.atomic import atomic_write
from ioi_lightning.storage.exports import TrainingCost

_RECORDED_PACKAGES = (
    "ioi-lightning",
    "torch",
    "lightning",
    "diffusers",
    "peft",
    "torchmetrics",
    "lpips",
    "transformers",
    "mujoco",
    "numpy",
)


def write_result(
    output_directory: Path, accumulator: SplitAccumulator, cost: TrainingCost, backbone_fingerprint: str
) -> None:
    """Write the per-clip metrics, the preview videos, and last ``result.json``, which marks the run as finished."""
    clip_metrics = _collect_clip_metrics(accumulator)
    clip_metrics.write(output_directory / CLIPS_FILE)
    with atomic_write(output_directory / VIDEOS_FILE) as temp_path:
        np.savez_compressed(temp_path, **accumulator.build_preview_videos())  # type: ignore[arg-type]

    values = accumulator.compute()
    columns = {name: column for name, column in accumulator.columns.items() if name in values}
    feature_sets = collect_feature_sets(accumulator.values, clip_metrics.group)
    result = RunResult(
        metrics={name: values[name] for name in columns},
        columns=columns,
        clips=len(accumulator.values),
        jackknife={name: compute_jackknife_distances(features) for name, features in feature_sets.items()},
        backbone_fingerprint=backbone_fingerprint,
        notes=accumulator.data.controls.rig.notes,
        versions={name: version(name) for name in _RECORDED_PACKAGES},
        **dict(cost),
    )
    result.write(output_directory / RESULT_FILE)


def _collect_clip_metrics(accumulator: SplitAccumulator) -> ClipMetrics:
    clip_index = accumulator.data.clip_index
    episode_indices: list[int] = accumulator.clip_table[:, 0].tolist()
    episodes = [clip_index.source.episodes[index] for index in episode_indices]
    clip_values = accumulator.values
    # A name with a slash holds the features of a distribution distance, and is not a per-clip score.
    metric_names = dict.fromkeys(name for values in clip_values for name in values if "/" not in name)
    metrics = {}
    for name in metric_names:
        metrics[name] = [values[name].tolist() if name in values else None for values in clip_values]
    return ClipMetrics(
        episode=[episode.id for episode in episodes],
        group=[clip_index.duplicate_groups[index] for index in episode_indices],
        recording=[episode.recording for episode in episodes],
        task=[episode.task for episode in episodes],
        first_frame=accumulator.clip_table[:, 1].tolist(),
        metrics=metrics,
    )
