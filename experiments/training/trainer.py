"""Translate ``TrainerSettings`` into the arguments of Lightning's Trainer."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy

from experiments.config import TrainerSettings, hardware
from experiments.training.cluster import select_cluster_environment
from experiments.training.monitor import Monitor
from experiments.training.periodic_checkpoint import PeriodicCheckpoint
from experiments.training.stop_state import StopStateCallback
from ioi_lightning.errors import InputError
from ioi_lightning.storage.atomic import atomic_write
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE, read_checkpoint

_LOG_INTERVAL_STEPS = 10
_IGNORED_WARNINGS = (
    ".*is smaller than the logging interval",
    ".*but have no logger configured",
    ".*exists and is not empty",
    ".*resuming from a checkpoint that ended before the epoch ended",
    ".*LeafSpec",
    "FSDP2-wrapped module .* returned a view tensor",
    ".*The dirpath has changed",
    r"Be aware that when using `ckpt_path`.*\[.(Model|Periodic)Checkpoint",
    ".*GPU available but not used",
    ".*The `srun` command is available",
)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically and propagates every ``OSError``, which Lightning's own plug-in does not."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic_write(Path(path)) as temp_path, temp_path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk in a RuntimeError
                raise (error.__context__ or error) from None


def suppress_lightning_warnings() -> None:
    """Silence Lightning's log messages, and its warnings about intentional parts of this configuration."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for pattern in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)


def build_trainer_arguments(
    settings: TrainerSettings, directory: Path, callbacks: Sequence[lightning.Callback], stable_steps: int = 0
) -> dict[str, Any]:
    """Return the keyword arguments of a Trainer that has no logger, and writes its checkpoint into ``directory``.

    For ``stable_steps``, see ``PeriodicCheckpoint``.
    """
    suppress_lightning_warnings()
    strategy: Any = "auto"
    plugins: list[Any] = [_AtomicCheckpointIO()]
    if environment := select_cluster_environment(settings):
        plugins.append(environment)
    if settings.world_size > 1 and settings.strategy == "fsdp":
        strategy = ModelParallelStrategy(settings.world_size, 1, save_distributed_checkpoint=False)
    elif settings.world_size > 1:
        strategy = "ddp"
    checkpoint_callback = PeriodicCheckpoint(directory, settings.checkpoint_every, stable_steps)
    # Lightning counts this interval in micro-batches, not in optimizer steps.
    val_check_interval = min(settings.val_check_interval, settings.max_steps) * settings.accumulate_grad_batches
    return {
        "accelerator": hardware.resolve_device(settings),
        "devices": settings.devices,
        "num_nodes": settings.num_nodes,
        "strategy": strategy,
        "plugins": plugins,
        "precision": hardware.get_precision(settings),
        "max_steps": settings.max_steps,
        "accumulate_grad_batches": settings.accumulate_grad_batches,
        "gradient_clip_val": settings.gradient_clip_val or None,
        "val_check_interval": val_check_interval,
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "inference_mode": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "default_root_dir": directory,
        "callbacks": [*callbacks, StopStateCallback(), checkpoint_callback],
        "logger": False,
        "log_every_n_steps": min(_LOG_INTERVAL_STEPS, settings.max_steps),
    }


def create_single_device_trainer(
    settings: TrainerSettings,
    directory: Path,
    label: str,
    callbacks: Sequence[lightning.Callback] = (),
    **overrides: int,
) -> lightning.Trainer:
    """Return a trainer without validation, and delete the checkpoint in ``directory`` if it is corrupt.

    Args:
        settings: Provides only the accelerator and the precision.
        label: The label of the progress bar.
        overrides: Other fields of ``TrainerSettings``.
    """
    try:
        read_checkpoint(directory / CHECKPOINT_FILE)
    except InputError:
        (directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    settings = TrainerSettings(accelerator=settings.accelerator, precision=settings.precision).replace(**overrides)
    arguments = build_trainer_arguments(settings, directory, [Monitor(label), *callbacks])
    return lightning.Trainer(**arguments, limit_val_batches=0)
