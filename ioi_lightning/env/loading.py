"""Loads a trained model for inference, and opens the episodes that it was not trained on."""

import hashlib
import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.held_out import HeldOutEpisodes, resolve_split_manifest
from ioi_lightning.data.sources import open_sources
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.sim.jit_warmup import precompile_kernels
from ioi_lightning.storage import cache, revisions
from ioi_lightning.storage.exports import StoredModel

if TYPE_CHECKING:
    from ioi_lightning.models.world_model import WorldModel


def open_model(
    checkpoint: str | Path,
    plugin: str | Path | Sequence[str | Path] = (),
    device: str | None = None,
    sample_steps: int | None = None,
    **overrides: Any,
) -> WorldModel:
    """Load a trained model, with a precision that ``device`` supports.

    Args:
        checkpoint: A run directory, its ``model`` directory, its ``last.ckpt``, or "demo".
        plugin: The files of the model's scheme, controls and reader, if they are not built in.
        device: Defaults to the GPU if there is one.
        sample_steps: The number of sampling steps. Defaults to the stored ``model.sample_steps``.
        overrides: Replace fields of the stored model config, such as a ``backbone`` that has moved.
    """
    stored = StoredModel.find(checkpoint)
    with precompile_kernels() if stored.record.arguments.data.is_simulated else nullcontext():
        return _load_model(stored, plugin, device, sample_steps, overrides)


def _load_model(
    stored: StoredModel,
    plugin: str | Path | Sequence[str | Path],
    device: str | None,
    sample_steps: int | None,
    overrides: dict[str, Any],
) -> WorldModel:
    import torch

    from ioi_lightning.models.world_model import WorldModel
    from ioi_lightning.runtime.devices import has_bfloat16

    config = stored.record.arguments
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    settings = config.settings.to_dict() | {"sample_steps": sample_steps or config.settings.sample_steps}
    if device == "cpu":  # On the CPU, torch.compile needs a C++ compiler, which may not be installed.
        settings["compile"] = False
    overrides = {"use_bfloat16": config.use_bfloat16 and has_bfloat16(device), "settings": settings} | overrides
    plugins = [plugin] if isinstance(plugin, str | Path) else plugin
    return WorldModel.from_export(stored.path, plugins=plugins or (), **overrides).to(device)


def open_held_out_episodes(
    model: WorldModel, data: DataSettings | None = None, split_name: SplitName = "test", include_new: bool = False
) -> HeldOutEpisodes:
    """Open the episodes of the model's split ``split_name``.

    Args:
        data: The data to search. Defaults to the model's training data.
        include_new: Also include the episodes that are in none of the model's splits.
    """
    data = (data or model.data).replace(test_path=None)
    if model.components.missing_reader and not include_new:
        raise InputError(
            f"The model's data was read by {model.components.missing_reader}. Pass that file with --plugin."
        )
    source = open_sources(data, allow_unmatched_patterns=True)
    source.check_joint_names(model.rig.embodiment.joint_names)
    manifest = resolve_split_manifest(model.split_manifest, model.data, model.rig, source)
    return HeldOutEpisodes(source, data, manifest, split_name, include_new)


def compute_model_digest(model: WorldModel) -> str:
    """Return a hash of everything that determines the model's predictions: weights, code identities and config."""
    weight_hashes = [
        hashlib.sha256(weight.cpu().numpy().tobytes()).hexdigest()
        for weight in model.get_trainable_state_dict().values()
    ]
    scheme_identity = compute_identity(Path(inspect.getfile(type(model.conditioner))))
    control_identities = [control.compute_identity() for control in model.controls.controls.values()]
    config = model.components.config.replace(backbone=model.components.backbone_fingerprint)
    changed_revisions = revisions.get_all_changed_revisions()
    return cache.compute_digest(
        revisions.SCORING, weight_hashes, scheme_identity, control_identities, config.to_dict(), *changed_revisions
    )
