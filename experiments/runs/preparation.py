"""Build the backbone, the DataModule and the untrained model of a plan."""

from collections.abc import Sequence
from pathlib import Path

from experiments.config import RunConfig, hardware
from experiments.config.plan import Plan
from experiments.runs.directory import RunDirectory
from experiments.runs.planner import Planner
from experiments.stages.backbone import build_backbone
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.config.settings import MetricSettings
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.caches.latents import Shard
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.errors import InputError
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.scorer import Scorer
from ioi_lightning.models.builder import build_components, read_stored_rig
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.runtime.notes import emit_note
from ioi_lightning.storage.exports import ADAPTATION_FILE, ModelConfig, StoredModel


def prepare_run(
    plan: Plan, run: RunDirectory | None = None, shared_backbone_directory: Path | None = None
) -> tuple[BackboneSource, ClipDataModule]:
    """Return the frozen backbone and the DataModule, running the backbone stages if necessary. No clip is encoded.

    Args:
        run: If it already contains a backbone or a rig, those are used.
        shared_backbone_directory: The small backbone or the adaptation of another run in the same table. It is reused
            because training it again is not bitwise reproducible.
    """
    hardware.resolve_device(plan.config.trainer)  # fails early if a required GPU is missing
    if plan.config.model.compile:
        hardware.check_compiler(plan.config.trainer)
    load_metrics(plan.config.metrics)
    plan.clip_index.store.clear_path_cache()
    if run and run.is_trained:
        return _prepare_trained_run(plan, StoredModel(run.export_directory))

    if not plan.clip_index.has_all_training_episodes:
        raise InputError(
            f"{plan.clip_index.source.name} no longer contains the training episodes that this run started with, or "
            "their mapping has changed. Restore them, or use another --out."
        )
    candidate_directories = [run.backbone_directory if run else None, shared_backbone_directory]
    stored_directory = next((path for path in candidate_directories if path and path.is_dir()), None)
    download_stage_files(plan, has_backbone=stored_directory is not None)
    if stored_directory:
        backbone = plan.pretrained or BackboneSource(str(stored_directory))
        if plan.has_adaptation:
            backbone = backbone.with_adaptation(stored_directory / ADAPTATION_FILE)
    else:
        backbone = build_backbone(plan)
    return backbone, _build_datamodule(plan, backbone, fit_rig(plan.clip_index, plan.controls))


def build_untrained_model(plan: Plan, backbone: BackboneSource, data: ClipDataModule) -> WorldModel:
    """Build the plan's model on ``backbone``, with a newly initialized conditioner."""
    config = plan.config
    if plan.scheme is None:
        raise InputError(f"'{config.scheme}' is a reference row, and has no model. Choose a scheme.")
    model_config = ModelConfig(
        backbone=backbone.name,
        adaptation=str(backbone.adaptation_path or ""),
        data=config.data,
        settings=config.model,
        seed=config.seed,
        prompt=config.backbone.prompt,
        instructions=config.backbone.instructions,
        use_bfloat16=hardware.uses_bfloat16(config.trainer),
    )
    return WorldModel(build_components(model_config, plan.scheme, data.controls.rig, plan.clip_index.split_manifest))


def download_stage_files(plan: Plan, has_backbone: bool = False) -> None:
    """Download the files of every stage before any stage trains. ``has_backbone`` skips the backbone stages."""
    for stage in plan.stages:
        if stage.output == "model" or not has_backbone:
            stage.download()


def load_metrics(metrics: MetricSettings) -> None:
    """Instantiate all metrics, so that a failed download of their weights is reported before training."""
    for names in (metrics.validation, metrics.test):
        Scorer(names, Setup(i3d_weights=metrics.i3d_weights))


def pretrain_backbone(config: RunConfig, output_directory: Path) -> None:
    """Pre-train the small backbone of ``config``, without adaptation, and copy it to a new ``output_directory``."""
    if config.backbone.pretrained:
        raise InputError("This config sets backbone.pretrained, so there is nothing to pre-train. Use preset cpu.")
    if output_directory.exists():
        raise InputError(f"{output_directory} exists. Pass a new directory as --out.")
    config = config.replace(scheme="none", conditioner={})
    plan = Planner()(config.apply_overrides({"backbone.adaptation.steps": 0, "model.polish_steps": 0}))
    download_stage_files(plan)
    build_backbone(plan).copy_to(output_directory)


def encode_shard(plan: Plan, splits: Sequence[SplitName], shard: Shard) -> None:
    """Cache the latents of one ``shard`` of the episodes. They depend on the autoencoder, but not on the adaptation."""
    assert plan.pretrained is not None
    hardware.resolve_device(plan.config.trainer)  # fails early if a required GPU is missing
    # Prepare the shard's episodes first, since fitting the rig would read all episodes in a single process.
    for split in splits:
        episode_indices = plan.clip_index.get_clips(split).table[:, 0].tolist()
        plan.clip_index.store.prepare_episodes(filter(shard.contains_episode, episode_indices))
    data = _build_datamodule(plan, plan.pretrained, fit_rig(plan.clip_index, plan.controls))
    data.encode_shard(splits, shard)


def _prepare_trained_run(plan: Plan, stored: StoredModel) -> tuple[BackboneSource, ClipDataModule]:
    backbone = plan.pretrained or BackboneSource(stored.config.backbone)
    backbone = backbone.with_adaptation(stored.config.adaptation)
    if plan.has_adaptation and not backbone.adaptation_path:
        emit_note("The model was trained on a backbone that was not adapted, and continues to use it.")
    rig = read_stored_rig(stored)
    plan.clip_index.source.check_joint_names(rig.embodiment.joint_names)
    _check_scheme_is_unchanged(plan, stored)
    return backbone, _build_datamodule(plan, backbone, rig)


def _check_scheme_is_unchanged(plan: Plan, stored: StoredModel) -> None:
    assert plan.scheme is not None
    stored_config = stored.record.arguments
    if stored_config.conditioner and plan.scheme.bundled_name not in (None, stored_config.conditioner):
        raise InputError(f"{stored.path} was trained with the scheme '{stored_config.conditioner}'. Use that scheme.")
    if stored_config.options.get("controls", []) != plan.scheme.stored_options.get("controls", []):
        raise InputError(f"{stored.path} was trained on other controls. Do not change conditioner.controls.")


def _build_datamodule(plan: Plan, backbone: BackboneSource, rig: Rig) -> ClipDataModule:
    config = plan.config
    return ClipDataModule(
        plan.clip_index,
        backbone,
        plan.build_controls(rig),
        prompts=plan.prompts,
        seed=config.seed,
        metrics=config.metrics,
        swapped_splits=[split for split in plan.metrics if plan.needs_swapped_controls(split)],
        device=hardware.resolve_device(config.trainer),
    )
