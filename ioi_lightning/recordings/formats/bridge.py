"""Reader for Bridge and RT-1 in IRASim's layout: annotation/<split>/<id>.json, with the end-effector pose ``state``."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.formats._annotations import parse_array, read_annotations

RANK = -1


def read(path: Path) -> Recording | None:
    """Return the Bridge or RT-1 episodes under ``path``, or None if it has another format."""
    dataset = read_annotations(path, "state", _parse_signals, "bridge")
    if dataset is None:
        return None
    return Recording("bridge", dataset.episodes, notes=dataset.notes, unreadable=dataset.unreadable)


def _parse_signals(annotation: dict[str, Any], file: Path) -> dict[str, np.ndarray]:
    """Return every numeric array that has one row per frame."""
    signals = {"state": parse_array(annotation, "state", file)}
    length = len(signals["state"])
    for key in annotation:
        with suppress(InputError):
            values = parse_array(annotation, key, file)
            if key == "action" and len(values) == length - 1:  # No action follows the last frame.
                values = np.concatenate([values, values[-1:]])
            if len(values) == length:
                signals[key] = values
    return signals
