"""Repair a finished run's export from its checkpoint, without changing the trained weights or the results."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from experiments.config import bundle
from experiments.config.plan import Plan
from experiments.runs.directory import TRAINING_LOCK_FILE, RunDirectory
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.errors import InputError
from ioi_lightning.models.builder import read_stored_rig, read_stored_split_manifest
from ioi_lightning.storage import cache
from ioi_lightning.storage.exports import (
    ADAPTATION_FILE,
    AUTOENCODER_PREFIX,
    MODEL_FILE,
    SPLIT_FILE,
    WEIGHTS_FILE,
    ModelRecord,
    StoredModel,
    TrainingCost,
    write_export,
)
from ioi_lightning.storage.records import check_version


def repair_export(plan: Plan, run: RunDirectory, other_backbones: Sequence[Path] = ()) -> str | None:
    """Repair the export of ``run`` if it is damaged. Return a message for the user, or None if there was no damage.

    An export that needs the model to be built is left without its ``model.json``, so that ``Run.fit`` completes it.

    Args:
        other_backbones: Other runs' backbone directories, from which a damaged backbone can be copied.

    Raises:
        InputError: The export is damaged, and the checkpoint or every copy of the backbone is unusable too.
    """
    is_export_missing = run.status == "done" and (run.checkpoint_path.exists() or not plan.is_trainable)
    if plan.is_reference or not (run.is_trained or is_export_missing) or _is_export_intact(plan, run):
        return None
    with FileLock(run.path / TRAINING_LOCK_FILE):
        if _is_export_intact(plan, run):  # a concurrent command has repaired it
            return None
        checkpoint = _read_checkpoint(run) if plan.is_trainable or run.checkpoint_path.exists() else None
        fingerprint = checkpoint.record.backbone_fingerprint if checkpoint else _read_fingerprint(run)
        if fingerprint and not _is_backbone_intact(plan, run.backbone_directory, fingerprint):
            _restore_backbone(plan, run, fingerprint, other_backbones)
        if not (checkpoint and _export_checkpoint(plan, run, checkpoint)):
            (run.export_directory / MODEL_FILE).unlink(missing_ok=True)
    return f"{run.export_directory} was damaged or incomplete, and is exported again. The run's results are unchanged."


def _is_export_intact(plan: Plan, run: RunDirectory) -> bool:
    try:
        stored = StoredModel(run.export_directory)
        read_stored_rig(stored)
        read_stored_split_manifest(stored)
        weights_file = run.export_directory / WEIGHTS_FILE
        weights_sha256 = cache.hash_files([weights_file])[weights_file]
    except InputError, OSError:
        _check_format_version(run)
        return False
    if stored.record.weights_sha256 not in (None, weights_sha256):
        return False
    stores_backbone = not stored.record.arguments.backbone or stored.record.arguments.adaptation
    return not stores_backbone or _is_backbone_intact(plan, run.backbone_directory, stored.record.backbone_fingerprint)


def _check_format_version(run: RunDirectory) -> None:
    """Raise if a later release wrote the export, which is then unreadable but not damaged."""
    try:
        content = json.loads((run.export_directory / MODEL_FILE).read_bytes())
    except OSError, ValueError:
        return
    if isinstance(content, dict) and isinstance(content.get("format_version"), int):
        check_version(content, run.export_directory / MODEL_FILE)


def _read_checkpoint(run: RunDirectory) -> StoredModel:
    if run.checkpoint_path.is_file():
        with suppress(InputError):
            return StoredModel(run.checkpoint_path)
    raise InputError(
        f"{run.export_directory} is damaged, and cannot be repaired because {run.checkpoint_path} is missing or "
        f"damaged too. Restore either from a backup, or move {run.path} away and repeat the command to train again."
    )


def _read_fingerprint(run: RunDirectory) -> str | None:
    """Return the backbone's fingerprint for a run that has no trainable weights, and so no checkpoint."""
    with suppress(InputError):
        return ModelRecord.read(run.export_directory / MODEL_FILE).backbone_fingerprint
    with suppress(InputError):
        return run.result.backbone_fingerprint
    return None


def _open_backbone(plan: Plan, directory: Path) -> BackboneSource:
    """Open a directory that holds a small backbone, or only an adaptation of the plan's pretrained backbone."""
    if plan.pretrained and not plan.pretrained.is_embedded:
        is_adapted = plan.has_adaptation or plan.pretrained.adaptation_path
        return plan.pretrained.with_adaptation(directory / ADAPTATION_FILE if is_adapted else "")
    return BackboneSource(str(directory))


def _matches_fingerprint(backbone: BackboneSource, fingerprint: str) -> bool:
    """Return whether ``backbone`` has ``fingerprint``, and its record of training episodes is absent or readable."""
    try:
        _ = backbone.seen_episodes
        return backbone.fingerprint == fingerprint
    except InputError:
        return False


def _is_backbone_intact(plan: Plan, directory: Path, fingerprint: str) -> bool:
    try:
        return _matches_fingerprint(_open_backbone(plan, directory), fingerprint)
    except InputError:
        return False


def _list_backbone_copies(plan: Plan, other_backbones: Sequence[Path]) -> list[BackboneSource]:
    """Return every readable backbone that may equal the run's: from other runs, the cache or the package."""
    backbones = [plan.pretrained or bundle.load_bundled_backbone()]
    for directory in [*other_backbones, cache.find_entry("backbones", plan.unadapted_backbone_id)]:
        if directory:
            with suppress(InputError):
                backbones.append(_open_backbone(plan, directory))
    if plan.has_adaptation and (adaptation_directory := cache.find_entry("backbones", plan.backbone_id)):
        backbones += [backbone.with_adaptation(adaptation_directory / ADAPTATION_FILE) for backbone in backbones]
    return backbones


def _restore_backbone(plan: Plan, run: RunDirectory, fingerprint: str, other_backbones: Sequence[Path]) -> None:
    """Replace the run's backbone with a copy that has ``fingerprint``. Without one, delete nothing."""
    for backbone in _list_backbone_copies(plan, other_backbones):
        if _matches_fingerprint(backbone, fingerprint):
            shutil.rmtree(run.backbone_directory, ignore_errors=True)
            backbone.copy_to(run.backbone_directory)
            return
    raise InputError(
        f"{run.backbone_directory} is missing or damaged, and neither the cache nor another run has a backbone with "
        f"the fingerprint {fingerprint}. Restore it from a backup, or move {run.path} away and repeat the command to "
        "train again."
    )


def _read_cost(run: RunDirectory) -> TrainingCost | None:
    with suppress(InputError):
        return ModelRecord.read(run.export_directory / MODEL_FILE).cost
    with suppress(InputError):
        cost = TrainingCost.model_validate(run.result.model_dump())
        return cost.replace(precision=cost.train_precision or cost.precision, train_precision=None)
    return None


def _export_checkpoint(plan: Plan, run: RunDirectory, checkpoint: StoredModel) -> bool:
    """Write the export without building the model. Return False if the cost, the rig or the refiner is unavailable."""
    assert checkpoint.checkpoint is not None
    files = checkpoint.checkpoint.get("files")
    cost = _read_cost(run)
    weights = {name: weight.clone().contiguous() for name, weight in checkpoint.read_weights().items()}
    has_refiner = any(name.startswith(AUTOENCODER_PREFIX) for name in weights)
    if not files or not cost or (plan.config.model.polish_steps and not has_refiner):
        return False
    model_config = checkpoint.record.arguments
    if not plan.pretrained or plan.pretrained.is_embedded:
        model_config = model_config.replace(backbone="")
    record = checkpoint.record.replace(arguments=model_config, has_split=SPLIT_FILE in files, cost=cost)
    write_export(run.export_directory, record, weights, files)
    return True
