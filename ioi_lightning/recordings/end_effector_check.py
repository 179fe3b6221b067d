"""Validates a mapping by comparing its forward kinematics with the recorded end-effector positions."""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.faults import MappingMismatchError
from ioi_lightning.recordings.robotwin_mapping import (
    FINGERTIP_OFFSET,
    SIDES,
    ArmConfig,
    infer_robot_name,
    read_arm_config,
)
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import RobotDescription, pose_to_matrix

POSITION_TOLERANCE = 0.03
"""The largest median error, in metres. On DROID, a commanded position is on average 22 mm from the next measurement."""
_CANDIDATE_LAGS = (0, 1, 2, 4, 6, 9, -1, -2, -4)
"""The delays of the positions relative to the joints that are searched, in rows."""
_MAX_TOOL_OFFSET = 0.3
_SAMPLE_COUNT = 48
_MIN_ARM_JOINTS = 3

Arrays = dict[str, np.ndarray]


class _RoboTwinEndEffector(NamedTuple):
    link: str
    fingertip_distance: float
    embodiment_directory: Path


def check_end_effector_positions(episode: Episode, embodiment: Embodiment, joints: np.ndarray) -> None:
    """Raise ``MappingMismatchError`` if the forward kinematics of ``joints`` (T, J) contradicts ``episode.hands``.

    The base pose and the tool offset are unknown in general, so both are fitted. For a RoboTwin embodiment at its
    configured base pose neither is fitted, which also distinguishes robots with similar kinematics.
    """
    if not episode.hands:
        return
    signals = episode.signals()
    trajectories = {name: signals[name][:, :3] for name in episode.hands if name in signals}
    trajectories = {name: values for name, values in trajectories.items() if _is_measured(values, len(joints))}
    location = f"{episode.file} (episode {episode.id})"
    is_robotwin = f"{SIDES[0]}_endpose" in episode.hands
    end_effectors = _find_robotwin_end_effectors(embodiment.robot) if is_robotwin else {}
    if not trajectories:
        _check_directory_name(episode, end_effectors, location)
        return
    frame_indices = np.unique(np.linspace(0, len(joints) - 1, _SAMPLE_COUNT).astype(int))
    poses = embodiment.forward_kinematics(joints[frame_indices])
    poses_by_link = dict(zip(embodiment.robot.link_names, poses.swapaxes(0, 1)))
    if end_effectors:
        _check_with_known_base(trajectories, poses_by_link, frame_indices, end_effectors, location)
    elif links := _find_arm_end_effectors(embodiment):
        _check_with_fitted_base(trajectories, [poses_by_link[link] for link in links], frame_indices, location)


def _check_with_known_base(
    trajectories: Arrays,
    poses_by_link: Arrays,
    frame_indices: np.ndarray,
    end_effectors: dict[str, _RoboTwinEndEffector],
    location: str,
) -> None:
    for name, trajectory in trajectories.items():
        side, _, point_name = name.partition("_")
        end_effector = end_effectors[side]
        expected_distance = end_effector.fingertip_distance
        if point_name != "fingertips":
            expected_distance = abs(expected_distance - FINGERTIP_OFFSET)
        link_positions = poses_by_link[end_effector.link][:, :3, 3]
        error = min(
            np.median(np.abs(np.linalg.norm(positions - link_positions, axis=1) - expected_distance))
            for positions in _sample_at_each_lag(trajectory, frame_indices)
        )
        if error > POSITION_TOLERANCE:
            raise MappingMismatchError(
                f"{location}: its {name} is {1000 * error:.0f} mm from the forward kinematics of "
                f"{end_effector.embodiment_directory.name}, so it is an episode of another robot. Use that robot's "
                "embodiment directory as the mapping, with the task's 'distance' for single arms, and keep the "
                "episodes of different robots in separate directories."
            )


def _check_with_fitted_base(
    trajectories: Arrays, link_poses: list[np.ndarray], frame_indices: np.ndarray, location: str
) -> None:
    errors = {name: _compute_min_error(link_poses, values, frame_indices) for name, values in trajectories.items()}
    # The mapping may describe fewer robot arms than were recorded, so only the best matches are checked.
    for name in sorted(errors, key=errors.__getitem__)[: len(link_poses)]:
        if errors[name] > POSITION_TOLERANCE:
            raise MappingMismatchError(
                f"{location}: its {name} is {1000 * errors[name]:.0f} mm from the mapping's end effector, even with a "
                "fitted base pose. Check the mapping's robot, and its joints' order, units, signs and offsets."
            )


def _check_directory_name(episode: Episode, end_effectors: dict[str, _RoboTwinEndEffector], location: str) -> None:
    """Compare the robot names in the episode's and the embodiment's paths, for RoboTwin episodes without poses."""
    recorded_robot = infer_robot_name(episode.file.parent)
    mapped_robots = {infer_robot_name(end_effector.embodiment_directory) for end_effector in end_effectors.values()}
    if recorded_robot and mapped_robots and None not in mapped_robots and recorded_robot not in mapped_robots:
        raise MappingMismatchError(
            f"{location} is in a directory named for the robot {recorded_robot}, but would be drawn as "
            f"{mapped_robots.pop()}. Use its own embodiment directory as the mapping."
        )


def _is_measured(trajectory: np.ndarray, length: int) -> bool:
    """Return False for the zeros or NaN that dataset converters write for a missing signal."""
    return trajectory.shape == (length, 3) and bool(np.isfinite(trajectory).all() and trajectory.any())


def _sample_at_each_lag(trajectory: np.ndarray, frame_indices: np.ndarray) -> Iterator[np.ndarray]:
    for lag in _CANDIDATE_LAGS:
        if 4 * abs(lag) <= len(trajectory):
            yield trajectory[np.clip(frame_indices + lag, 0, len(trajectory) - 1)]


def _find_arm_end_effectors(embodiment: Embodiment) -> list[str]:
    """Return the end-effector links, except for short chains such as a head or a gripper without a robot arm."""
    description = embodiment.robot.description
    driven = set(embodiment.joint_names)
    return [
        link
        for link in embodiment.hands
        if sum(joint.name in driven for joint in description.get_joint_path(link)) >= _MIN_ARM_JOINTS
    ]


def _compute_min_error(link_poses: list[np.ndarray], trajectory: np.ndarray, frame_indices: np.ndarray) -> float:
    """Return the smallest alignment error over the links and the lags, or the first one within the tolerance."""
    min_error = np.inf
    for positions in _sample_at_each_lag(trajectory, frame_indices):
        for poses in link_poses:
            min_error = min(min_error, _compute_alignment_error(poses, positions))
            if min_error <= POSITION_TOLERANCE:
                return min_error
    return min_error


def _compute_alignment_error(poses: np.ndarray, positions: np.ndarray) -> float:
    """Return the median distance from ``positions`` (T, 3) to a point fixed in the link with ``poses`` (T, 4, 4).

    The point is fitted by nonlinear least squares, and the base pose by the Kabsch algorithm.
    """
    from scipy.optimize import least_squares

    target = positions - positions.mean(0)

    def compute_residuals(tool_offset: np.ndarray) -> np.ndarray:
        points = poses[:, :3, 3] + poses[:, :3, :3] @ tool_offset
        points = points - points.mean(0)
        u, _, vt = np.linalg.svd(points.T @ target)
        u[:, 2] *= np.linalg.det(u @ vt)  # Excludes reflections.
        return (points @ u @ vt - target).ravel()

    bounds = (-_MAX_TOOL_OFFSET, _MAX_TOOL_OFFSET)
    result = least_squares(compute_residuals, np.zeros(3), bounds=bounds, max_nfev=20, ftol=1e-3)
    return float(np.median(np.linalg.norm(result.fun.reshape(-1, 3), axis=1)))


@lru_cache(4)
def _find_robotwin_end_effectors(robot: Robot) -> dict[str, _RoboTwinEndEffector]:
    """Return the end effectors by side if both sides are RoboTwin embodiments at their configured base poses."""
    urdfs = {visual.urdf.absolute() for visuals in robot.description.links.values() for visual in visuals}
    config_files = {directory / "config.yml" for urdf in urdfs for directory in urdf.parents[:2]}
    end_effectors = {}
    for config_file in sorted(filter(Path.is_file, config_files)):
        with suppress(InputError):  # The file may belong to another program.
            for index, side in enumerate(SIDES):
                arm = read_arm_config(config_file, index)
                link = str(arm.end_link) if arm.is_dual_arm else f"{side}_{arm.end_link}"
                if link in robot.link_names and _has_configured_base(robot.description, link, arm):
                    end_effectors[side] = _RoboTwinEndEffector(link, arm.fingertip_distance, config_file.parent)
    return end_effectors if len(end_effectors) == len(SIDES) else {}


def _has_configured_base(description: RobotDescription, link: str, arm: ArmConfig) -> bool:
    path = description.get_joint_path(link)
    urdfs = {visual.urdf.absolute() for joint in path for visual in description.links[joint.child]}
    if arm.urdf not in urdfs:
        return False
    difference = pose_to_matrix(path[0].origin) - pose_to_matrix(arm.base_pose)
    if not arm.is_dual_arm:  # The distance along x between single arms depends on the task.
        difference[0, 3] = 0
    return bool(np.abs(difference).max() < 1e-3)
