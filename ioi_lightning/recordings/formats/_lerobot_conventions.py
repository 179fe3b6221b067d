"""Recognizes LeRobot copies of DROID, LIBERO and RoboTwin by their columns, and reads recorded camera matrices."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.signal_aliases import find_state_key, resolve_alias

_DROID_POSE_KEY = "observation.state.cartesian_position"
_DROID_JOINTS_KEY = "observation.state.joint_position"
_DROID_GRIPPER_KEY = "observation.state.gripper_position"
_LIBERO_SCENE_CAMERAS = ("image", "agentview_rgb", "agentview_image", "agentview")
_BIMANUAL_SCENE_CAMERAS = ("cam_head", "head_camera", "cam_high")

Signals = Mapping[str, np.ndarray]


class Convention(NamedTuple):
    """What a dataset's columns imply."""

    mapping: str | None = None
    hands: tuple[str, ...] = ()
    """See ``Episode.hands``."""
    scene_cameras: tuple[str, ...] = ()
    """The last components of the conventional names of the scene camera."""


def infer_convention(signals: Signals, robot_type: str) -> Convention:
    """Identify a dataset from the ``signals`` of one episode, and the lowercase ``robot_type`` of its metadata."""
    if _DROID_POSE_KEY in signals and _DROID_GRIPPER_KEY in signals and robot_type in ("panda", "franka"):
        has_joints = _DROID_JOINTS_KEY in signals and signals[_DROID_JOINTS_KEY].shape[1] == 7
        return Convention("droid" if has_joints else "droid_cartesian", (_DROID_POSE_KEY,))
    state_key = find_state_key(signals)
    if state_key and _is_libero_state(signals[state_key]):
        if resolve_alias(signals, "obs/joint_states") and resolve_alias(signals, "obs/gripper_states"):
            return Convention("libero", (state_key,), _LIBERO_SCENE_CAMERAS)
        return Convention("libero_cartesian", (), _LIBERO_SCENE_CAMERAS)
    return Convention(scene_cameras=_BIMANUAL_SCENE_CAMERAS if resolve_alias(signals, "left_arm") else ())


def _is_libero_state(state: np.ndarray) -> bool:
    """Return whether ``state`` starts with a downward axis-angle pose and two open fingers of opposite signs."""
    if state.shape[1] != 8:
        return False
    first_row = state[0]
    is_pointing_down = np.linalg.norm(np.abs(first_row[3:6]) - (np.pi, 0, 0)) < 1
    return bool(is_pointing_down and 0.01 < first_row[6] < 0.045 and abs(first_row[6] + first_row[7]) < 0.005)


def find_calibration_keys(signals: Signals, camera_key: str) -> tuple[str, str] | None:
    """Return the keys of the camera's intrinsic and extrinsic matrices, if ``signals`` has both."""
    prefix = f"calibration.{camera_key.rpartition('.')[2]}"
    keys = f"{prefix}.intrinsic_matrix", f"{prefix}.extrinsic_matrix"
    return keys if all(key in signals for key in keys) else None


def read_calibration(read_signals: Callable[[], Signals], keys: tuple[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the intrinsics (T, 3, 3) and ``camera_from_world`` (T, 4, 4) in the signals ``keys``."""
    signals = read_signals()
    intrinsics, extrinsics = (signals.get(key, np.empty((0, 0))) for key in keys)
    if intrinsics.shape[1] != 9 or extrinsics.shape[1] not in (12, 16) or not np.isfinite(intrinsics).all():
        raise InputError(f"{' and '.join(keys)} are not valid camera matrices. Add a calibration to the mapping.")
    last_row = np.broadcast_to((0.0, 0.0, 0.0, 1.0), (len(extrinsics), 4))
    return intrinsics.reshape(-1, 3, 3), np.hstack([extrinsics[:, :12], last_row]).reshape(-1, 4, 4)
