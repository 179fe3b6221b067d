"""Provides each episode's camera matrices, from the mapping or the recording, and checks them against the frames."""

from collections.abc import Sequence

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.calibration_coverage import is_rigid_transform
from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.fingerprint import Keyframes
from ioi_lightning.recordings.mapping import FixedCamera, Mapping
from ioi_lightning.robot.embodiment import Embodiment

_MAX_ASPECT_RATIO_ERROR = 0.01
_MAX_CENTER_OFFSET = 0.45
"""The largest distance of the principal point from the frame's centre, as a fraction of the width or the height."""
_MAX_DIAGONAL_OFFSET = 0.15
"""The same limit for an offset along the frame's diagonal, which results from resizing."""
_VIEW_MARGIN = 0.25
"""The fraction of the frame by which it is extended on each side, because only the links' origins are projected."""
_MAX_MOUNT_DISTANCE = 0.25
"""A camera within this many metres of a link may be mounted on it, and then need not see any link's origin."""


class CalibrationMismatchError(InputError):
    """A calibration does not fit the frames or the robot."""


class CameraCalibrations:
    """The calibrations of the selected ``cameras`` of ``recording``, whose path or hub id is ``name``."""

    def __init__(self, recording: Recording, mapping: Mapping, name: str, cameras: Sequence[str]) -> None:
        self._mapping = mapping
        self._name = name
        self._keys = {}
        errors = []
        for key in mapping.calibration:
            try:
                self._keys[recording.resolve_camera_name(key, name)] = key
            except InputError as error:
                errors.append(error)
        # An unknown key may belong to another recording, so it is an error only if a selected camera has no key.
        if errors and any(camera not in self._keys for camera in cameras):
            raise errors[0]

    def get_fixed_camera(self, camera: str, episode: Episode) -> FixedCamera | None:
        """Return the mapping's calibration for ``episode``, if it has one."""
        key = self._keys.get(camera)
        return self._mapping.get_fixed_camera(key, episode.id, self._name) if key else None

    def read_matrices(self, camera: str, episode: Episode, frame_size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the intrinsics (T, 3, 3) for frames of ``frame_size`` (H, W), and ``camera_from_world`` (T, 4, 4)."""
        if fixed_camera := self.get_fixed_camera(camera, episode):
            fx, fy, cx, cy = resize_camera(fixed_camera, frame_size).intrinsics
            intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
            extrinsics = np.array([*fixed_camera.camera_from_world[:3], (0, 0, 0, 1)])
        else:
            read_calibration = episode.cameras[camera].calibration
            assert read_calibration is not None
            intrinsics, extrinsics = read_calibration()
        if not is_rigid_transform(extrinsics):
            raise InputError(
                f"{episode.file}: the extrinsics of camera {camera} contain no rotation matrix. Check the calibration."
            )
        if not (fixed_camera and fixed_camera.size):
            _check_principal_point(intrinsics, frame_size, is_fitted=bool(self._mapping.fitted_on.robot))
        return np.broadcast_to(intrinsics, (episode.length, 3, 3)), np.broadcast_to(extrinsics, (episode.length, 4, 4))

    def check_episode(
        self, camera: str, episode: Episode, frame_size: Sequence[int], embodiment: Embodiment, keyframes: Keyframes
    ) -> None:
        """Raise ``CalibrationMismatchError`` unless the calibration fits the frames and shows the robot in one."""
        intrinsics, extrinsics = (rows[:: keyframes.stride] for rows in self.read_matrices(camera, episode, frame_size))
        link_origins = embodiment.forward_kinematics(keyframes.joints.astype(float))[..., 3]  # (T, links, 4)
        points = link_origins @ extrinsics[:, :3].mT
        pixels = points @ intrinsics.mT
        depths = pixels[..., 2:]
        offsets = np.abs(pixels[..., :2] / frame_size[::-1] - depths / 2)
        is_visible = (offsets < (0.5 + _VIEW_MARGIN) * depths).all(-1)
        if not is_visible.any() and np.linalg.norm(points, axis=-1).min() > _MAX_MOUNT_DISTANCE:
            raise CalibrationMismatchError(
                "it puts the robot outside the frames. The extrinsics must be camera_from_world in metres, with x "
                "right, y down and z forward."
            )


def resize_camera(camera: FixedCamera, frame_size: Sequence[int]) -> FixedCamera:
    """Return ``camera`` for frames of ``frame_size`` (H, W), which must have the aspect ratio of ``camera.size``."""
    if camera.size is None or camera.size == tuple(frame_size):
        return camera
    scale_y, scale_x = np.divide(frame_size, camera.size)
    if abs(scale_x / scale_y - 1) > _MAX_ASPECT_RATIO_ERROR:
        raise CalibrationMismatchError(
            f"it is for frames of {_format_size(camera.size)}, but these have {_format_size(frame_size)}, so they "
            "were cropped, padded or stretched. Convert 'intrinsics' and 'size' to these frames."
        )
    intrinsics = np.multiply(camera.intrinsics, (scale_x, scale_y, scale_x, scale_y))
    return camera.replace(intrinsics=intrinsics.tolist(), size=frame_size)


def _check_principal_point(intrinsics: np.ndarray, frame_size: Sequence[int], is_fitted: bool) -> None:
    """Detect intrinsics for another frame size. Those that ``ioi calibrate`` fitted can be far from the centre."""
    principal_point = intrinsics.reshape(-1, 3, 3)[0, :2, 2]
    offsets = principal_point / frame_size[::-1] - 0.5
    is_diagonal = max(offsets.min(), -offsets.max()) > _MAX_DIAGONAL_OFFSET
    if np.abs(offsets).max() <= _MAX_CENTER_OFFSET and (is_fitted or not is_diagonal):
        return
    position = "outside" if np.abs(offsets).max() >= 0.5 else "far from the centre of"
    raise CalibrationMismatchError(
        f"its principal point ({principal_point[0]:.4g}, {principal_point[1]:.4g}) lies {position} frames of "
        f"{_format_size(frame_size)}, so it is for another frame size. In the mapping's calibration, state that size "
        "next to 'intrinsics', as 'size: [height, width]'."
    )


def _format_size(size: Sequence[int]) -> str:
    return f"height {size[0]} and width {size[1]}"
