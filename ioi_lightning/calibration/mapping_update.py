"""Writes the results of a calibration into a mapping, and serializes it."""

import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.camera_fitter import CameraResult
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.parameters import RobotCorrection
from ioi_lightning.recordings.mapping import Action, CameraStation, FixedCamera, Mapping, MovedCamera, RobotPart
from ioi_lightning.robot.bundled import find_urdf, get_bundled_name

_FITTED_ON_COMMENT = (
    "# The episodes that ioi calibrate used. Tables need this record to keep them out of the test split.\n"
)


def apply_correction(mapping: Mapping, parameters: FreeParameters, correction: RobotCorrection) -> Mapping:
    """Return ``mapping`` with ``correction`` folded into its actions and base poses."""
    body = parameters.body
    intercepts = body.pivot + correction.offset - correction.gain * body.pivot
    affine_maps = dict(zip(body.embodiment.joint_names, zip(correction.gain, intercepts)))
    parts = list(mapping.robot)
    for index, pose_vector in zip(parameters.movable_parts, correction.bases):
        parts[index] = _move_part(parts[index], pose_vector)
    actions = [_correct_action(action, affine_maps, correction.lag) for action in mapping.actions]
    return mapping.replace(robot=parts, actions=actions)


def _correct_action(action: Action, affine_maps: dict[str, tuple[float, float]], lag: float) -> Action:
    content = action.model_dump(exclude_defaults=True) | {"lag": _round(action.lag + lag, 2)}
    if action.joints:
        gains, intercepts = np.transpose([affine_maps[name] for name in action.joints])
        content["scale"] = _round_changed(gains * action.scale, action.scale)
        content["offset"] = _round_changed(gains * action.offset + intercepts, action.offset)
    return Action.model_validate(content)


def _round_changed(new: np.ndarray, old: tuple[float, ...]) -> Sequence[float]:
    """Round ``new`` to 6 significant digits, but keep the exact ``old`` values where they are unchanged."""
    is_unchanged = np.isclose(new, old, rtol=0, atol=1e-9)
    if is_unchanged.all():
        return old
    return np.where(is_unchanged, old, [float(f"{value:.6g}") for value in new]).tolist()


def _move_part(part: RobotPart, pose_vector: np.ndarray) -> RobotPart:
    if np.allclose(pose_vector, 0):
        return part
    rotation = Rotation.from_rotvec(pose_vector[:3]) * Rotation.from_euler("xyz", part.rpy)
    return part.replace(xyz=_round(part.xyz + pose_vector[3:], 5), rpy=_round(rotation.as_euler("xyz"), 5))


def _round(values: Any, decimals: int) -> Any:
    return (np.round(values, decimals) + 0.0).tolist()  # adding 0.0 converts -0.0 to 0.0


def build_calibration_entry(result: CameraResult) -> FixedCamera | MovedCamera:
    """Return the camera's entry in a mapping's ``calibration``. It is fixed only if one pose fits every episode."""
    if len(result.accepted) == 1 and not result.rejected:
        return result.accepted[0].camera
    stations = []
    for station in result.accepted:
        ids_by_recording = defaultdict(list)
        for source in station.episodes:
            ids_by_recording[source.recording_name].append(source.episode.id)
        for name, episode_ids in ids_by_recording.items():
            stations.append(CameraStation(recording=name, episodes=tuple(episode_ids), **dict(station.camera)))
    return MovedCamera(stations=tuple(stations))


def format_mapping(mapping: Mapping, file: Path) -> str:
    """Return ``mapping`` as YAML, with paths that are valid if it is saved as ``file``."""
    parts = [part.replace(urdf=_format_urdf_path(Path(part.urdf), file.parent)) for part in mapping.robot]
    content = mapping.replace(robot=parts).model_dump(mode="json", exclude_defaults=True)
    if content["robot"] == [{"urdf": parts[0].urdf}]:
        content["robot"] = parts[0].urdf
    fitted_on = content.pop("fitted_on", None)
    text = _dump_yaml(content, line_width=120)
    if fitted_on:
        text += _FITTED_ON_COMMENT + _dump_yaml({"fitted_on": fitted_on}, line_width=sys.maxsize)
    return text


def _dump_yaml(content: dict[str, Any], line_width: int) -> str:
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=line_width)


def _format_urdf_path(urdf: Path, directory: Path) -> str:
    """Return ``urdf`` relative to ``directory`` if they share a top-level directory, so that both can be moved."""
    if name := get_bundled_name(urdf):
        return name
    # A symbolic link to a URDF is not resolved, because meshes are searched for beside the link.
    urdf = urdf.parent.resolve() / urdf.name
    directory = directory.resolve()
    if urdf.parts[:2] != directory.parts[:2]:
        return str(urdf)
    relative = os.path.relpath(urdf, directory)
    return relative if find_urdf(relative, directory) == directory / relative else f"./{relative}"
