"""A render of the robot through one camera that is estimated from the training videos."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np

from ioi_lightning.calibration.viewpoint import Viewpoint
from ioi_lightning.controls.base import VideoControl
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays
from ioi_lightning.errors import InputError
from ioi_lightning.render.camera import Calibration


class UsualView(VideoControl):
    """The robot from the nominal viewpoint of the training episodes. The dataset's calibration is never read."""

    name = "usual_view"
    fits_camera = True

    def fit(self, examples: Sequence[Episode]) -> Arrays:
        """Estimate the nominal viewpoint, and return its fields."""
        from ioi_lightning.calibration.evidence import Clip
        from ioi_lightning.calibration.fit import RefusedError
        from ioi_lightning.calibration.nominal_viewpoint import estimate_nominal_viewpoint

        def load_clip(index: int) -> Clip:
            episode = examples[index]
            frames = episode.read_high_resolution() if episode.read_high_resolution else episode.frames
            joints = episode.read_measured_joints() if episode.read_measured_joints else episode.joints
            return Clip(frames, joints)

        order = np.random.default_rng(0).permutation(len(examples)).tolist()
        clip_loaders = [partial(load_clip, index) for index in order]
        try:
            return asdict(estimate_nominal_viewpoint(self.rig.embodiment, clip_loaders, self.data.size))
        except RefusedError as error:
            raise InputError(
                f"The camera cannot be inferred from the training episodes of {self.data.name}: {error}. If the "
                "joints' signs or offsets may be wrong, correct them with 'ioi calibrate'. Otherwise omit this arm."
            ) from None

    @property
    def fitted_viewpoint(self) -> Viewpoint:
        """The viewpoint that ``fit`` estimated."""
        return Viewpoint(**self.fitted)  # type: ignore[arg-type]

    def get_calibration(self, viewpoint: Viewpoint) -> Calibration:
        """Return ``viewpoint`` as the calibration of one fixed camera at ``data.size``."""
        camera = viewpoint.to_camera(self.data.size)
        return Calibration(camera.intrinsics[None, None], camera.camera_from_world[None, None])

    def __call__(self, joints: np.ndarray, camera: Calibration | None) -> np.ndarray:
        camera = camera or self.get_calibration(self.fitted_viewpoint)
        return self.rig.perspective(joints, camera, self.data.size, self.renderer).rgb
