"""Environment backends, which produce an environment's frames: the simulator, or a trained world model."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.loading import open_held_out_episodes
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.sim.simulated_source import SimulatedSource
from ioi_lightning.sim.tasks import DEFAULT_TASKS, TASKS, get_task_seed

if TYPE_CHECKING:
    from ioi_lightning.data.held_out import HeldOutEpisodes
    from ioi_lightning.models.world_model import WorldModel


class EpisodeBatch(Protocol):
    """Running episodes that advance together."""

    initial_states: list[InitialState]

    def step(self, joints: np.ndarray) -> np.ndarray:
        """Execute the joint targets (B, n, J), and return the frames (B, n, H, W, 3) uint8."""

    def get_success(self) -> np.ndarray | None:
        """Return (B,) bool: whether each task is complete in the current state. None if the state is unknown."""


class EnvBackend(Protocol):
    """A factory of episodes for one robot and frame size."""

    embodiment: Embodiment
    data: DataSettings

    def start_episodes(self, seeds: Sequence[int], options: Mapping[str, Any]) -> EpisodeBatch:
        """Start one episode for each seed, with the ``options`` of the environment's ``reset``."""


def _check_options(options: Mapping[str, Any], valid_names: Sequence[str]) -> None:
    for name in options:
        if name not in valid_names:
            raise make_unknown_name_error("option", name, valid_names, "reset")


class SimulatorBackend:
    """Runs episodes in the built-in simulator. Each seed gives a distinct scene, which no training episode has."""

    def __init__(self, data: DataSettings) -> None:
        if not data.is_simulated:
            raise InputError(f"The model was trained on {data.name}, which the built-in simulator cannot reproduce.")
        self.data = data
        self.embodiment = SimulatedSource(data.sim, data.size, data.render.max_faces).embodiment

    def start_episodes(self, seeds: Sequence[int], options: Mapping[str, Any]) -> EpisodeBatch:
        """Start one episode for each seed. The option ``task`` selects the task. By default the seed does."""
        _check_options(options, ["task"])
        tasks = [options["task"]] if options else self.data.sim.tasks or DEFAULT_TASKS
        if tasks[0] not in TASKS:
            raise make_unknown_name_error("task", tasks[0], TASKS)
        robot = self.embodiment.robot
        episodes = [_SimulatorEpisode(robot, self.data, tasks[seed % len(tasks)], seed) for seed in seeds]
        return _SimulatorBatch(episodes)


class _SimulatorEpisode:
    """One randomized scene, with its physics state and its renderer."""

    def __init__(self, robot: Robot, data: DataSettings, task: str, seed: int) -> None:
        from ioi_lightning.sim.expert import path_to_commands, sample_free_waypoint
        from ioi_lightning.sim.physics import PhysicsWorld
        from ioi_lightning.sim.scene_renderer import SceneRenderer

        rng = np.random.default_rng([3, get_task_seed(task), seed])
        self._scene = TASKS[task](rng, np.zeros(2))
        joints = path_to_commands(robot, np.array([sample_free_waypoint(rng).pose]))
        self._physics = PhysicsWorld(robot, self._scene.objects, joints[0])
        self._renderer = SceneRenderer(robot, self._scene.objects, data.sim, data.size, rng)
        self._initial_positions = self._physics.get_object_positions()
        frames = self._renderer.render(self._physics.get_part_poses()[None])[0]
        self.initial_state = InitialState(
            frames=frames.repeat(data.history, 0),
            joints=joints.repeat(data.history, 0),
            calibration=self._renderer.get_calibration(1),
            task=task,
            instruction=TASKS[task].__doc__ or "",
        )

    def step(self, joints: np.ndarray) -> np.ndarray:
        return self._renderer.render(self._physics.execute_commands(joints))[0]

    def is_success(self) -> bool:
        return self._scene.is_success(np.stack([self._initial_positions, self._physics.get_object_positions()]))


class _SimulatorBatch:
    def __init__(self, episodes: Sequence[_SimulatorEpisode]) -> None:
        self._episodes = episodes
        self.initial_states = [episode.initial_state for episode in episodes]

    def step(self, joints: np.ndarray) -> np.ndarray:
        videos = parallel_map(lambda index: self._episodes[index].step(joints[index]), range(len(joints)))
        return np.stack(list(videos))

    def get_success(self) -> np.ndarray:
        return np.array([episode.is_success() for episode in self._episodes])


class WorldModelBackend:
    """Generates episodes with a world model."""

    def __init__(self, model: WorldModel) -> None:
        self.model = model
        self.data = model.data
        self.embodiment = model.rig.embodiment

    @cached_property
    def simulator(self) -> SimulatorBackend:
        """The simulator that the model was trained on. Raises ``InputError`` for a model of recordings."""
        return SimulatorBackend(self.data)

    @cached_property
    def _test_episodes(self) -> HeldOutEpisodes:
        return open_held_out_episodes(self.model)

    def start_episodes(self, seeds: Sequence[int], options: Mapping[str, Any]) -> WorldModelBatch:
        """Start from the simulator's initial states or, for a model of recordings, from its test episodes.

        The options ``pixels`` and ``agent_pos`` set a custom initial state, with optional ``instruction`` and
        ``calibration``.
        """
        if options.keys() & {"pixels", "agent_pos"}:
            initial_states = [self._parse_initial_state(options)] * len(seeds)
        elif not self.data.is_simulated:
            _check_options(options, ["pixels", "agent_pos"])
            initial_states = [self._read_initial_state(seed) for seed in seeds]
        else:
            initial_states = self.simulator.start_episodes(seeds, options).initial_states
        return WorldModelBatch(self.model, initial_states, seeds)

    def _parse_initial_state(self, options: Mapping[str, Any]) -> InitialState:
        _check_options(options, ["pixels", "agent_pos", "instruction", "calibration"])
        if not options.keys() >= {"pixels", "agent_pos"}:
            raise InputError("A custom initial state needs both of the options pixels and agent_pos.")
        frames = np.asarray(options["pixels"])
        joints = np.asarray(options["agent_pos"], float)
        if joints.ndim == 1:
            frames = frames[None].repeat(self.data.history, 0)
            joints = joints[None].repeat(self.data.history, 0)
        return InitialState(frames, joints, options.get("calibration"), instruction=options.get("instruction", ""))

    def _read_initial_state(self, seed: int) -> InitialState:
        segments = self._test_episodes.segments
        segment = segments[seed % len(segments)]
        info = self._test_episodes.source.episodes[segment.episode]
        history = self._test_episodes.read_segment(segment, self.data.history)
        frames = np.stack(list(history.frames))
        return InitialState(frames, history.joints, history.calibration, task=info.task, instruction=info.instruction)


class WorldModelBatch:
    """The ``EpisodeBatch`` of a world model: one ``rollout`` whose sampling noise is seeded by ``seeds``."""

    def __init__(self, model: WorldModel, initial_states: list[InitialState], seeds: Sequence[int]) -> None:
        from ioi_lightning.env.rollout import Rollout

        self.initial_states = initial_states
        self.rollout = Rollout(model, [state._replace(seed=seed) for state, seed in zip(initial_states, seeds)])

    def step(self, joints: np.ndarray) -> np.ndarray:
        """Generate the frames (B, n, H, W, 3) for the joint targets (B, n, J)."""
        return self.rollout.extend(joints)["frames"]

    def get_success(self) -> None:
        """Return None, because a world model has no state from which to determine success."""
        return None
