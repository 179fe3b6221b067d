"""Serialize what a model needs in addition to its weights: the config, the rig, the split and a local backbone."""

from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from ioi_lightning.errors import InputError
from ioi_lightning.models.builder import ModelComponents
from ioi_lightning.storage.embedded_backbone import is_cached_backbone, pack_backbone
from ioi_lightning.storage.exports import BACKBONE_DIRECTORY, SPLIT_FILE, ModelRecord, TrainingCost, write_export


def export_model(
    components: ModelComponents, weights: dict[str, Tensor], cost: TrainingCost | None, directory: Path
) -> None:
    """Write an export of ``components`` with the trained ``weights`` to ``directory``."""
    config = components.config
    source = components.backbone_source
    if source.is_embedded:
        config = config.replace(backbone="")
    if source.is_embedded or source.adaptation_path:
        source.copy_to(directory / BACKBONE_DIRECTORY)
    record = ModelRecord(
        arguments=config,
        backbone_fingerprint=components.backbone_fingerprint,
        has_split=bool(components.split_manifest),
        cost=cost,
    )
    write_export(directory, record, weights, serialize_rig_and_split(components))


def serialize_rig_and_split(components: ModelComponents) -> dict[str, bytes]:
    """Return the file contents of the rig and the split, by their paths relative to an export."""
    files = components.controls.rig.to_files()
    if not components.split_manifest:
        return files
    return files | {SPLIT_FILE: components.split_manifest.to_json().encode()}


def pack_cached_backbone(components: ModelComponents) -> dict[str, Tensor]:
    """Return the files of the small backbone and the adaptation if their only copy is in the cache, or else {}."""
    source = components.backbone_source
    is_cached = is_cached_backbone(source.directory) or is_cached_backbone(source.adaptation_path)
    if not is_cached or components.config.pretraining:
        return {}
    with TemporaryDirectory() as temp_directory:
        backbone_directory = Path(temp_directory, BACKBONE_DIRECTORY)
        source.copy_to(backbone_directory)
        return pack_backbone(backbone_directory)


def check_backbone_fingerprint(components: ModelComponents, expected: str) -> None:
    """Raise ``InputError`` unless the loaded backbone has the ``expected`` fingerprint of a stored model."""
    actual = components.backbone_fingerprint
    if actual != expected:
        raise InputError(
            f"The model was trained on another backbone or autoencoder than {components.backbone_source.name} "
            f"(expected fingerprint {expected}, got {actual}). Pass an intact copy of the original backbone."
        )
