"""Reader for DROID in Ctrl-World's layout: annotation/<split>/<id>.json and videos/<split>/<id>/<camera>.mp4."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.formats._annotations import parse_array, read_annotations

RANK = -2
_POSE_KEY = "observation.state.cartesian_position"
_GRIPPER_KEY = "observation.state.gripper_position"
_JOINTS_KEY = "observation.state.joint_position"
_ROW_STRIDES = (3, 1, 2, 4, 5, 6)
"""The supported numbers of rows per frame, in order of preference."""


def read(path: Path) -> Recording | None:
    """Return the DROID episodes under ``path``, or None if it has another format."""
    dataset = read_annotations(path, "states", _parse_signals, "droid")
    if dataset is None:
        return None
    mapping = "droid" if _JOINTS_KEY in dataset.common_signals else "droid_cartesian"
    episodes = [replace(episode, hands=(_POSE_KEY,)) for episode in dataset.episodes]
    return Recording("droid", episodes, mapping, notes=dataset.notes, unreadable=dataset.unreadable)


def _parse_signals(annotation: dict[str, Any], file: Path) -> dict[str, np.ndarray]:
    """Return ``states`` and ``joints``, and the "observation.state.*" and "action.*" arrays at the frame rate."""
    states = parse_array(annotation, "states", file)
    signals = {_POSE_KEY: states[:, :6], _GRIPPER_KEY: states[:, 6:]}
    if annotation.get("joints"):
        signals[_JOINTS_KEY] = parse_array(annotation, "joints", file)[:, :7]
    for key in annotation:
        if not key.startswith(("observation.state.", "action.")) or not annotation[key]:
            continue
        values = parse_array(annotation, key, file)
        stride = next((stride for stride in _ROW_STRIDES if len(values[::stride]) == len(states)), None)
        if stride is None:
            raise InputError(
                f"{file}: the {len(values)} rows of {key} cannot be aligned with its {len(states)} frames. "
                "Store 1 to 6 rows per frame."
            )
        signals[key] = values[::stride]
    return signals
