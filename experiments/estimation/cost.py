"""Estimate a run's time and disk space from its shapes and the throughputs in docs/explanation/speed.md."""

import math
from typing import NamedTuple

from experiments.config.plan import Plan
from experiments.estimation.flops import Flops
from experiments.estimation.workload import StepConfig, Workload
from ioi_lightning.data.splits.manifest import SPLIT_NAMES, SplitName


class HardwareProfile(NamedTuple):
    """The measured throughput of one type of machine."""

    name: str
    flops_per_second: float
    """The throughput of the transformer, in FLOPs as ``count_flops`` counts them."""
    compiled_flops_per_second: float
    """The same with ``model.compile``."""
    pixels_per_second: float
    """The throughput of the autoencoder's encoder, summed over the frames of a clip."""


H100 = HardwareProfile("one H100", 230e12, 310e12, 14e6)
"""The encoder's throughput is not measured. It assumes 0.1 s for 17 frames of 256 x 320 pixels."""
TWO_CPU_CORES = HardwareProfile("two CPU cores with bfloat16 units", 290e9, 325e9, 14e6)


class SecondsPerClip(NamedTuple):
    """The time that one device needs for one clip."""

    training: float
    sampling: float
    encoding: float
    """The time to encode one video track."""


def get_hardware_profile(plan: Plan) -> HardwareProfile:
    """Return the GPU profile for a full-size pretrained backbone, and the CPU profile for the small backbone."""
    return H100 if plan.pretrained and not plan.pretrained.is_embedded else TWO_CPU_CORES


def estimate_speed(plan: Plan, flops: Flops, step: StepConfig) -> SecondsPerClip:
    """Divide the ``flops`` of one clip by the throughput of the plan's hardware profile."""
    profile = get_hardware_profile(plan)
    data = plan.config.data
    model = plan.config.model
    flops_per_second = profile.compiled_flops_per_second if model.compile else profile.flops_per_second
    recomputed_flops = flops.forward if step.gradient_checkpointing else 0
    forward_pass_count = model.sample_steps * (1 if model.guidance == 1 else 2)
    pixel_count = (data.memory + data.clip_length) * math.prod(data.size)
    return SecondsPerClip(
        training=(flops.total + recomputed_flops) / flops_per_second,
        sampling=forward_pass_count * flops.forward / flops_per_second,
        encoding=pixel_count / profile.pixels_per_second,
    )


def estimate_run_hours(plan: Plan, speed: SecondsPerClip, include_training: bool) -> float:
    """Return the device-hours of testing, and optionally of training and validation.

    Compilation and the metrics' networks are excluded.
    """
    trainer = plan.config.trainer
    seconds = _count_predictions(plan, "test") * speed.sampling
    if include_training:
        validation_count = max(1, trainer.max_steps // trainer.val_check_interval)
        seconds += validation_count * _count_predictions(plan, "validation") * speed.sampling
        seconds += trainer.max_steps * plan.config.data.batch_size * speed.training
    return seconds / 3600


def _count_predictions(plan: Plan, split: SplitName) -> int:
    predictions_per_clip = 2 if plan.controls and plan.needs_swapped_controls(split) else 1
    return predictions_per_clip * len(plan.clip_index.get_clips(split).table)


def count_encoded_clips(plan: Plan) -> int:
    """Return the number of clips to encode for each video track, over all splits."""
    return sum(len(plan.clip_index.get_clips(split).table) for split in SPLIT_NAMES)


def estimate_latent_bytes(plan: Plan) -> int:
    """Return the size of one video track's 16-bit latents in the cache."""
    latent_shape = plan.geometry.get_latent_shape(plan.config.data)
    return count_encoded_clips(plan) * plan.geometry.channels * math.prod(latent_shape) * 2


def estimate_frame_bytes(plan: Plan) -> int:
    """Return the size of all episodes' resized RGB frames in the cache."""
    frame_count = sum(episode.frame_count for episode in plan.clip_index.source.episodes)
    return frame_count * math.prod(plan.config.data.size) * 3


def estimate_run_directory_bytes(plan: Plan, workload: Workload) -> int:
    """Return the size of the float32 tensors in a run's export and checkpoint."""
    model = plan.config.model
    copy_count = 2  # the weights in the export and in the checkpoint
    copy_count += 2 if model.optimizer == "adamw" else 1  # the optimizer's moments
    if model.ema_decay:
        copy_count += 1
    if model.schedule == "wsd":
        copy_count += copy_count - 1  # the checkpoint of the stable phase
    embedded_backbone_params = 0 if plan.pretrained else workload.frozen_params
    return 4 * (copy_count * workload.trainable_params + embedded_backbone_params)
