"""The callback that writes a run's ``last.ckpt`` and ``stable.ckpt`` during training."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE, STABLE_CHECKPOINT_FILE


class PeriodicCheckpoint(ModelCheckpoint):
    """On a step that is followed by validation, writes the checkpoint after that validation.

    ``ModelCheckpoint`` writes it before, and Lightning skips that validation on resuming. A callback such as
    ``EarlyStopping`` would then miss a result, and stop later than in an uninterrupted run.

    Args:
        directory: The directory of the checkpoints.
        interval_steps: The number of optimizer steps between two versions of ``last.ckpt``.
        stable_steps: The number of optimizer steps after which ``stable.ckpt`` is written. With 0, it is not.
    """

    _pending_loop_state: dict[str, Any] | None = None
    """The fit loop's progress counters at the end of the batch, from which Lightning resumes exactly."""

    def __init__(self, directory: Path, interval_steps: int, stable_steps: int = 0) -> None:
        filename = Path(CHECKPOINT_FILE).stem
        super().__init__(directory, filename, every_n_train_steps=interval_steps, enable_version_counter=False)
        self._stable_path = directory / STABLE_CHECKPOINT_FILE
        self._stable_steps = stable_steps

    def on_train_batch_start(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        self._batch_start_step = trainer.global_step

    def on_train_batch_end(self, trainer: lightning.Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step == self._batch_start_step:  # Gradients are still being accumulated.
            return
        batch_count = trainer.fit_loop.total_batch_idx + 1
        if trainer.enable_validation and trainer.val_check_batch and batch_count % trainer.val_check_batch == 0:
            self._pending_loop_state = deepcopy(trainer.fit_loop.state_dict())
        else:
            self._save_due_checkpoints(trainer)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if self._pending_loop_state is not None:
            self._save_due_checkpoints(trainer)
            self._pending_loop_state = None

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._pending_loop_state is not None:
            checkpoint["loops"]["fit_loop"] = self._pending_loop_state

    def _save_due_checkpoints(self, trainer: lightning.Trainer) -> None:
        # stable.ckpt is written first, so that it exists whenever last.ckpt is at or past its step.
        if trainer.global_step == self._stable_steps:
            trainer.save_checkpoint(self._stable_path, weights_only=False)
        super().on_train_batch_end(trainer, trainer.lightning_module, None, None, trainer.fit_loop.batch_idx)
