"""The Lightning callback that computes metrics. ``WorldModel`` registers it, so it works under any Trainer."""

from typing import Any

import lightning
import numpy as np

from ioi_lightning.config.settings import MetricSettings
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.samplers import EvaluationBatches
from ioi_lightning.data.splits.manifest import SplitManifest, SplitName
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.evaluation.accumulator import MetricAccumulator, SplitAccumulator
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.scorer import Scorer
from ioi_lightning.evaluation.video_logging import can_log_video, log_video
from ioi_lightning.media.visualization import make_video_grid


class MetricsCallback(lightning.Callback):
    """Logs ``validation/<metric>``, ``validation/loss`` and ``test/<metric>``, and a preview video.

    The metric networks belong to this callback and not to the model, so that ``model.train()`` does not affect them.
    """

    def __init__(self) -> None:
        self.tallies: dict[str, Any] = {}
        """The ``MetricAccumulator`` of the latest epoch, under "validation" and "test"."""
        self.metrics = MetricSettings()
        """The metrics for a user's own DataLoader. The DataModule's loaders use the DataModule's metrics."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the accumulators from a copy, because they refer to the DataModule and its Trainer."""
        return vars(self) | {"tallies": {}}

    def on_validation_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._start_epoch("validation", trainer.val_dataloaders, pl_module)

    def on_test_epoch_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._start_epoch("test", trainer.test_dataloaders, pl_module)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self.tallies["validation"].add(batch, outputs)

    def on_test_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        self.tallies["test"].add(batch, outputs)

    def on_validation_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._end_epoch("validation", trainer, pl_module)

    def on_test_epoch_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._end_epoch("test", trainer, pl_module)

    def _start_epoch(self, stage: SplitName, loader: Any, model: Any) -> None:
        if isinstance(loader, list | tuple) and len(loader) == 1:
            loader = loader[0]
        dataset = getattr(loader, "dataset", None)
        if isinstance(dataset, EvaluationBatches) and isinstance(dataset.data, ClipDataModule):
            _check_no_leakage(model.split_manifest, dataset)
            self.tallies[stage] = SplitAccumulator(dataset.data, dataset.split, str(model.device))
        else:
            scorer = Scorer(getattr(self.metrics, stage), Setup(str(model.device), self.metrics.i3d_weights))
            self.tallies[stage] = MetricAccumulator(scorer, model.rig, model.global_rank, model.trainer.world_size)

    def _end_epoch(self, stage: SplitName, trainer: lightning.Trainer, model: lightning.LightningModule) -> None:
        accumulator: MetricAccumulator = self.tallies[stage]
        if trainer.world_size > 1:
            accumulator.gather()
        results = accumulator.compute()
        if losses := accumulator.losses:
            results["loss"] = float(np.mean([losses[index] for index in sorted(losses)]))
        if stage == "test" and not accumulator.values:
            raise InputError("No test batch has Batch.truth. Build them with make_batch(..., for_evaluation=True).")
        # All ranks have the same results after the gather, so the maximum leaves them unchanged.
        model.log_dict({f"{stage}/{name}": value for name, value in results.items()}, reduce_fx="max", sync_dist=True)
        if isinstance(accumulator, SplitAccumulator) and trainer.is_global_zero and not trainer.sanity_checking:
            _log_preview_video(f"{stage}/video", accumulator, trainer)


def _log_preview_video(tag: str, accumulator: SplitAccumulator, trainer: lightning.Trainer) -> None:
    loggers = list(filter(can_log_video, trainer.loggers))
    if not loggers or not accumulator.has_preview_videos:
        return
    video = make_video_grid(accumulator.build_preview_videos(), accumulator.data.clip_index.settings.history)
    log_video(loggers, tag, video, trainer.global_step)


def _check_no_leakage(training_manifest: SplitManifest | None, dataset: EvaluationBatches) -> None:
    """Raise if ``dataset`` has clips that the model trained on, as when a saved model is given another split."""
    clip_index = dataset.data.clip_index
    if training_manifest is None or training_manifest == clip_index.split_manifest:
        return
    matching_members = training_manifest.find_matching_members(clip_index.source)
    leaked_ids = set()
    for episode_index, first_frame in clip_index.get_clips(dataset.split).table.tolist():
        for member in matching_members[episode_index]:
            # An episode with several spans is split by time, and its training span comes first.
            if "train" in member.spans and (len(member.spans) == 1 or first_frame < member.spans["train"][1]):
                leaked_ids.add(clip_index.source.episodes[episode_index].id)
    if leaked_ids:
        raise InputError(
            f"The model trained on {format_list(sorted(leaked_ids), 5)}, which this data would evaluate it on. Build "
            "the data with the settings that the model trained with, or use 'ioi test'."
        )
