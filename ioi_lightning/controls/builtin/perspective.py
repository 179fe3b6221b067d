"""A render of the robot through the calibrated recording camera."""

import numpy as np

from ioi_lightning.controls.base import VideoControl
from ioi_lightning.render.camera import Calibration


class Perspective(VideoControl):
    """The robot's mesh, pixel-aligned with the recorded video."""

    name = "perspective"
    calibrated = True

    def __call__(self, joints: np.ndarray, camera: Calibration) -> np.ndarray:
        return self.rig.perspective(joints, camera, self.data.size, self.renderer).rgb

    def get_cache_dependencies(self) -> object:
        """Return the render backend. The workspace is omitted, so cached latents survive a change of the split."""
        return self.data.render.backend
