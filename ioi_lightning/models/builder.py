"""Load and construct the components of a ``WorldModel``, for a new config or for a stored model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ioi_lightning.backbone.adapter import Backbone
from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.conditioner import Conditioner
from ioi_lightning.controls.base import Control
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.splits.manifest import SplitManifest
from ioi_lightning.errors import InputError
from ioi_lightning.head import PixelHead
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.plugins.loader import find_subclasses, is_plugin, load_plugin
from ioi_lightning.plugins.registry import CONTROLS
from ioi_lightning.storage.exports import SPLIT_FILE, ModelConfig, StoredModel


@dataclass(frozen=True)
class ModelComponents:
    """Everything that ``WorldModel`` is constructed from."""

    config: ModelConfig
    backbone: Backbone
    conditioner: Conditioner
    autoencoder: Autoencoder
    controls: ControlSet
    backbone_source: BackboneSource
    """The files of the transformer, the autoencoder and the text encoder."""
    backbone_fingerprint: str
    """The digest of the frozen weights."""
    split_manifest: SplitManifest | None
    """None for the demo model, for a model stored by release 0.2.0, and for a model without a dataset."""
    head: PixelHead | None = None
    checkpoint_path: str = ""
    """The export or checkpoint from which the model was loaded."""
    missing_reader: str | None = None
    """The file name of the custom reader of the model's dataset, if the caller has not passed that file."""


def build_components(
    config: ModelConfig, scheme: Scheme, rig: Rig, split_manifest: SplitManifest | None = None
) -> ModelComponents:
    """Load the backbone, and initialize the conditioner and LoRA deterministically from ``config.seed``."""
    source = BackboneSource(config.backbone).with_adaptation(config.adaptation)
    data = config.data
    geometry = source.geometry
    geometry.validate_clip_shape(data.size, data.history, data.future)
    fingerprint = source.fingerprint
    backbone = source.family.build_adapter(source.load_transformer(config.use_bfloat16))
    controls = scheme.build_controls(rig, data, config.settings)
    backbone_spec = backbone.build_spec(geometry.get_latent_shape(data), geometry.temporal_stride)
    with torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        # Before add_lora, so that copied blocks have no LoRA layers.
        conditioner, head = scheme.build_modules(backbone_spec, controls, config.settings)
        if config.settings.lora_rank:
            backbone.add_lora(config.settings.lora_rank)
    if config.pretraining:
        backbone.unfreeze()
    resolved_config = config.replace(
        backbone=source.name if source.is_on_hub else str(source.directory.absolute()),
        adaptation=str(source.adaptation_path.absolute()) if source.adaptation_path else "",
        conditioner=scheme.bundled_name,
        options=scheme.stored_options,
    )
    autoencoder = source.load_autoencoder()
    return ModelComponents(
        resolved_config, backbone, conditioner, autoencoder, controls, source, fingerprint, split_manifest, head
    )


def read_stored_rig(stored: StoredModel) -> Rig:
    """Return the rig that an export or checkpoint contains."""
    return Rig.from_files(stored.read_file, stored.path)


def read_stored_split_manifest(stored: StoredModel) -> SplitManifest | None:
    """Return the split of an export or checkpoint, or None if it was saved without one."""
    content = stored.read_file(SPLIT_FILE)
    if content is None and not stored.record.has_split:
        return None
    return SplitManifest.from_bytes(content or b"", stored.path / SPLIT_FILE)


def restore_components(
    stored: StoredModel,
    conditioner: str | type[Conditioner] | None = None,
    plugins: Sequence[str | Path] = (),
    **overrides: Any,
) -> ModelComponents:
    """Build the components of ``stored``, without its trained weights. Paths in its config are never executed.

    Args:
        stored: An export or a checkpoint.
        conditioner: The class of a custom scheme.
        plugins: The files of a custom scheme, controls and reader.
        **overrides: Replacements for fields of the stored config, such as the ``backbone`` path.
    """
    overrides = {name: str(value) if isinstance(value, Path) else value for name, value in overrides.items()}
    config = ModelConfig.parse(dict(stored.config) | overrides, stored.path)
    scheme = _restore_scheme(config, conditioner, plugins, stored.path)
    reader_name = Path(config.data.reader).name if config.data.reader else None
    reader_path = next((str(path) for path in plugins if Path(path).name == reader_name), None)
    config = config.replace(data=config.data.replace(reader=reader_path))
    components = build_components(config, scheme, read_stored_rig(stored), read_stored_split_manifest(stored))
    _ = components.backbone_source.seen_episodes  # Raises InputError now if that record is damaged.
    return replace(components, checkpoint_path=str(stored.path), missing_reader=None if reader_path else reader_name)


def _restore_scheme(
    config: ModelConfig, conditioner: str | type[Conditioner] | None, plugins: Sequence[str | Path], model_path: Path
) -> Scheme:
    """Return the scheme ``conditioner``, or else the bundled one in ``config``, or else the first in ``plugins``."""
    modules = [load_plugin(Path(path)) for path in plugins]
    user_schemes = [subclass for module in modules for subclass in find_subclasses(module, Conditioner)]
    user_controls = [subclass for module in modules for subclass in find_subclasses(module, Control)]
    bundled_name = config.conditioner if config.conditioner and not is_plugin(config.conditioner) else None
    scheme = conditioner or bundled_name or next(iter(user_schemes), None)
    if scheme is None:
        raise InputError(
            f"{model_path} was trained with a custom scheme. Pass its file with --plugin, or in Python its class as "
            "conditioner=."
        )
    available_names = {*CONTROLS.list_names(), *(control.name for control in user_controls)}
    for name in _list_selected_controls(config):
        if name not in available_names:
            raise InputError(
                f"{model_path} was trained with a custom control, '{name}'. Pass its file with --plugin, or in Python "
                "with plugins=[FILE]."
            )
    return Scheme(scheme, config.options, user_controls)


def _list_selected_controls(config: ModelConfig) -> list[str]:
    names = config.options.get("controls") or []
    return [str(name) for name in names] if isinstance(names, list | tuple) else [str(names)]
