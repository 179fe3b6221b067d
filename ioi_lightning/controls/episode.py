"""The episode record that ``Control.fit``, ``Conditioner.study`` and ``make_batch`` take."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ioi_lightning.render.camera import Calibration

if TYPE_CHECKING:
    from torch import Tensor


class Episode(NamedTuple):
    """An episode at the model's frame size and frame rate. Index k of every array belongs to frame k."""

    frames: np.ndarray
    """(T, H, W, 3) uint8. It may be memory-mapped."""
    joints: np.ndarray
    """(T, J) absolute values in radians and metres, in the order of ``rig.embodiment.joint_names``."""
    camera: Calibration | None = None
    """The recording camera. ``Control.fit`` receives it only if the control is ``calibrated``."""
    read_high_resolution: Callable[[], Iterable[np.ndarray]] | None = None
    """For ``Control.fit``: reads the frames again, at 320 pixels along the longer side and the recorded aspect."""
    vectors: Tensor | None = None
    """For ``Conditioner.study``: (T, ``spec.vectors``) standardized vector controls."""
    instruction: str = ""
    """For ``make_batch``: the task's description, from which the prompt is derived."""
    read_measured_joints: Callable[[], np.ndarray] | None = None
    """For ``Control.fit`` under ``data.commanded``: reads the joints (T, J) that the frames show."""
