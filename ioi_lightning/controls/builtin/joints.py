"""The joint values as a vector control."""

import numpy as np

from ioi_lightning.controls.base import VectorControl


class Joints(VectorControl):
    """The absolute joint values (T, J)."""

    name = "joints"

    def __call__(self, joints: np.ndarray, camera: None) -> np.ndarray:
        return joints
