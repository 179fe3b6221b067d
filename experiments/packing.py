"""Quantize and compress a run's export, so that it can be bundled with the package.

``python -m experiments.packing RUN ioi_lightning/weights/demo`` replaces the bundled model with a run of the ``demo``
preset.
"""

import io
import sys
from pathlib import Path

import numpy as np

from experiments.config.bundle import load_bundled_backbone
from ioi_lightning.errors import InputError
from ioi_lightning.models.builder import read_stored_rig
from ioi_lightning.storage.exports import BACKBONE_DIRECTORY, StoredModel, write_export
from ioi_lightning.storage.weights import quantize_to_int8


def pack_export(run: str | Path, output_directory: Path) -> None:
    """Write the export of ``run`` into ``output_directory``, with int8 weights that are loaded as float32.

    The split manifest is omitted, because the settings determine the split of simulated data.
    """
    stored = StoredModel.find(run)
    record = stored.record
    backbone = load_bundled_backbone()
    if not record.arguments.data.is_simulated or record.backbone_fingerprint != backbone.fingerprint:
        raise InputError(f"{run} was not trained in the simulator on the bundled backbone. Train it with preset demo.")

    weights = quantize_to_int8(stored.read_weights())
    files = read_stored_rig(stored).to_files()
    files |= {name: _compress_npz(content) for name, content in files.items() if name.endswith(".npz")}
    record = record.replace(arguments=record.arguments.replace(use_bfloat16=False), has_split=False)
    backbone.copy_to(output_directory / BACKBONE_DIRECTORY)
    write_export(output_directory, record, weights, files)


def _compress_npz(archive: bytes) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **np.load(io.BytesIO(archive)))
    return buffer.getvalue()


if __name__ == "__main__":
    pack_export(sys.argv[1], Path(sys.argv[2]))
