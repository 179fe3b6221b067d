"""Train the autoencoder's refiner on the denoising predictions of the transformer without actions.

Training uses no arm and no metric network, so the refiner is not biased toward any of them.
"""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.pretraining.discriminator import FeatureDiscriminator
from experiments.pretraining.refiner_inputs import sample_refiner_inputs
from experiments.pretraining.task import TrainingTask, run_training_task
from experiments.pretraining.transformer import build_unconditional_model, copy_components
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder
from ioi_lightning.backbone.tiny.refiner import Refiner
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.models.world_model import WorldModel

_FLOW_SHIFT = 3.0
_LR = 3e-3
_CHROMA_WEIGHT = 50.0
"""The weight of the squared chroma error, which is large only on small objects with saturated colors."""


def pretrain_refiner(
    plan: Plan, backbone_directory: Path, initial_backbone: BackboneSource | None, output_directory: Path
) -> None:
    """Train a refiner, and write it with a copy of the backbone into ``output_directory``.

    Args:
        backbone_directory: The output of ``pretrain_transformer``.
        initial_backbone: Provides the refiner's initial weights. If it is None or has no refiner, they are random.
    """
    small = plan.config.backbone.small
    model, data = build_unconditional_model(plan, backbone_directory)
    data.prepare_splits("train")
    model.to(hardware.resolve_device(plan.config.trainer))
    refiner = PatchAutoencoder.load(initial_backbone.directory / "vae").refiner if initial_backbone else None
    if refiner is None:
        refiner = Refiner(small.restorer_width)
    discriminator = FeatureDiscriminator(model.device)
    compute_loss = partial(_compute_loss, refiner, discriminator, model, data)
    task = TrainingTask("training the refiner", refiner, compute_loss, small.restorer_steps, _LR, [discriminator])
    run_training_task(task, plan.config.trainer, output_directory)

    autoencoder = PatchAutoencoder.load(backbone_directory / "vae")
    autoencoder.refiner = refiner.cpu()
    autoencoder.save(output_directory / "vae")
    copy_components(backbone_directory, output_directory, "transformer", "scheduler")


def _compute_loss(
    refiner: Refiner,
    discriminator: FeatureDiscriminator,
    model: WorldModel,
    data: ClipDataModule,
    generator: torch.Generator,
) -> Tensor:
    inputs, targets = sample_refiner_inputs(model, data, _FLOW_SHIFT, generator)
    frames = refiner(inputs)
    errors = frames - targets
    charbonnier_loss = (errors.square() + 1e-4).sqrt().mean()
    chroma_loss = (errors - errors.mean(1, keepdim=True)).square().mean()
    return charbonnier_loss + _CHROMA_WEIGHT * chroma_loss + discriminator.compute_loss(frames, targets)
