"""Recomputes the split manifest of a model that stores none: ``demo``, and models trained by release 0.2.0."""

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.caches.rig_fitting import load_training_joints
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.splits.assignment import assign_splits_by_position
from ioi_lightning.data.splits.manifest import SplitManifest
from ioi_lightning.recordings.concat_source import ConcatSource


def recover_split_manifest(source: ConcatSource, data: DataSettings, rig: Rig) -> SplitManifest | None:
    """Return the positional split of ``source``, or None if it is not the data that the model was trained on.

    The mean of the training joints, which ``rig`` stores, serves as a checksum of the training episodes.
    """
    manifest = assign_splits_by_position(source, data)
    if data.is_simulated:
        return manifest
    clip_index = ClipIndex(source, manifest, data)
    if not clip_index.segments["train"]:
        return None
    actual_mean = load_training_joints(clip_index).mean(0)
    expected_mean = rig.fitted["joints"]["mean"]
    is_match = actual_mean.shape == expected_mean.shape and np.allclose(actual_mean, expected_mean, rtol=0, atol=1e-9)
    return manifest if is_match else None
