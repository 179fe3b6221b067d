"""The robot's depth map from the calibrated camera."""

from itertools import product

import numpy as np

from ioi_lightning.controls.base import VideoControl
from ioi_lightning.render.camera import Calibration, Camera
from ioi_lightning.render.depth import render_depth

_FAR_BRIGHTNESS = 40
"""Above zero, so that the far parts of the robot are distinct from the background."""


class Depth(VideoControl):
    """Depth as brightness on black, from white at the workspace's nearest corner to dark grey at its farthest."""

    name = "depth"
    calibrated = True

    def __call__(self, joints: np.ndarray, camera: Calibration) -> np.ndarray:
        poses = self.rig.embodiment.forward_kinematics(joints)
        tiles = [self._render_brightness(poses, tile_camera) for tile_camera in camera.cameras(self.data.size)]
        grayscale = np.concatenate(tiles, 2).round().astype(np.uint8)
        return grayscale[..., None].repeat(3, -1)

    def _render_brightness(self, poses: np.ndarray, camera: Camera) -> np.ndarray:
        corners = np.array(list(product(*self.rig.workspace.T, [1.0])))  # 8 4, homogeneous
        corner_depths = camera.camera_from_world[:, 2] @ corners.T  # T 8
        near = corner_depths.min(1).clip(0)[:, None, None]
        far = corner_depths.max(1)[:, None, None]
        depth = render_depth(self.renderer, self.rig.mesh, poses, camera)
        proximity = ((far - depth) / (far - near)).clip(0, 1)
        return np.where(np.isfinite(depth), _FAR_BRIGHTNESS + (255 - _FAR_BRIGHTNESS) * proximity, 0)
