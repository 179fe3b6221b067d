"""Train and score one run with Lightning."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import lightning
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import TensorBoardLogger

from experiments.config.budgets import get_stable_steps
from experiments.config.instantiation import instantiate_class_spec
from experiments.config.plan import Plan
from experiments.estimation.meta_model import count_training_flops
from experiments.runs.directory import EXTENSION_PREFIX, VALIDATION_FILE, RunDirectory
from experiments.runs.hparams import log_hparams
from experiments.runs.loggers import UserLoggers
from experiments.runs.preparation import build_untrained_model, prepare_run
from experiments.runs.records import ValidationCurve
from experiments.runs.rollout_scoring import RolloutScoring
from experiments.runs.scoring import write_result
from experiments.stages.model import ModelStage
from experiments.training.monitor import Monitor
from experiments.training.trainer import build_trainer_arguments
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.storage.exports import StoredModel, TrainingCost


class Run:
    """The model, DataModule and Trainer of one run, which trains once and can be scored any number of times.

    As a context manager, it closes its loggers on exit.

    Args:
        plan: The run's resolved config.
        directory: The run directory. If it contains an export, that model is loaded with its own backbone and rig.
        callbacks: Callbacks in addition to those of ``trainer.callbacks``.
        scores_directory: The directory that ``score`` writes into. Defaults to ``directory``.
        shared_backbone_directory: See ``prepare_run``.
        checkpoint: One of the run's checkpoints, which is scored instead of the export.
    """

    def __init__(
        self,
        plan: Plan,
        directory: Path,
        callbacks: Sequence[lightning.Callback] = (),
        scores_directory: Path | None = None,
        shared_backbone_directory: Path | None = None,
        checkpoint: StoredModel | None = None,
    ) -> None:
        self.plan = plan
        self.directory = directory
        self.scores_directory = scores_directory or directory
        self._run_directory = RunDirectory(directory)
        self._is_trained = self._run_directory.is_trained or checkpoint is not None

        backbone, self.data = prepare_run(plan, self._run_directory, shared_backbone_directory)
        if not self._is_trained and (plan.has_adaptation or not plan.pretrained):
            # Copy the backbone, so that the run's checkpoints remain valid if the cache is cleared.
            backbone = backbone.copy_to(self._run_directory.backbone_directory)
        self.model = build_untrained_model(plan, backbone, self.data)

        log_directory = self.scores_directory if self._is_trained else directory
        self._monitor = Monitor("training")
        self._tensorboard = TensorBoardLogger(log_directory, name="", version="", default_hp_metric=False)
        record = self._run_directory.record
        arm = record.arm if record else Path(plan.config.scheme).stem
        self._user_loggers = UserLoggers(plan, arm, self._get_name(log_directory), log_directory)
        self.trainer = self._create_trainer(callbacks)

        parameter_count = self.model.trainable_parameter_count
        self._cost = TrainingCost(trainable_params=parameter_count, precision=self.trainer.precision)
        if checkpoint and checkpoint.checkpoint:
            self.model.load_weights(checkpoint)
            if monitor_state := checkpoint.checkpoint.get("callbacks", {}).get(self._monitor.state_key):
                self._monitor.load_state_dict(monitor_state)
            self._update_cost(checkpoint.checkpoint["global_step"])
        elif self._is_trained:
            stored = StoredModel(self._run_directory.export_directory)
            self.model.load_weights(stored)
            self._cost = stored.record.cost or self._cost

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._user_loggers.close(has_failed=error_type is not None)

    def _get_name(self, log_directory: Path) -> str:
        """Return the name of the run directory, followed by those of the subdirectories down to ``log_directory``."""
        root = self.directory.parent if self.directory.name.startswith(EXTENSION_PREFIX) else self.directory
        subdirectories = log_directory.relative_to(root).parts if log_directory.is_relative_to(root) else None
        return log_directory.name if subdirectories is None else "-".join([root.absolute().name, *subdirectories])

    def _update_cost(self, step_count: int) -> None:
        flops = count_training_flops(self.plan, step_count) if self.model.trainable_parameter_count else 0
        seconds = round(self._monitor.seconds, 2)
        self._cost = self._cost.replace(train_seconds=seconds, train_flops=flops, train_steps=step_count)

    def _create_trainer(self, extra_callbacks: Sequence[lightning.Callback]) -> lightning.Trainer:
        settings = self.plan.config.trainer
        user_callbacks = [instantiate_class_spec(spec, "callbacks") for spec in settings.callbacks]
        callbacks = [self._monitor, self._user_loggers, LearningRateMonitor("step"), *user_callbacks, *extra_callbacks]
        if self.plan.config.metrics.rollout_chunks:
            callbacks.append(RolloutScoring())
        arguments = build_trainer_arguments(settings, self.directory, callbacks, get_stable_steps(self.plan))
        arguments["logger"] = [self._tensorboard, *self._user_loggers.loggers]
        return lightning.Trainer(**arguments)

    def fit(self) -> None:
        """Run or resume the plan's model stages, and export the model. Do nothing if it is already trained."""
        if self._is_trained:
            return
        for stage in self.plan.stages:
            if isinstance(stage, ModelStage):
                stage.run(self.trainer, self.model, self.data, self.directory)
        self._update_cost(self.trainer.global_step)
        if self.trainer.is_global_zero and self._monitor.validation_results:
            ValidationCurve.from_results(self._monitor.validation_results).write(self.directory / VALIDATION_FILE)
        self.model.export(self._run_directory.export_directory, self._cost, write=self.trainer.is_global_zero)
        self._is_trained = True

    def score(self, split: SplitName) -> dict[str, float]:
        """Evaluate the current weights on ``split``, write the result, and return the metrics by name."""
        evaluate = self.trainer.test if split == "test" else self.trainer.validate
        evaluate(self.model, datamodule=self.data, verbose=False)
        accumulator = self.model.scores.tallies[split]
        metrics = accumulator.compute()
        if self.trainer.is_global_zero:
            log_hparams(self._tensorboard, self.plan, RunDirectory(self.scores_directory).record)
            cost = self._cost.replace(precision=self.trainer.precision, train_precision=self._cost.precision)
            write_result(self.scores_directory, accumulator, cost, self.model.components.backbone_fingerprint)
        return metrics
