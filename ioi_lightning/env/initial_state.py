"""The initial state of a rollout or of an environment's episode."""

from typing import NamedTuple

import numpy as np

from ioi_lightning.render.camera import Calibration


class InitialState(NamedTuple):
    """The history frames from which generation starts, with their joints, camera and text."""

    frames: np.ndarray
    """(history, H, W, 3) uint8 RGB."""
    joints: np.ndarray
    """(history, J) absolute values, in the order of the model's ``rig.embodiment.joint_names``."""
    calibration: Calibration | None = None
    """The recording camera. It is required if a control is ``calibrated``."""
    prompt: str | None = None
    """The text prompt. Defaults to the prompt that training would have used for ``instruction``."""
    seed: int = 0
    """Seeds the sampling noise."""
    task: str = ""
    instruction: str = ""
