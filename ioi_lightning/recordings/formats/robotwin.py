"""Reader for RoboTwin 2.0: one HDF5 file per episode, in the 2025 layout or the 2026 (XPolicyLab) layout.

Both provide the signals ``<side>_arm`` and ``<side>_gripper``, which are drive targets, and ``<side>_endpose`` if it
is stored.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode, Footage, Recording, to_signal_array
from ioi_lightning.recordings.formats import _hdf5
from ioi_lightning.recordings.formats._coercion import to_dict, to_positive_float, to_string, try_parse_json
from ioi_lightning.recordings.formats._files import episode_id
from ioi_lightning.recordings.robotwin_mapping import SIDES, infer_robot_name
from ioi_lightning.runtime.files import read_json

TASKS = tuple(read_yaml(Path(__file__).with_name("robotwin_tasks.yaml"))["tasks"])
_PHYSICS_RATE_HZ = 250
_HEAD_CAMERA_NAMES = ("head_camera", "cam_head")


class _Layout(NamedTuple):
    """The HDF5 keys of one version of the format."""

    signal_keys: dict[str, str]
    """Templates, in which ``{}`` is "left" or "right"."""
    camera_group: str
    camera_names: tuple[str, ...]
    """Corresponding cameras have the same index in each layout."""
    frames_key: str
    intrinsics_key: str
    extrinsics_keys: tuple[str, ...]


_LAYOUT_2025 = _Layout(
    {"arm": "joint_action/{}_arm", "gripper": "joint_action/{}_gripper", "endpose": "endpose/{}_endpose"},
    camera_group="observation",
    camera_names=("head_camera", "left_camera", "right_camera", "front_camera"),
    frames_key="rgb",
    intrinsics_key="intrinsic_cv",
    extrinsics_keys=("extrinsic_cv",),
)
_LAYOUT_2026 = _Layout(
    {"arm": "state/{}_arm_joint_states", "gripper": "state/{}_ee_joint_states", "endpose": "state/{}_ee_poses"},
    camera_group="vision",
    camera_names=("cam_head", "cam_left_wrist", "cam_right_wrist", "cam_third_view"),
    frames_key="colors",
    intrinsics_key="intrinsic_matrix",
    extrinsics_keys=("extrinsics_matrix", "extrinsic_matrix"),
)


def read(path: Path) -> Recording | None:
    """Return the RoboTwin episodes under ``path``, or None if it has another format."""
    episodes: list[Episode] = []
    notes: list[str] = []
    aliases: dict[str, str] = {}

    def add_file(file: Path, root: Any) -> None:
        layout = _detect_layout(root)
        assert layout is not None
        if not aliases:  # All episodes use the camera names of the first episode's layout.
            other_layout = _LAYOUT_2026 if layout is _LAYOUT_2025 else _LAYOUT_2025
            aliases.update(zip(other_layout.camera_names, layout.camera_names))
        episode = _make_episode(root, layout, file, episode_id(file, path))
        cameras = {aliases.get(name, name): footage for name, footage in episode.cameras.items()}
        episodes.append(replace(episode, cameras=cameras))

    unreadable = _hdf5.read_matching_files(path, _detect_layout, add_file, notes)
    if not episodes:
        return Recording("robotwin", [], unreadable=unreadable) if unreadable else None
    return Recording(
        "robotwin",
        episodes,
        _find_embodiment_directory(episodes),
        notes=notes,
        aliases=aliases,
        scene_cameras=_HEAD_CAMERA_NAMES,
        unreadable=unreadable,
    )


def _detect_layout(root: Any) -> _Layout | None:
    if "joint_action" in root:
        return _LAYOUT_2025
    if "state" in root and "vision" in root:
        return _LAYOUT_2026
    return None


def _find_embodiment_directory(episodes: list[Episode]) -> str | None:
    """Return the ALOHA assets above the data, if its directory names imply ALOHA. The files do not name the robot."""
    if any(infer_robot_name(episode.file.parent) != "aloha" for episode in episodes):
        return None
    candidates = [parent / "assets/embodiments/aloha-agilex" for parent in episodes[0].file.absolute().parents]
    return next((str(directory) for directory in candidates if directory.is_dir()), None)


def _make_episode(root: Any, layout: _Layout, file: Path, name: str) -> Episode:
    length = len(_hdf5.find_datasets(root)[layout.signal_keys["arm"].format("left")])
    # Despite its key, this is the number of physics steps per row.
    steps_per_row = to_positive_float(_hdf5.read_value(root, "additional_info/frequency"))
    return Episode(
        name,
        length,
        file,
        partial(_read_signals, file, layout),
        _make_cameras(root, layout, file, length),
        task=_infer_task(file),
        instruction=_read_instruction(root, file),
        fps=_PHYSICS_RATE_HZ / steps_per_row if steps_per_row else None,
        hands=tuple(f"{side}_{suffix}" for side in SIDES for suffix in ("endpose", "fingertips")),
    )


def _infer_task(file: Path) -> str:
    """Return the nearest parent directory that is a known task, or else <task> in <task>/<config>/data/<file>."""
    parent_names = [parent.name for parent in file.absolute().parents]
    default = parent_names[2] if len(parent_names) > 2 else ""
    return next((name for name in parent_names if name in TASKS), default)


def _make_cameras(root: Any, layout: _Layout, file: Path, length: int) -> dict[str, Footage]:
    cameras = {}
    groups = _hdf5.get_members(root[layout.camera_group])
    for name in sorted(groups, key=lambda name: "head" not in name):
        datasets = _hdf5.find_datasets(groups[name])
        if layout.frames_key not in datasets:
            continue
        footage = _hdf5.make_footage(file, datasets[layout.frames_key], length, is_bgr=True)
        intrinsics = datasets.get(layout.intrinsics_key)
        extrinsics = next((datasets[key] for key in layout.extrinsics_keys if key in datasets), None)
        if intrinsics is not None and extrinsics is not None:
            read_calibration = partial(_read_calibration, file, intrinsics.name, extrinsics.name, layout)
            footage = replace(footage, calibration=read_calibration)
        cameras[name] = footage
    if "third_view_rgb" in root:
        cameras["third_view"] = _hdf5.make_footage(file, root["third_view_rgb"], length, is_bgr=True)
    return cameras


def _read_instruction(root: Any, file: Path) -> str:
    """Return the first instruction in the HDF5 file, as an array or a JSON string, or else in its JSON sidecar."""
    if text := to_string([_hdf5.read_value(root, key) for key in ("instruction", "instructions")]):
        return to_string(try_parse_json(text))
    for directory_name in ("instructions", "instruction"):
        sidecar_file = file.parent.parent / directory_name / f"{file.stem}.json"
        if sidecar_file.is_file() and sidecar_file.stat().st_size:
            instructions = read_json(sidecar_file)
            return to_string([to_dict(instructions).get("seen"), instructions])
    return ""


def _read_signals(file: Path, layout: _Layout) -> dict[str, np.ndarray]:
    signals = {}
    with _hdf5.open_hdf5(file) as root:
        datasets = {
            key: dataset
            for key, dataset in _hdf5.find_datasets(root).items()
            if dataset.size and _hdf5.is_signal(dataset)
        }
        for side in SIDES:
            for suffix, template in layout.signal_keys.items():
                if (key := template.format(side)) in datasets:
                    signals[f"{side}_{suffix}"] = to_signal_array(datasets[key][:])
        # Early releases have one dataset with x, y, z, roll, pitch, yaw and the gripper for each robot arm.
        legacy_poses = datasets.get("endpose")
        if legacy_poses is not None and legacy_poses.shape[1:] == (14,):
            signals["left_fingertips"] = to_signal_array(legacy_poses[:, :6])
            signals["right_fingertips"] = to_signal_array(legacy_poses[:, 7:13])
    return signals


def _read_calibration(
    file: Path, intrinsics_key: str, extrinsics_key: str, layout: _Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Return the intrinsics (..., 3, 3) and ``camera_from_world`` (..., 4, 4) in OpenCV's axes."""
    with _hdf5.open_hdf5(file) as root:
        intrinsics = np.asarray(root[intrinsics_key], float)
        extrinsics = np.asarray(root[extrinsics_key], float)
    if intrinsics.shape[-2:] != (3, 3) or extrinsics.shape[-2:] not in ((3, 4), (4, 4)) or not extrinsics.any():
        raise InputError(
            f"{file}: {extrinsics_key} and {intrinsics_key} are not valid camera matrices. "
            "Add a calibration to the mapping."
        )
    if layout is _LAYOUT_2026 and extrinsics.shape[-2] == 4:  # Despite its key, this is world_from_camera in OpenGL.
        return intrinsics, np.linalg.inv(extrinsics * (1, -1, -1, 1))
    last_row = np.broadcast_to((0.0, 0.0, 0.0, 1.0), (*extrinsics.shape[:-2], 1, 4))
    return intrinsics, np.concatenate([extrinsics[..., :3, :], last_row], -2)
