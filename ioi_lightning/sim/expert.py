"""The scripted expert, which plans an end-effector path for a task and executes it in the simulator."""

from typing import NamedTuple

import numpy as np

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.robot.ik import KinematicChain
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import pose_to_matrix
from ioi_lightning.sim.physics import PhysicsWorld
from ioi_lightning.sim.tasks import GRIPPER_CLOSED, GRIPPER_OPEN, TASKS, TICK_FRAMES, SceneObject, Waypoint

END_EFFECTOR_LINK = "panda_hand_tcp"
_HOME_CONFIGURATION = np.array([0.0, -0.2, 0.0, -2.2, 0.0, 2.0, 0.785])
_DEFAULT_SETTINGS = SimSettings()
_PAUSE_PROBABILITY = 0.3
"""The probability that a random move after the task is replaced by a pause, if ``wobble_cm`` is set."""
_NOISE_KNOT_SPACING = 6
"""In frames."""
_TIMING_NOISE_STD = 0.8
"""In frames."""
_NOISE_SCALES = np.array([1, 1, 0.35, 6, 0.1])
"""Multipliers of the position noise's standard deviation for x, y, z, yaw and the gripper."""
_MIN_HEIGHT = 0.015


class ExpertEpisode(NamedTuple):
    """The result of ``run_expert``."""

    commands: np.ndarray
    """(T, 8) joint targets. Command k is the target for frame k."""
    world_from_part: np.ndarray
    """(T, links + objects, 4, 4) simulated poses."""
    objects: list[SceneObject]
    success: bool


def sample_free_waypoint(rng: np.random.Generator, gripper: float = GRIPPER_OPEN) -> Waypoint:
    """Sample a waypoint in the free space above the objects."""
    x, y, z, yaw = rng.uniform((0.3, -0.32, 0.2, -1), (0.6, 0.32, 0.42, 1))
    return Waypoint(np.array([x, y]), z, yaw, gripper, int(rng.integers(3, 6)))


def path_to_commands(robot: Robot, path: np.ndarray, initial_joints: np.ndarray = _HOME_CONFIGURATION) -> np.ndarray:
    """Solve inverse kinematics for a downward-pointing end effector, and return the joint targets (T, 8).

    Args:
        path: (T, 5) x, y, z, yaw and gripper position.
        initial_joints: The solver's initial guess. Only the first 7 values are used.
    """
    targets = np.array([pose_to_matrix((x, y, z, np.pi, 0, yaw)) for x, y, z, yaw, _ in path])
    solution = KinematicChain(robot, END_EFFECTOR_LINK).solve_ik(targets, initial_joints[:7])
    return np.column_stack([solution.joints, path[:, 4]])


def commands_to_path(robot: Robot, commands: np.ndarray) -> np.ndarray:
    """Convert joint targets (T, 8) to a path (T, 5). This is the inverse of ``path_to_commands``."""
    poses = robot.forward_kinematics(commands)[:, robot.link_names.index(END_EFFECTOR_LINK)]
    yaw = np.arctan2(poses[:, 1, 0], poses[:, 0, 0])
    return np.column_stack([poses[:, :3, 3], yaw, commands[:, 7]])


def run_expert(
    robot: Robot,
    task: str,
    frame_count: int,
    fumble: bool,
    rng: np.random.Generator,
    settings: SimSettings = _DEFAULT_SETTINGS,
    wander: bool = True,
) -> ExpertEpisode:
    """Sample a scene of ``task``, and simulate the expert from a random initial pose for ``frame_count`` frames.

    Args:
        fumble: Whether to perturb the path by ``settings.fumble_cm``, ``fumble_degrees`` and ``wobble_cm``.
        wander: Whether to move between random waypoints after the task. Otherwise the last pose is held.
    """
    min_error_cm, max_error_cm = settings.fumble_cm
    angle, distance = rng.uniform((0, min_error_cm / 100), (2 * np.pi, max_error_cm / 100))
    aim_error = distance * np.array([np.cos(angle), np.sin(angle)]) if fumble else np.zeros(2)
    scene = TASKS[task](rng, aim_error)
    yaw_error = 0.0
    if fumble and settings.fumble_degrees:
        yaw_error = np.radians(settings.fumble_degrees) * rng.uniform(-1, 1)

    waypoints = [sample_free_waypoint(rng)._replace(duration=0)]
    waypoints += [waypoint._replace(yaw=waypoint.yaw + yaw_error) for waypoint in scene.waypoints]
    while wander and TICK_FRAMES * sum(waypoint.duration for waypoint in waypoints) < frame_count:
        if settings.wobble_cm and rng.uniform() < _PAUSE_PROBABILITY:
            waypoints.append(waypoints[-1]._replace(duration=3))
        else:
            waypoints.append(sample_free_waypoint(rng, waypoints[-1].gripper))
    arrival_frames = TICK_FRAMES * np.cumsum([waypoint.duration for waypoint in waypoints])
    poses = np.array([waypoint.pose for waypoint in waypoints])
    path = _interpolate_knots(np.arange(frame_count), arrival_frames, poses)
    if fumble and settings.wobble_cm:
        path = _add_path_noise(path, settings.wobble_cm / 100, rng)
    commands = path_to_commands(robot, path)

    world = PhysicsWorld(robot, scene.objects, commands[0])
    world_from_part = np.concatenate([world.get_part_poses()[None], world.execute_commands(commands[1:])])
    object_positions = world_from_part[:, -len(scene.objects) :, :3, 3]
    return ExpertEpisode(commands, world_from_part, scene.objects, scene.is_success(object_positions))


def _interpolate_knots(times: np.ndarray, knot_times: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Linearly interpolate each column of ``knots`` (knot times, D), and return (times, D)."""
    return np.stack([np.interp(times, knot_times, column) for column in knots.T], 1)


def _add_path_noise(path: np.ndarray, max_std: float, rng: np.random.Generator) -> np.ndarray:
    """Add piecewise-linear Gaussian noise to the timing and the values of ``path`` (T, 5).

    The standard deviation is ``max_std * u**2`` metres for one uniform sample u, so it is small in most episodes.
    """
    times = np.arange(len(path))
    knot_times = np.arange(-rng.uniform(0, _NOISE_KNOT_SPACING), len(path) + _NOISE_KNOT_SPACING, _NOISE_KNOT_SPACING)
    noise = _interpolate_knots(times, knot_times, rng.normal(size=(len(knot_times), 1 + path.shape[1])))
    std = max_std * rng.uniform() ** 2
    time_warped = _interpolate_knots(times + _TIMING_NOISE_STD * noise[:, 0], times, path)
    noisy_path = time_warped + std * _NOISE_SCALES * noise[:, 1:]
    noisy_path[:, 2] = noisy_path[:, 2].clip(_MIN_HEIGHT)
    noisy_path[:, 4] = noisy_path[:, 4].clip(GRIPPER_CLOSED, GRIPPER_OPEN)
    return noisy_path
