"""The callback that times training, reports its progress, detects divergence and collects validation results."""

import math
import time
from typing import Any

import lightning

from ioi_lightning.runtime import progress


def check_loss(loss: float, step: int) -> None:
    """Raise ``FloatingPointError`` if ``loss`` is infinite or NaN."""
    if not math.isfinite(loss):
        raise FloatingPointError(f"Training diverged: the loss is {loss} at step {step}. Lower model.lr.")


class Monitor(lightning.Callback):
    """Reports progress under ``label``, and raises if the loss is not finite.

    Attributes:
        seconds: The total time of the training steps, including those before a restart.
        validation_results: The metrics of each validation during training, by optimizer step.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.seconds = 0.0
        self.validation_results: dict[int, dict[str, float]] = {}

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._start_time = time.perf_counter()

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        loss = float(trainer.strategy.reduce(outputs["loss"].clone()))  # reduced so that all ranks raise together
        self.seconds += time.perf_counter() - self._start_time
        check_loss(loss, trainer.global_step)
        progress.report_progress(self.label, trainer.global_step, trainer.max_steps)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self.validation_results[trainer.global_step] = {
                key.removeprefix("validation/"): float(value)
                for key, value in trainer.callback_metrics.items()
                if key.startswith("validation/")
            }

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "validation_results": self.validation_results}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]
        self.validation_results = state_dict.get("validation_results", {})
