"""Open the checkpoint that ``--ckpt_path`` names, to evaluate it instead of a run's export."""

from pathlib import Path

from experiments.config import RunConfig
from experiments.config.plan import Plan
from experiments.config.setting_categories import get_weight_settings
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.models.builder import read_stored_split_manifest
from ioi_lightning.storage.exports import AUTOENCODER_PREFIX, StoredModel


def open_checkpoint(path: Path, plan: Plan, run_config: RunConfig) -> StoredModel:
    """Open ``path``, and raise ``InputError`` unless it trained with the split of ``plan`` and with ``run_config``.

    The scores of another run's checkpoint would be mislabelled, and could include its training episodes.
    """
    if not path.is_file():
        raise InputError(f"--ckpt_path: {path} is not a file. Give a checkpoint, such as the run's last.ckpt.")
    checkpoint = StoredModel(path)
    arguments = checkpoint.record.arguments
    expected = get_weight_settings(run_config)
    actual = get_weight_settings(run_config.replace(data=arguments.data, model=arguments.settings))
    differences = [key for key in expected | actual if expected.get(key) != actual.get(key)]
    if arguments.seed != run_config.seed:
        differences.append("seed")
    if plan.scheme and arguments.conditioner != plan.scheme.bundled_name:
        differences.append("scheme")
    manifest = read_stored_split_manifest(checkpoint)
    if manifest and manifest.compute_digest("train") != plan.clip_index.split_manifest.compute_digest("train"):
        differences.append("the training episodes")
    if differences:
        raise InputError(
            f"--ckpt_path: {path} differs from the run in {format_list(differences)}. Pass its own run as --out."
        )
    return checkpoint


def describe_checkpoint(checkpoint: StoredModel) -> list[str]:
    """Return the notes that qualify the scores of ``checkpoint``."""
    assert checkpoint.checkpoint is not None
    notes = [f"The weights are those of {checkpoint.path.name}, after {checkpoint.checkpoint['global_step']} steps."]
    has_refiner = any(name.startswith(AUTOENCODER_PREFIX) for name in checkpoint.read_weights())
    if checkpoint.record.arguments.settings.polish_steps and not has_refiner:
        notes.append("The checkpoint precedes the fine-tuning of the refiner, so the shared refiner is used.")
    return notes
