"""The paper's orthographic renders of the workspace, from the front, the side and the top."""

import numpy as np

from ioi_lightning.controls.base import Control, VideoControl


class Triview(VideoControl):
    """One orthographic video for each of ``data.render.views``. It needs no camera calibration."""

    name = "triview"
    render_settings = ("backend", "views")

    def __call__(self, joints: np.ndarray, camera: None) -> np.ndarray:
        (view,) = self.data.render.views
        return self.rig.view(view, joints, self.data.size, self.renderer)

    def get_parts(self) -> dict[str, Control]:
        """Return a single-view instance for each view."""
        parts: dict[str, Control] = {}
        for view in self.data.render.views:
            render = self.data.render.replace(views=[view])
            parts[view] = type(self)(self.rig, self.data.replace(render=render))
        return parts
