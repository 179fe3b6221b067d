"""Report a trial's validation metric to Optuna during training, and stop the trial if its pruner says so."""

import math

import lightning
import optuna


class StepPruningCallback(lightning.Callback):
    """Reports ``validation/<objective>`` to Optuna by training step. Optuna's own callback reports by epoch."""

    def __init__(self, trial: optuna.Trial, objective: str) -> None:
        self._trial = trial
        self._metric_key = f"validation/{objective}"

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        """Raise ``optuna.TrialPruned`` if the pruner stops the trial. The last validation never prunes."""
        if trainer.state.fn != "fit":
            return
        value = float(trainer.callback_metrics.get(self._metric_key, math.nan))
        self._trial.report(value, trainer.global_step)
        if trainer.global_step < trainer.max_steps and self._trial.should_prune():
            raise optuna.TrialPruned
