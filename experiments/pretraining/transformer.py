"""Train a transformer on the training clips, without actions."""

import shutil
from pathlib import Path

import torch

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.estimation import memory
from experiments.estimation.workload import StepConfig, Workload
from experiments.training import fitting
from experiments.training.trainer import create_single_device_trainer
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.tiny.initialization import save_untrained_transformer
from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.models.builder import build_components
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.runtime.devices import get_memory_bytes
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE
from ioi_lightning.storage.exports import ModelConfig

_COMPLETION_MARKER_FILE = "whole"
"""Marks that the initial weights are completely written, so that an interrupted run can resume from them."""


def train_without_actions(
    plan: Plan, model: WorldModel, data: ClipDataModule, step_count: int, checkpoint_directory: Path, label: str
) -> None:
    """Train ``model`` on one device, resuming from the checkpoint in ``checkpoint_directory`` unless it is corrupt.

    No setting controls gradient accumulation here, so the batch is split into as few micro-batches as fit in memory.

    Args:
        label: The label of the progress bar.
    """
    settings = plan.config.trainer
    step = StepConfig(
        data.batch_size,
        gradient_checkpointing=model.backbone.gradient_checkpointing,
        use_bfloat16=hardware.uses_bfloat16(settings),
    )
    workload = Workload.from_modules(model.backbone, model.conditioner)
    capacity_bytes = get_memory_bytes(hardware.resolve_device(settings))
    accumulation_steps = memory.find_min_accumulation_steps(workload, step, capacity_bytes) or data.batch_size
    trainer = create_single_device_trainer(
        settings, checkpoint_directory, label, max_steps=step_count, accumulate_grad_batches=accumulation_steps
    )
    fitting.fit_model(trainer, model, data, checkpoint_directory / CHECKPOINT_FILE)


def build_unconditional_model(
    plan: Plan, backbone_directory: Path, is_trainable: bool = False
) -> tuple[WorldModel, ClipDataModule]:
    """Return the small backbone in ``backbone_directory`` as a model without actions, and its DataModule."""
    small = plan.config.backbone.small
    settings = ModelSettings(optimizer="muon", lr=small.lr, train_shift=small.shift, compile=plan.config.model.compile)
    model_config = ModelConfig(
        backbone=str(backbone_directory), data=plan.clip_index.settings, settings=settings, pretraining=is_trainable
    )
    model = WorldModel(build_components(model_config, Scheme("none"), fit_rig(plan.clip_index, [])))
    if not small.history:
        model.context_latent_count = 0
    backbone = model.components.backbone_source
    return model, ClipDataModule(plan.clip_index, backbone, model.controls, batch_size=small.batch_size)


def pretrain_transformer(
    plan: Plan, autoencoder_directory: Path, initial_backbone: BackboneSource | None, output_directory: Path
) -> None:
    """Train the small transformer, and write a complete backbone in diffusers' layout into ``output_directory``.

    Args:
        autoencoder_directory: The output of ``pretrain_autoencoder``.
        initial_backbone: Provides the initial weights. If None, they are random.
    """
    small = plan.config.backbone.small
    work_directory = output_directory / "untrained"
    marker_path = work_directory / _COMPLETION_MARKER_FILE
    if not marker_path.exists():
        save_untrained_transformer(small, work_directory)
        copy_components(autoencoder_directory, work_directory, "vae")
        if initial_backbone:
            copy_components(initial_backbone.directory, work_directory, "transformer")
        marker_path.touch()
    model, data = build_unconditional_model(plan, work_directory, is_trainable=True)
    train_without_actions(plan, model, data, small.steps, work_directory, "pre-training the backbone")

    transformer = model.components.backbone_source.load_transformer()
    transformer.load_state_dict(model.backbone.get_diffusers_state_dict())
    transformer.register_to_config(_name_or_path="")
    torch.nn.Module.half(transformer).save_pretrained(output_directory / "transformer")
    copy_components(work_directory, output_directory, "vae", "scheduler")
    marker_path.unlink()
    shutil.rmtree(work_directory)


def copy_components(source_directory: Path, target_directory: Path, *names: str) -> None:
    """Copy the subdirectories ``names`` from one backbone directory to another."""
    for name in names:
        shutil.copytree(source_directory / name, target_directory / name, dirs_exist_ok=True)
