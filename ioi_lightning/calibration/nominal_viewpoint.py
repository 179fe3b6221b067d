"""Estimates a dataset's nominal camera with ``fit_camera``, taking the recorded joint values as true."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.evidence import Clip, gather
from ioi_lightning.calibration.fit import RefusedError, fit_camera
from ioi_lightning.calibration.viewpoint import Viewpoint
from ioi_lightning.render.camera import Camera
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.runtime.parallel import parallel_map

_TARGET_FRAME_COUNT = 1500
_MIN_CLIPS = 3
_MAX_CLIPS = 8


def estimate_nominal_viewpoint(
    embodiment: Embodiment, clip_loaders: Sequence[Callable[[], Clip]], size: tuple[int, int]
) -> Viewpoint:
    """Fit one camera to the first few clips. If that is rejected, fit each clip separately and average the cameras.

    Args:
        clip_loaders: Functions that each open an episode. One may be called more than once.
        size: The height and width of the frames for which the viewpoint will be used.

    Raises:
        RefusedError: If no fit passes validation.
    """
    first_clip = clip_loaders[0]()
    body = Body(embodiment, first_clip.joints.mean(0))

    def fit_clips(loaders: Sequence[Callable[[], Clip]]) -> Viewpoint:
        observations = gather([load() for load in loaders])
        return _convert_to_viewpoint(fit_camera(body, observations).estimate.camera, size)

    def try_fit_clip(loader: Callable[[], Clip]) -> Viewpoint | None:
        try:
            return fit_clips([loader])
        except RefusedError:
            return None

    clip_count = int(np.clip(_TARGET_FRAME_COUNT // len(first_clip.joints), _MIN_CLIPS, _MAX_CLIPS))
    try:
        return fit_clips(clip_loaders[:clip_count])
    except RefusedError:
        viewpoints = [viewpoint for viewpoint in parallel_map(try_fit_clip, clip_loaders[:_MAX_CLIPS]) if viewpoint]
        if not viewpoints:
            raise
    robot_center = embodiment.forward_kinematics(first_clip.joints)[..., :3, 3].mean((0, 1))
    return _average_viewpoints(viewpoints, robot_center)


def _convert_to_viewpoint(camera: Camera, size: tuple[int, int]) -> Viewpoint:
    fx = camera.focal_length[0] * size[1] / camera.size[1]
    fy = camera.focal_length[1] * size[0] / camera.size[0]
    return Viewpoint(camera.camera_from_world, fx / min(size), fy / fx)


def _average_viewpoints(viewpoints: Sequence[Viewpoint], center: np.ndarray) -> Viewpoint:
    """Return a viewpoint with the median intrinsics, the mean rotation, and the mean position of ``center`` in view."""
    focal = float(np.median([viewpoint.focal for viewpoint in viewpoints]))
    aspect = float(np.median([viewpoint.aspect for viewpoint in viewpoints]))
    zoomed = [viewpoint.apply_dolly_zoom(focal / viewpoint.focal, center) for viewpoint in viewpoints]
    poses = np.array([viewpoint.camera_from_world for viewpoint in zoomed])
    mean_pose = np.eye(4)
    mean_pose[:3, :3] = Rotation.from_matrix(poses[:, :3, :3]).mean().as_matrix()
    mean_pose[:3, 3] = (poses[:, :3] @ np.append(center, 1)).mean(0) - mean_pose[:3, :3] @ center
    return Viewpoint(mean_pose, focal, aspect)
