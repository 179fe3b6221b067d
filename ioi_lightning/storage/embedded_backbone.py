"""Embeds a cached backbone in a checkpoint, so that clearing the cache cannot make the checkpoint unusable."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ioi_lightning.errors import InputError
from ioi_lightning.storage import cache

if TYPE_CHECKING:
    from torch import Tensor

BACKBONE_FILES = "backbone_files"
"""The checkpoint's key for the files of a small backbone or an adaptation."""


def is_cached_backbone(path: Path | None) -> bool:
    """Return whether ``ioi cache clear backbones`` would delete ``path``."""
    return path is not None and path.resolve().is_relative_to((cache.get_root() / "backbones").resolve())


def pack_backbone(directory: Path) -> dict[str, Tensor]:
    """Return the files under ``directory`` by relative path, as uint8 tensors, which torch can memory-map."""
    import numpy as np
    import torch

    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix(): torch.from_numpy(np.fromfile(file, np.uint8)) for file in files}


def unpack_backbone(files: Mapping[str, Tensor], checkpoint_path: Path) -> Path:
    """Write the result of ``pack_backbone`` into the cache, and return the entry's directory."""
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{checkpoint_path} is damaged: the backbone file '{name}' is outside its directory.")
    contents = {name: tensor.numpy().tobytes() for name, tensor in files.items()}
    key = cache.compute_digest(list(contents), cache.digest_bytes(*contents.values()))
    return cache.get_or_build("backbones", key, partial(_write_contents, contents))


def _write_contents(contents: Mapping[str, bytes], directory: Path) -> None:
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
