"""Stored models: portable export directories without pickles, and checkpoint files."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from ioi_lightning.config.base import StrictModel
from ioi_lightning.config.settings import DataSettings, ModelSettings
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.runtime.files import hash_file
from ioi_lightning.storage.atomic import atomic_write
from ioi_lightning.storage.checkpoints import AUTOENCODER_STATE, CHECKPOINT_FILE, read_checkpoint
from ioi_lightning.storage.embedded_backbone import BACKBONE_FILES, unpack_backbone
from ioi_lightning.storage.records import FrozenModel, Record
from ioi_lightning.storage.weights import read_weights

if TYPE_CHECKING:
    from torch import Tensor

EXPORT_DIRECTORY = "model"
MODEL_FILE = "model.json"
WEIGHTS_FILE = "trained.safetensors"
BACKBONE_DIRECTORY = "backbone"
ADAPTATION_FILE = "adaptation.safetensors"
SPLIT_FILE = "split.json"
AUTOENCODER_PREFIX = "polisher."
"""The prefix of the autoencoder's trained weights in ``WEIGHTS_FILE``."""
DEMO_DIRECTORY = Path(__file__).parents[1] / "weights/demo"
"""The bundled export. Its backbone is the bundled backbone."""
REPAIR_HINT = (
    "Restore it from a copy. In a run's directory you can instead repeat the 'ioi fit' or 'ioi ablate' command that "
    "trained it, which repairs the export from last.ckpt."
)


class ModelConfig(StrictModel):
    """Everything that is needed to build a model before loading its weights. It names no file to execute."""

    backbone: str = ""
    """A hub id or a directory. It is empty if the backbone is embedded in the export."""
    adaptation: str = ""
    """The LoRA file that adapts the backbone to clean context frames. An export has its own copy."""
    conditioner: str | None = None
    """The name of a bundled scheme, or None for a user's scheme."""
    options: dict[str, Any] = Field(default_factory=dict)
    data: DataSettings = DataSettings()
    settings: ModelSettings = ModelSettings()
    seed: int = 0
    prompt: str = ""
    instructions: bool = False
    """Whether each episode's instruction replaces ``prompt``."""
    use_bfloat16: bool = False
    """Whether the frozen weights are stored in bfloat16 and the model runs under autocast."""
    pretraining: bool = False
    """Whether the backbone's own weights are trainable."""


class TrainingCost(FrozenModel):
    """The size of a model and the cost of training it."""

    trainable_params: int = 0
    train_seconds: float = 0.0
    train_flops: float | None = None
    """None if they were not counted."""
    precision: str = "32-true"
    """The precision of training in an export, and the precision of scoring in a result."""
    train_precision: str | None = None
    """The precision of training in a result. None in an export, and if not recorded."""
    train_steps: int | None = None
    """Optimizer steps taken. Less than ``trainer.max_steps`` after early stopping, and None if not recorded."""


class ModelRecord(Record):
    """The content of ``MODEL_FILE``."""

    KIND: ClassVar[str] = "model"
    REPAIR_HINT: ClassVar[str] = REPAIR_HINT

    arguments: ModelConfig
    backbone_fingerprint: str
    has_split: bool = False
    weights_sha256: str | None = None
    cost: TrainingCost | None = None


def write_export(directory: Path, record: ModelRecord, weights: dict[str, Tensor], files: Mapping[str, bytes]) -> None:
    """Write an export. ``files`` holds the content of the files other than ``record`` and ``weights``, by name."""
    from safetensors.torch import save_file

    write_files(directory, files)
    with atomic_write(directory / WEIGHTS_FILE) as temp_path:
        temp_path.touch()
        default_mode = temp_path.stat().st_mode
        save_file(weights, temp_path)
        temp_path.chmod(default_mode)  # safetensors ignores the umask, and writes a file that only its owner can read
    record.replace(weights_sha256=hash_file(directory / WEIGHTS_FILE)).write(
        directory / MODEL_FILE
    )  # last: it marks the export as complete


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write each of ``files`` atomically, under its name relative to ``directory``."""
    for name, content in files.items():
        with atomic_write(directory / name) as temp_path:
            temp_path.write_bytes(content)


def find_model(checkpoint: str | Path) -> Path:
    """Return the export directory or checkpoint file that ``checkpoint`` refers to.

    ``checkpoint`` may be a checkpoint file, an export, a run, a study with one trained model, or "demo".
    """
    path = Path(checkpoint).expanduser()
    if str(checkpoint) == DEMO_DIRECTORY.name and not _contains_model(path):
        return DEMO_DIRECTORY
    if path.is_file():
        return (
            path.with_name(EXPORT_DIRECTORY)
            if path.name == CHECKPOINT_FILE and _glob_exports(path.parent, EXPORT_DIRECTORY)
            else path
        )
    if not path.is_dir():
        raise InputError(
            f"{path}: no such checkpoint. Give a run directory, its model directory, its last.ckpt, or demo."
        )
    exports = _find_exports(path)
    if len(exports) > 1:
        raise InputError(
            f"{path} holds {len(exports)} trained models. Name one: {format_list(export.parent for export in exports)}."
        )
    if not exports and not (path / CHECKPOINT_FILE).exists():
        raise InputError(f"{path} holds no trained model. Train one with 'ioi fit' or 'ioi ablate'.")
    return exports[0] if exports else path / CHECKPOINT_FILE


def _contains_model(directory: Path) -> bool:
    return bool(_find_exports(directory)) or (directory / CHECKPOINT_FILE).exists()


def _find_exports(directory: Path) -> list[Path]:
    return (
        _glob_exports(directory, ".")
        or _glob_exports(directory, EXPORT_DIRECTORY)
        or _glob_exports(directory, f"runs/*/{EXPORT_DIRECTORY}")
    )


def _glob_exports(directory: Path, pattern: str) -> list[Path]:
    return [file.parent for file in sorted(directory.glob(f"{pattern}/{MODEL_FILE}"))]


class StoredModel:
    """One interface to an export directory or a checkpoint file at ``path``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoint = read_checkpoint(path) if path.is_file() else None
        if self._checkpoint is None:
            self.record = ModelRecord.read(path / MODEL_FILE)
        else:
            content = {name: self._checkpoint.get(name) for name in ("format_version", "backbone_fingerprint")}
            content["arguments"] = self._checkpoint.get("hyper_parameters")
            self.record = ModelRecord.from_dict(content, path)
        self._export_directory = path.with_name(EXPORT_DIRECTORY) if self._checkpoint else path

    @property
    def checkpoint(self) -> dict[str, Any] | None:
        """The content of the checkpoint file, or None for an export."""
        return self._checkpoint

    @classmethod
    def find(cls, checkpoint: str | Path) -> StoredModel:
        """Open the model that ``find_model`` resolves ``checkpoint`` to."""
        return cls(find_model(checkpoint))

    @property
    def config(self) -> ModelConfig:
        """The stored config, with the paths of the model's own copies of its backbone and adaptation."""
        config = self.record.arguments
        backbone_directory = self._export_directory / BACKBONE_DIRECTORY
        if self._checkpoint and self._checkpoint.get(BACKBONE_FILES):
            backbone_directory = unpack_backbone(self._checkpoint[BACKBONE_FILES], self.path)
        if config.adaptation and (backbone_directory.is_dir() or not self._checkpoint):
            config = config.replace(adaptation=str(backbone_directory / ADAPTATION_FILE))
        has_embedded_backbone = (backbone_directory / "transformer").is_dir()
        if not config.backbone and not has_embedded_backbone:
            raise InputError(f"{backbone_directory} is missing. {REPAIR_HINT}")
        return config.replace(backbone=str(backbone_directory)) if has_embedded_backbone else config

    def read_file(self, name: str) -> bytes | None:
        """Return a file that is stored with the weights, such as the rig or the split, or None if it is missing."""
        path = self._export_directory / name
        if self._checkpoint and "files" in self._checkpoint:
            return self._checkpoint["files"].get(name)
        if self._checkpoint and not path.exists() and name.startswith("rig/"):  # format 1 kept the rig in the cache
            path = Path(self._checkpoint["hyper_parameters"]["rig"], name.removeprefix("rig/"))
        return path.read_bytes() if path.is_file() else None

    def read_weights(self) -> dict[str, Tensor]:
        """Return the trained weights. An export's checksum is verified."""
        from safetensors import SafetensorError

        if self._checkpoint:
            return self._checkpoint["state_dict"] | self._read_refiner_weights(self._checkpoint)
        file = self.path / WEIGHTS_FILE
        damaged_error = InputError(f"{file} is missing or damaged. {REPAIR_HINT}")
        try:
            if self.record.weights_sha256 not in (None, hash_file(file)):
                raise damaged_error
            return read_weights(file)
        except OSError, SafetensorError:
            raise damaged_error from None

    def _read_refiner_weights(self, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
        """Return the checkpoint's refiner, or that of an adjacent export whose other weights equal the checkpoint's.

        Formats 1 and 2 stored the refiner in the export only.
        """
        if AUTOENCODER_STATE in checkpoint:
            return {AUTOENCODER_PREFIX + name: weight for name, weight in checkpoint[AUTOENCODER_STATE].items()}
        if not self.record.arguments.settings.polish_steps:
            return {}
        try:
            exported = StoredModel(self._export_directory).read_weights()
        except InputError:
            return {}
        for name, weight in checkpoint["state_dict"].items():
            if name not in exported or not exported[name].equal(weight):
                return {}
        return {name: weight for name, weight in exported.items() if name.startswith(AUTOENCODER_PREFIX)}
