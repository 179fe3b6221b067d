"""Fine-tune the refiner on one trained model's predictions, with emphasis on moving objects with saturated colors."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.config import TrainerSettings, hardware
from experiments.pretraining.discriminator import FeatureDiscriminator
from experiments.pretraining.refiner_inputs import sample_refiner_inputs
from experiments.pretraining.task import TrainingTask, run_training_task
from ioi_lightning.backbone.tiny.autoencoder import attach_fine_tuned_refiner
from ioi_lightning.backbone.tiny.refiner import FineTunedRefiner
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.models.world_model import WorldModel

_LR = 2e-3
_SATURATION_THRESHOLD = 0.05
"""A pixel is saturated if the variance of its channels, which are in [-1, 1], exceeds this value."""
_SATURATED_PIXEL_WEIGHT = 4.0
_CROP_COUNT = 10
_CROP_SIZE = 16
_MAX_BATCH_MULTIPLIER = 4
"""The refiner's batch grows with ``data.batch_size``, up to this factor."""


def finetune_refiner(
    model: WorldModel, data: ClipDataModule, settings: TrainerSettings, checkpoint_directory: Path
) -> None:
    """Attach a trainable refiner to the autoencoder of ``model``, and train it for ``model.polish_steps`` steps.

    Args:
        settings: Provides only the accelerator and the precision.
        checkpoint_directory: Holds the checkpoint to resume from. It is deleted when training finishes.
    """
    model.to(hardware.resolve_device(settings))
    refiner = attach_fine_tuned_refiner(model.components.autoencoder)
    frame_discriminator = FeatureDiscriminator(model.device)
    crop_discriminator = FeatureDiscriminator(model.device, state_key="Critic of close-ups")
    task = TrainingTask(
        label="fine-tuning the refiner",
        network=refiner,
        compute_loss=partial(_compute_loss, refiner, frame_discriminator, crop_discriminator, model, data),
        step_count=model.settings.polish_steps,
        lr=_LR,
        callbacks=[frame_discriminator, crop_discriminator],
    )
    run_training_task(task, settings, checkpoint_directory)
    with suppress(OSError):
        checkpoint_directory.rmdir()


def crop_moving_regions(motion: Tensor, *videos: Tensor, count: int = _CROP_COUNT) -> list[Tensor]:
    """Crop the region with the most motion from each of the ``count`` frames with the highest peaks.

    Args:
        motion: The amount of motion at each pixel, (N, 1, H, W).
        videos: Frames (N, C, H, W). The same regions are cropped from each video.

    Returns:
        For each video, the crops upsampled by a factor of 2: (min(count, N), C, 32, 32).
    """
    height, width = motion.shape[2:]
    peak_values, peak_indices = F.avg_pool2d(motion, 5, stride=1, padding=2).flatten(1).max(1)
    tops = (peak_indices // width - _CROP_SIZE // 2).clamp(0, height - _CROP_SIZE).tolist()
    lefts = (peak_indices % width - _CROP_SIZE // 2).clamp(0, width - _CROP_SIZE).tolist()
    frame_indices = peak_values.argsort(descending=True, stable=True)[:count].tolist()

    def crop_video(video: Tensor) -> Tensor:
        crops = [
            video[index].narrow(1, tops[index], _CROP_SIZE).narrow(2, lefts[index], _CROP_SIZE)
            for index in frame_indices
        ]
        return F.interpolate(torch.stack(crops), scale_factor=2)

    return [crop_video(video) for video in videos]


def _compute_channel_variance(frames: Tensor) -> Tensor:
    """Map frames (N, 3, H, W) to the variance of each pixel's channels, (N, 1, H, W)."""
    return (frames - frames.mean(1, keepdim=True)).square().mean(1, keepdim=True)


def _compute_loss(
    refiner: FineTunedRefiner,
    frame_discriminator: FeatureDiscriminator,
    crop_discriminator: FeatureDiscriminator,
    model: WorldModel,
    data: ClipDataModule,
    generator: torch.Generator,
) -> Tensor:
    """Return a weighted Charbonnier loss plus adversarial losses on whole frames and on crops.

    The predicted position of an edge is uncertain, so object edges stay blurry without the discriminator on crops.
    """
    batch_multiplier = min(max(1, data.batch_size // 8), _MAX_BATCH_MULTIPLIER)
    inputs, targets = sample_refiner_inputs(model, data, model.settings.train_shift, generator, batch_multiplier)
    frames = refiner(inputs)
    saturation_mask = (_compute_channel_variance(targets) > _SATURATION_THRESHOLD).float()
    pixel_weights = 1 + _SATURATED_PIXEL_WEIGHT * F.max_pool2d(saturation_mask, 5, stride=1, padding=2)
    charbonnier_loss = (pixel_weights * ((frames - targets).square() + 1e-4).sqrt()).mean()

    motion = saturation_mask * _compute_channel_variance(targets - inputs.reference)
    frame_crops, target_crops = crop_moving_regions(motion, frames, targets, count=batch_multiplier * _CROP_COUNT)
    loss = charbonnier_loss + frame_discriminator.compute_loss(frames[::2], targets[::2])
    return loss + crop_discriminator.compute_loss(frame_crops, target_crops)
