"""Persist ``Trainer.should_stop``, which Lightning leaves out of its checkpoints."""

from typing import Any

import lightning

_SHOULD_STOP = "should_stop"


class StopStateCallback(lightning.Callback):
    """Keeps a run that a callback has stopped from training further when it resumes from its checkpoint."""

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_SHOULD_STOP] = bool(trainer.should_stop)

    def on_load_checkpoint(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        trainer.should_stop = checkpoint.get(_SHOULD_STOP, False) or _has_early_stopping_fired(checkpoint)


def _has_early_stopping_fired(checkpoint: dict[str, Any]) -> bool:
    """Read the state of Lightning's ``EarlyStopping``, since formats 1 and 2 did not store ``should_stop``."""
    states = checkpoint.get("callbacks", {}).values()
    return any(isinstance(state, dict) and state.get("stopping_reason") for state in states)
