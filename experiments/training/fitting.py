"""Run ``Trainer.fit``, resuming from a checkpoint if there is one."""

from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from experiments.estimation import memory
from experiments.estimation.workload import StepConfig, Workload
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.errors import InputError
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.runtime.devices import get_memory_bytes
from ioi_lightning.storage.checkpoints import read_checkpoint


def fit_or_resume(
    trainer: lightning.Trainer, module: lightning.LightningModule, data: Any, checkpoint_path: Path
) -> None:
    """Train ``module`` on a DataLoader or DataModule, resuming from ``checkpoint_path`` if it exists."""
    try:
        trainer.fit(module, data, ckpt_path=checkpoint_path if checkpoint_path.exists() else None, weights_only=True)
    except torch.OutOfMemoryError as error:
        raise InputError(memory.OUT_OF_MEMORY_MESSAGE) from error


def fit_model(trainer: lightning.Trainer, model: WorldModel, data: ClipDataModule, checkpoint_path: Path) -> None:
    """Check that ``model`` fits in memory, train or resume it, and write the final weights to ``checkpoint_path``."""
    if checkpoint_path.exists():
        read_checkpoint(checkpoint_path)  # raises InputError if it is corrupt
    _configure_memory(trainer, model, data.batch_size)
    fit_or_resume(trainer, model, data, checkpoint_path)
    trainer.save_checkpoint(checkpoint_path, weights_only=False)


def _configure_memory(trainer: lightning.Trainer, model: WorldModel, batch_size: int) -> None:
    """Resolve ``model.gradient_checkpointing``, and raise ``InputError`` if a step does not fit on the device."""
    workload = Workload.from_modules(model.backbone, model.conditioner)
    capacity_bytes = get_memory_bytes(trainer.strategy.root_device)
    step = StepConfig(
        batch_size=batch_size,
        world_size=trainer.num_devices * trainer.num_nodes,
        accumulation_steps=trainer.accumulate_grad_batches,
        use_bfloat16=trainer.precision == "bf16-mixed",
        use_fsdp=isinstance(trainer.strategy, ModelParallelStrategy),
        use_ema=bool(model.settings.ema_decay),
    )
    step = memory.resolve_gradient_checkpointing(workload, step, model.settings.gradient_checkpointing, capacity_bytes)
    memory.check_fits_in_memory(workload, step, capacity_bytes)
    model.backbone.gradient_checkpointing = step.gradient_checkpointing
