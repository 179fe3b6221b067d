"""Reads Lightning checkpoints without executing anything that they contain."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from ioi_lightning.errors import InputError
from ioi_lightning.storage.records import check_version

CHECKPOINT_FILE = "last.ckpt"
STABLE_CHECKPOINT_FILE = "stable.ckpt"
"""The training state before the decay of the warmup-stable-decay schedule."""
AUTOENCODER_STATE = "polisher_state_dict"
"""The checkpoint's key for ``Autoencoder.get_trained_state()``. These weights are not in ``state_dict``."""


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify the checksums and the format version of ``path``, and return its content with memory-mapped tensors."""
    import torch

    damaged_error = InputError(
        f"{path} is damaged, or is not a checkpoint. Restore it from a copy, or delete it to train from the start."
    )
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify checksums
                raise damaged_error
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except RuntimeError, OSError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError:
        raise damaged_error from None
    check_version(content, path)
    return content
