"""Create the loggers of ``trainer.loggers``, and tell them which run they record."""

from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from experiments.config import ClassSpec
from experiments.config.instantiation import find_logger_class, instantiate_class_spec, list_parameter_names
from experiments.config.plan import Plan
from experiments.reporting.filenames import slugify
from experiments.runs.hparams import build_run_hparams


class UserLoggers(lightning.Callback):
    """Holds a run's own loggers, and logs its hyperparameters to them when the Trainer starts.

    Args:
        plan: The run.
        arm: The name of the run's table row.
        name: The run's name. All seeds of a table row have the same group.
        directory: The default ``save_dir``.
    """

    def __init__(self, plan: Plan, arm: str, name: str, directory: Path) -> None:
        self._name = name
        self._directory = directory
        self._plan = plan
        self._arm = arm
        self.loggers: list[Logger] = [self._create_logger(spec) for spec in plan.config.trainer.loggers]
        self._has_started = False

    @property
    def _group(self) -> str:
        # It is computed on demand, because the id needs the test episodes, and training without loggers does not.
        return f"{slugify(self._arm)}-{self._plan.variant_id[:8]}"

    def setup(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, stage: str) -> None:
        if trainer.is_global_zero and self.loggers and not self._has_started:
            self._has_started = True
            hparams = build_run_hparams(self._plan, self._arm) | {"run": self._name, "group": self._group}
            del hparams["trainer.loggers"]  # A logger's arguments can contain credentials.
            for logger in self.loggers:
                logger.log_hyperparams(hparams)

    def close(self, has_failed: bool) -> None:
        """End the W&B run. Lightning leaves it open, and would log the worker's next job into it."""
        for logger in self.loggers:
            if self._has_started and isinstance(logger, WandbLogger):
                logger.experiment.finish(exit_code=int(has_failed))

    def _create_logger(self, spec: ClassSpec) -> Logger:
        logger_class = find_logger_class(spec)
        defaults: dict[str, Any] = {"save_dir": str(self._directory), "group": self._group}
        # For these two classes the name is a subdirectory, which is redundant within the run's own directory.
        if "save_dir" in spec.init_args or not issubclass(logger_class, CSVLogger | TensorBoardLogger):
            defaults |= {"name": self._name, "run_name": self._name}
        accepted_names = list_parameter_names(logger_class) + (
            ["group"] if issubclass(logger_class, WandbLogger) else []
        )
        init_args = {key: value for key, value in defaults.items() if key in accepted_names} | spec.init_args
        if issubclass(logger_class, MLFlowLogger):
            init_args["tags"] = {"group": self._group} | (init_args.get("tags") or {})
        return instantiate_class_spec(spec.replace(init_args=init_args), "loggers")
