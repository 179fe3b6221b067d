"""The simulator's tasks. Each samples a scene with the expert's waypoints and a success criterion.

A task's docstring is the language instruction of its episodes, so editing it changes the data.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FRAME_SECONDS = 0.12
FPS = round(1 / FRAME_SECONDS)
TICK_FRAMES = 2
"""The number of frames in one unit of ``Waypoint.duration``."""
EPISODE_STEPS = 40
"""An upper bound on the number of frames that the expert needs for any task."""
CUBE_HALF_SIZE = 0.028
"""In metres. Each of the Panda's fingers opens to 0.04."""
BUTTON_TRAVEL = 0.03
GRIPPER_OPEN = 0.04
GRIPPER_CLOSED = 0.0
_HOVER_HEIGHT = 0.2
_CONTACT_DISTANCE = CUBE_HALF_SIZE + 0.01
"""The distance from the centre of the closed fingers to the centre of a cube that they push."""


class SceneObject(NamedTuple):
    """A cuboid on the table, with its initial pose in metres and radians."""

    kind: str
    """``box`` is a free body, ``button`` has a vertical slide joint, and ``pad`` is a marker without collisions."""
    half_size: tuple[float, float, float]
    position: np.ndarray
    yaw: float = 0.0


class Waypoint(NamedTuple):
    """A target for the downward-pointing end effector, in metres and radians."""

    xy: np.ndarray
    z: float
    yaw: float
    gripper: float
    duration: int
    """The travel time from the previous waypoint, in units of ``TICK_FRAMES``."""

    @property
    def pose(self) -> tuple[float, ...]:
        """x, y, z, yaw and gripper position."""
        return (*self.xy, self.z, self.yaw, self.gripper)


@dataclass(frozen=True)
class Scene:
    """One sampled instance of a task."""

    objects: list[SceneObject]
    waypoints: list[Waypoint]
    is_success: Callable[[np.ndarray], bool]
    """Takes the objects' positions (T, objects, 3)."""


def _sample_positions(rng: np.random.Generator, count: int) -> np.ndarray:
    """Rejection-sample (count, 2) positions on the table with enough clearance for the gripper between them."""
    while True:
        positions = rng.uniform((0.38, -0.22), (0.62, 0.22), (count, 2))
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        if (distances + np.eye(count)).min() > 0.17:
            return positions


def _make_cube(xy: np.ndarray, yaw: float, level: int = 0) -> SceneObject:
    half_size = (CUBE_HALF_SIZE, CUBE_HALF_SIZE, CUBE_HALF_SIZE)
    return SceneObject("box", half_size, np.append(xy, CUBE_HALF_SIZE * (1 + 2 * level)), yaw)


def _make_pad(xy: np.ndarray) -> SceneObject:
    return SceneObject("pad", (0.055, 0.055, 0.001), np.append(xy, 0.001))


def _compute_heading(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the unit vector from ``start`` to ``end``, and its yaw wrapped to [-pi / 2, pi / 2)."""
    direction = (end - start) / np.linalg.norm(end - start)
    return direction, (np.arctan2(direction[1], direction[0]) + np.pi / 2) % np.pi - np.pi / 2


def _plan_push(start: np.ndarray, end: np.ndarray, z: float, aim_error: np.ndarray) -> list[Waypoint]:
    """Descend to height ``z`` behind the object at ``start``, push it to ``end``, and retract."""
    direction, yaw = _compute_heading(start, end)
    approach = start - 0.085 * direction + aim_error
    stop = end - _CONTACT_DISTANCE * direction + aim_error
    return [
        Waypoint(approach, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 4),
        Waypoint(approach, z, yaw, GRIPPER_CLOSED, 3),
        Waypoint(stop, z, yaw, GRIPPER_CLOSED, 7),
        Waypoint(stop - 0.02 * direction, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 2),
    ]


def _plan_pick(xy: np.ndarray, z: float, yaw: float) -> list[Waypoint]:
    return [
        Waypoint(xy, _HOVER_HEIGHT, yaw, GRIPPER_OPEN, 4),
        Waypoint(xy, z, yaw, GRIPPER_OPEN, 3),
        Waypoint(xy, z, yaw, GRIPPER_CLOSED, 1),
        Waypoint(xy, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 3),
    ]


def _plan_place(xy: np.ndarray, z: float, yaw: float) -> list[Waypoint]:
    return [
        Waypoint(xy, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 3),
        Waypoint(xy, z + 0.004, yaw, GRIPPER_CLOSED, 2),
        Waypoint(xy, z + 0.004, yaw, GRIPPER_OPEN, 1),
        Waypoint(xy, _HOVER_HEIGHT + 0.04, yaw, GRIPPER_OPEN, 2),
    ]


def _is_near(position: np.ndarray, xy: np.ndarray, z: float, xy_tolerance: float = 0.04) -> bool:
    return bool(np.linalg.norm(position[:2] - xy) < xy_tolerance and abs(position[2] - z) < 0.008)


def push_cube(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Push the cube onto the pad."""
    start, goal = _sample_positions(rng, 2)
    _, yaw = _compute_heading(start, goal)
    return Scene(
        objects=[_make_cube(start, yaw), _make_pad(goal)],
        waypoints=_plan_push(start, goal, 0.02, aim_error),
        is_success=lambda positions: _is_near(positions[-1, 0], goal, CUBE_HALF_SIZE, 0.05),
    )


def push_together(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Push one cube against the other."""
    start, goal = _sample_positions(rng, 2)
    direction, yaw = _compute_heading(start, goal)
    return Scene(
        objects=[_make_cube(start, yaw), _make_cube(goal, yaw)],
        waypoints=_plan_push(start, goal - CUBE_HALF_SIZE * direction, 0.02, aim_error),
        is_success=lambda positions: _is_near(positions[-1, 0], positions[-1, 1, :2], CUBE_HALF_SIZE, 0.075),
    )


def topple_pillar(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Knock the pillar over."""
    start, goal = _sample_positions(rng, 2)
    direction, yaw = _compute_heading(start, goal)
    return Scene(
        objects=[SceneObject("box", (0.02, 0.025, 0.07), np.append(start, 0.07), yaw)],
        waypoints=_plan_push(start, start + 0.12 * direction, 0.125, aim_error),
        is_success=lambda positions: bool(positions[-1, 0, 2] < 0.04),
    )


def press_button(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Press the button."""
    button, distractor = _sample_positions(rng, 2)
    yaw = rng.uniform(-0.7, 0.7)
    target = button + aim_error
    return Scene(
        objects=[SceneObject("button", (0.03, 0.03, 0.025), np.append(button, 0.025)), _make_cube(distractor, yaw)],
        waypoints=[
            Waypoint(target, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 5),
            Waypoint(target, 0.03, yaw, GRIPPER_CLOSED, 4),
            Waypoint(target, _HOVER_HEIGHT, yaw, GRIPPER_CLOSED, 3),
        ],
        is_success=lambda positions: bool(positions[0, 0, 2] - positions[-1, 0, 2] > BUTTON_TRAVEL / 2),
    )


def lift_cube(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Lift the cube off the table."""
    start, distractor = _sample_positions(rng, 2)
    yaw = rng.uniform(-0.7, 0.7)
    return Scene(
        objects=[_make_cube(start, yaw), _make_cube(distractor, -yaw)],
        waypoints=_plan_pick(start + aim_error, CUBE_HALF_SIZE, yaw),
        is_success=lambda positions: bool(positions[-1, 0, 2] > 0.1),
    )


def place_cube(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Put the cube on the pad."""
    start, goal = _sample_positions(rng, 2)
    yaw = rng.uniform(-0.7, 0.7)
    return Scene(
        objects=[_make_cube(start, yaw), _make_pad(goal)],
        waypoints=_plan_pick(start + aim_error, CUBE_HALF_SIZE, yaw) + _plan_place(goal, CUBE_HALF_SIZE, 0.0),
        is_success=lambda positions: _is_near(positions[-1, 0], goal, CUBE_HALF_SIZE),
    )


def stack_cubes(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Stack one cube on the other."""
    start, base = _sample_positions(rng, 2)
    yaw, base_yaw = rng.uniform(-0.7, 0.7, 2)
    stacked_height = 3 * CUBE_HALF_SIZE
    return Scene(
        objects=[_make_cube(start, yaw), _make_cube(base, base_yaw)],
        waypoints=_plan_pick(start, CUBE_HALF_SIZE, yaw) + _plan_place(base + aim_error, stacked_height, base_yaw),
        is_success=lambda positions: _is_near(positions[-1, 0], positions[-1, 1, :2], stacked_height),
    )


def unstack_cubes(rng: np.random.Generator, aim_error: np.ndarray) -> Scene:
    """Move the upper cube to the pad."""
    start, goal = _sample_positions(rng, 2)
    yaw = rng.uniform(-0.7, 0.7)
    return Scene(
        objects=[_make_cube(start, yaw, level=1), _make_cube(start, yaw), _make_pad(goal)],
        waypoints=_plan_pick(start + aim_error, 3 * CUBE_HALF_SIZE, yaw) + _plan_place(goal, CUBE_HALF_SIZE, 0.0),
        is_success=lambda positions: _is_near(positions[-1, 0], goal, CUBE_HALF_SIZE),
    )


TASKS: dict[str, Callable[[np.random.Generator, np.ndarray], Scene]] = {
    task.__name__: task
    for task in (
        push_cube,
        push_together,
        topple_pillar,
        press_button,
        lift_cube,
        place_cube,
        stack_cubes,
        unstack_cubes,
    )
}
"""Each task takes a random generator and ``aim_error`` (2,), an offset in metres of the expert's targets in x and y."""

DEFAULT_TASKS = (
    *("push_cube", "push_together", "topple_pillar", "press_button"),
    *("lift_cube", "place_cube", "stack_cubes", "unstack_cubes"),
)
"""Default episodes cycle through these, so editing this tuple changes run ids. Add a new task to ``TASKS`` only."""


def get_task_seed(task: str) -> int:
    """Return the integer that seeds the scenes of ``task``. It does not depend on the other entries of ``TASKS``."""
    return DEFAULT_TASKS.index(task) if task in DEFAULT_TASKS else zlib.crc32(task.encode())
