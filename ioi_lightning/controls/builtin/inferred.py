"""A render of the robot through a camera that is estimated from each clip's history frames."""

import numpy as np

from ioi_lightning.calibration.viewpoint import refine_viewpoint
from ioi_lightning.render.camera import Calibration

from .usual_view import UsualView


class Inferred(UsualView):
    """Refines the camera of ``usual_view`` for each clip or rollout."""

    name = "inferred"
    infers_camera = True

    def infer_camera(self, frames: np.ndarray, joints: np.ndarray) -> Calibration:
        """Align the robot's render with ``frames`` (T, H, W, 3), starting from the fitted viewpoint."""
        poses = self.rig.embodiment.forward_kinematics(joints)
        viewpoint = refine_viewpoint(self.rig.mesh, poses, frames, self.fitted_viewpoint)
        return self.get_calibration(viewpoint)
