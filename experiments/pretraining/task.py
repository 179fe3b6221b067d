"""Train one of the autoencoder's networks. Each step seeds its own generator, so training resumes exactly."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from experiments.config import TrainerSettings
from experiments.training import fitting
from experiments.training.trainer import create_single_device_trainer
from ioi_lightning.optim.muon import Muon
from ioi_lightning.optim.schedule import create_warmup_cosine_scheduler
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE
from ioi_lightning.storage.records import FORMAT_VERSION

_WARMUP_STEPS = 20
_MUON_BLOCK_ROWS = 64
_CHECKPOINT_INTERVAL_STEPS = 500


class TrainingTask(NamedTuple):
    """A network, its loss function and its optimization settings."""

    label: str
    """The label of the progress bar."""
    network: nn.Module
    compute_loss: Callable[[torch.Generator], Tensor]
    """Samples a batch with the given CPU generator, and returns its scalar loss."""
    step_count: int
    lr: float
    callbacks: Sequence[lightning.Callback] = ()


class _TaskModule(lightning.LightningModule):
    def __init__(self, task: TrainingTask) -> None:
        super().__init__()
        self.task = task
        self.network = task.network.requires_grad_(True)

    def training_step(self, *_: Any) -> Tensor:
        return self.task.compute_loss(torch.Generator().manual_seed(self.global_step))

    def configure_optimizers(self) -> Any:
        parameters = list(self.parameters())
        dtype = torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32
        max_ndim = max(parameter.ndim for parameter in parameters)
        optimizer = Muon(parameters, self.task.lr, 0.0, dtype, _MUON_BLOCK_ROWS, max_ndim)
        scheduler = create_warmup_cosine_scheduler(optimizer, _WARMUP_STEPS, self.task.step_count)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = FORMAT_VERSION


def run_training_task(task: TrainingTask, settings: TrainerSettings, checkpoint_directory: Path) -> None:
    """Train ``task.network`` in place with Muon, on one device.

    Args:
        settings: Provides only the accelerator and the precision.
        checkpoint_directory: Holds the checkpoint to resume from. It is deleted when training finishes.
    """
    trainer = create_single_device_trainer(
        settings,
        checkpoint_directory,
        task.label,
        task.callbacks,
        max_steps=task.step_count,
        checkpoint_every=_CHECKPOINT_INTERVAL_STEPS,
    )
    step_indices: Any = range(task.step_count)
    checkpoint_path = checkpoint_directory / CHECKPOINT_FILE
    fitting.fit_or_resume(trainer, _TaskModule(task), DataLoader(step_indices, batch_size=None), checkpoint_path)
    checkpoint_path.unlink(missing_ok=True)
