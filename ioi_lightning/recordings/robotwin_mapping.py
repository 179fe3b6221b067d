"""Builds the mapping of a RoboTwin embodiment from its config.yml."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scipy.spatial.transform import Rotation

from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError
from ioi_lightning.robot.urdf import Pose, RobotDescription, read_urdf

SIDES = ("left", "right")
FINGERTIP_OFFSET = 0.12
"""The distance in metres from an episode's ``endpose`` to the fingertips. It is the same for all robots."""
_ROBOT_NAME_PATTERN = re.compile(r"(?<![a-z])(aloha|franka|piper|arx|ur5)(?![a-z])")


class ArmConfig(NamedTuple):
    """The entries of a config.yml for one side."""

    urdf: Path
    is_dual_arm: bool
    """Whether the URDF contains both robot arms."""
    base_pose: Pose
    joint_names: list[str]
    finger_joints: list[tuple[str, float, float]]
    """The name, multiplier and offset of each."""
    gripper_range: list[float]
    """The finger positions for the gripper signal's values 0 and 1."""
    end_link: str | None
    """The link whose pose the episodes record."""
    fingertip_distance: float
    """From ``end_link``, in metres."""


def infer_robot_name(directory: Path) -> str | None:
    """Return the robot that the last four components of ``directory`` name, as in ``piper_clean_50/data``."""
    for name in reversed(directory.absolute().parts[-4:]):
        if match := _ROBOT_NAME_PATTERN.search(name.lower()):
            return match[1]
    return None


def read_arm_config(file: Path, index: int) -> ArmConfig:
    """Read the entries for ``SIDES[index]`` from the config.yml ``file``."""
    config = read_yaml(file)
    try:
        gripper = config["gripper_name"][index]
        x, y, z, *quaternion = config["robot_pose"][: index + 1][-1]  # Both sides may share one pose.
        return ArmConfig(
            urdf=(file.parent / config["urdf_path"]).absolute(),
            is_dual_arm=config["dual_arm"],
            base_pose=(x, y, z, *Rotation.from_quat(quaternion, scalar_first=True).as_euler("xyz").tolist()),
            joint_names=config["arm_joints_name"][index],
            finger_joints=[(gripper["base"], 1.0, 0.0), *(gripper.get("mimic") or [])],
            gripper_range=config["gripper_scale"],
            end_link=config.get("move_group", [None, None])[index],
            fingertip_distance=float(config.get("gripper_bias", FINGERTIP_OFFSET)),
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not a complete RoboTwin embodiment config ({error!r}). Restore it.") from None


def build_robotwin_mapping(directories: Sequence[Path], distance: float | None) -> dict[str, Any]:
    """Return the keys ``robot``, ``actions`` and ``draw`` of a mapping.

    Args:
        directories: One embodiment directory, or one for the left side and one for the right.
        distance: The distance along x between the bases of single arms, in metres.
    """
    mapping: dict[str, list[Any]] = {"robot": [], "actions": [], "draw": []}
    for index, (side, directory) in enumerate(zip(SIDES, (directories[0], directories[-1]))):
        arm = read_arm_config(directory / "config.yml", index)
        prefix = "" if arm.is_dual_arm else f"{side}_"
        x, y, z, *rpy = arm.base_pose
        if not arm.is_dual_arm:
            if not isinstance(distance, int | float):
                raise InputError(
                    f"{directory / 'config.yml'} describes one arm, which RoboTwin loads twice. Write a mapping file "
                    f"with the lines 'robotwin: {directory.absolute()}' and 'distance: 0.6', using the distance from "
                    "the task's config."
                )
            x += (index - 0.5) * distance
        if not arm.is_dual_arm or index == 0:
            mapping["robot"].append({"urdf": str(arm.urdf), "prefix": prefix, "xyz": [x, y, z], "rpy": rpy})
        joint_names = [prefix + name for name in arm.joint_names]
        mapping["actions"].append({"read": f"{side}_arm", "joints": joint_names, "units": "radians"})
        # RoboTwin's gripper range exceeds the joint limits to produce a grasping force, so the values are clamped.
        gripper_action = {"read": f"{side}_gripper", "span": [0, 1], "onto": arm.gripper_range, "clamp": True}
        for name, multiplier, offset in arm.finger_joints:
            mapping["actions"].append(gripper_action | {"joints": prefix + name, "scale": multiplier, "offset": offset})
        mapping["draw"] += [prefix + link for link in _find_arm_links(read_urdf(arm.urdf), arm)]
    return mapping


def _find_arm_links(description: RobotDescription, arm: ArmConfig) -> list[str]:
    """Return the links from the base of ``arm`` to its fingers, which excludes the chassis and the cameras."""
    base_joint = arm.joint_names[0]
    finger_joints = {name for name, *_ in arm.finger_joints}
    links = []
    for link in description.links:
        path = description.get_joint_path(link)
        joint_names = [joint.name for joint in path]
        if base_joint in joint_names and finger_joints.intersection(joint_names):
            for joint in path[joint_names.index(base_joint) :]:
                links += [joint.parent, joint.child]
    return list(dict.fromkeys(links))
