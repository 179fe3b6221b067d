"""Gymnasium environments for the simulator and for world models. They differ only in their backend."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.backends import EnvBackend, EpisodeBatch, SimulatorBackend, WorldModelBackend
from ioi_lightning.env.loading import open_model
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.actions import check_joint_limits
from ioi_lightning.sim.tasks import FPS
from ioi_lightning.storage.exports import StoredModel

if TYPE_CHECKING:
    from ioi_lightning.models.world_model import WorldModel

Observation = dict[str, np.ndarray]
"""``pixels`` (H, W, 3) uint8, and ``agent_pos`` (J,): the last joint targets, which do not reveal contact."""

Judge = Callable[[np.ndarray, str], ArrayLike]
"""Maps videos (B, T, H, W, 3) and their task's name to (B,) success flags or probabilities."""

_METADATA = {"render_modes": ["rgb_array"], "render_fps": FPS}


class BatchedEnv(VectorEnv[Observation, np.ndarray, np.ndarray]):
    """A vector environment whose episodes advance and end together. The step after the end resets all of them.

    The reward is 1 at the last step of a successful episode, and 0 otherwise.

    Args:
        max_steps: The number of frames after which episodes are truncated. None means no limit.
        judge: Determines success from the video. By default the simulator's state determines it.
        record: Store the episodes' ``video`` and ``joints``. A judge implies it.
    """

    def __init__(
        self,
        backend: EnvBackend,
        num_envs: int,
        max_steps: int | None,
        judge: Judge | None = None,
        record: bool = False,
    ) -> None:
        if num_envs < 1 or (max_steps is not None and max_steps < 1) or (judge and max_steps is None):
            raise InputError("The batch size and max_steps must be at least 1, and a judge needs max_steps.")
        self.backend = backend
        self.num_envs = num_envs
        self.max_steps = max_steps
        self.judge = judge
        self.metadata = _METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = "rgb_array"
        self.joint_names = backend.embodiment.joint_names
        robot = backend.embodiment.robot
        self._joint_limits = robot.limits[robot.get_joint_indices(self.joint_names)].T.astype(np.float32)
        self.single_action_space = spaces.Box(*self._joint_limits)
        self.single_observation_space = spaces.Dict(
            pixels=spaces.Box(0, 255, (*backend.data.size, 3), np.uint8), agent_pos=spaces.Box(*self._joint_limits)
        )
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._episodes: EpisodeBatch | None = None
        self.elapsed_steps = 0
        self.success: np.ndarray | None = None
        """(B,) bool after the episodes have ended, if the backend or a judge can determine success."""
        self._is_recording = record or judge is not None
        self._step_history: list[tuple[np.ndarray, np.ndarray]] = []
        """The frames and joints of each step if recording, and otherwise of the last step only."""

    @property
    def episode_length(self) -> int:
        """``max_steps``, for callers that require finite episodes."""
        if self.max_steps is None:
            raise InputError("The episodes have no step limit. Pass max_steps to the environment.")
        return self.max_steps

    @property
    def has_ended(self) -> bool:
        """Whether the episodes have reached ``max_steps``."""
        return self.elapsed_steps == self.max_steps

    @property
    def video(self) -> np.ndarray:
        """The recorded frames (B, T, H, W, 3), starting with the initial observation."""
        return np.concatenate([frames for frames, _ in self._step_history], 1)

    @property
    def joints(self) -> np.ndarray:
        """The joint targets (B, T, J) of the frames in ``video``."""
        return np.concatenate([joints for _, joints in self._step_history], 1)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start new episodes. A seed determines the same initial state in any batch.

        Args:
            seed: One seed per episode, or an integer s, which stands for s, s + 1, and so on.
            options: Passed to the backend's ``start_episodes``.
        """
        if seed is None:
            seeds = self.np_random.integers(2**31, size=self.num_envs).tolist()
        else:
            offsets = 0 if np.ndim(seed) else np.arange(self.num_envs)
            seeds = (np.array(seed) + offsets).tolist()
            if len(seeds) != self.num_envs:
                raise InputError(f"There are {len(seeds)} seeds for {self.num_envs} episodes. Pass one for state.")
            super().reset(seed=seeds[0])
        self._options = options or {}
        self.elapsed_steps = 0
        self.success = None
        self._episodes = self.backend.start_episodes(seeds, self._options)
        self._step_history = []
        initial_states = self._episodes.initial_states
        self.tasks = [state.task for state in initial_states]
        self.instructions = [state.instruction for state in initial_states]
        frames = np.stack([state.frames[-1:] for state in initial_states])
        joints = np.stack([state.joints[-1:] for state in initial_states])
        self._record_step(frames, joints)
        return self.observation, self._build_info(task=self.tasks, instruction=self.instructions)

    def step(self, actions: ArrayLike) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Execute joint targets (B, J), or chunks (B, n, J). ``info["frames"]`` has all the resulting frames."""
        if self._episodes is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        terminated = np.zeros(self.num_envs, bool)
        rewards = np.zeros(self.num_envs)
        if self.has_ended:
            observation, info = self.reset(options=self._options)
            return observation, rewards, terminated, np.zeros_like(terminated), info
        joints = self._parse_actions(actions)
        if self.max_steps is not None:
            joints = joints[:, : self.max_steps - self.elapsed_steps]
        frames = self._episodes.step(joints)
        self.elapsed_steps += joints.shape[1]
        self._record_step(frames, joints)
        info = {"frames": frames}
        self.success = self._evaluate_success(self._episodes) if self.has_ended else None
        if self.success is not None:
            rewards = self.success.astype(float)
            info["is_success"] = self.success
        truncated = np.full(self.num_envs, self.has_ended)
        return self.observation, rewards, terminated, truncated, self._build_info(**info)

    def render(self) -> tuple[Any, ...]:
        """Return the current frame (H, W, 3) of each episode."""
        return tuple(self.observation["pixels"])

    @property
    def observation(self) -> Observation:
        """A copy of the current observation, with a leading batch dimension."""
        frames, joints = self._step_history[-1]
        return {"pixels": frames[:, -1].copy(), "agent_pos": joints[:, -1].astype(np.float32).clip(*self._joint_limits)}

    def _parse_actions(self, actions: ArrayLike) -> np.ndarray:
        """Validate ``actions``, and return them as (B, n, J), clipped to the joint limits."""
        joints = np.array(actions, float)
        joint_count = len(self.joint_names)
        if (
            joints.ndim not in (2, 3)
            or not joints.size
            or (len(joints), joints.shape[-1]) != (self.num_envs, joint_count)
        ):
            raise InputError(
                f"The actions have shape {joints.shape}. Pass {(self.num_envs, joint_count)}, or chunks "
                f"({self.num_envs}, n, {joint_count}), of absolute values for {format_list(self.joint_names)}."
            )
        if not np.isfinite(joints).all():
            raise InputError("An action is NaN or infinite. Check the policy.")
        joints = joints.reshape(self.num_envs, -1, joint_count)
        for trajectory in joints:
            check_joint_limits(self.backend.embodiment.robot, self.joint_names, trajectory, "The action")
        return joints.clip(*self._joint_limits)

    def _record_step(self, frames: np.ndarray, joints: np.ndarray) -> None:
        if not self._is_recording:
            self._step_history.clear()
        self._step_history.append((frames.copy(), joints))

    def _evaluate_success(self, episodes: EpisodeBatch) -> np.ndarray | None:
        if self.judge is None:
            return episodes.get_success()
        video = self.video
        success = np.zeros(self.num_envs, bool)
        for task in set(self.tasks):
            is_task = np.array(self.tasks) == task
            success[is_task] = run_judge(self.judge, video[is_task], task)
        return success

    def _build_info(self, **values: Any) -> dict[str, Any]:
        """Return ``values`` in gymnasium's vector format, in which ``_name`` is the validity mask of ``name``."""
        arrays = {name: np.array(value, object if isinstance(value, list) else None) for name, value in values.items()}
        masks = {f"_{name}": np.ones(self.num_envs, bool) for name in values}
        return arrays | masks


def run_judge(judge: Judge, videos: np.ndarray, task: str) -> np.ndarray:
    """Return (B,) bool: whether ``judge`` gives each of ``videos`` (B, T, H, W, 3) a success probability above 0.5."""
    probabilities = np.asarray(judge(videos, task), float)
    if probabilities.shape != (len(videos),) or not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise InputError(f"The judge must return True, False or a probability for each of {len(videos)} videos.")
    return probabilities > 0.5


class RobotEnv(gymnasium.Env[Observation, np.ndarray]):
    """A single-episode environment. An action is absolute joint targets (J,), or a chunk of them (n, J)."""

    metadata = _METADATA

    def __init__(self, backend: EnvBackend, max_steps: int | None, judge: Judge | None = None) -> None:
        self.vector_env = BatchedEnv(backend, 1, max_steps, judge)
        """The underlying vector environment, with one episode."""
        self.action_space = self.vector_env.single_action_space
        self.observation_space = self.vector_env.single_observation_space
        self.joint_names = self.vector_env.joint_names
        self.render_mode = "rgb_array"

    def batched(self, num_envs: int, record: bool = False) -> BatchedEnv:
        """Return a vector environment of ``num_envs`` episodes. With ``record``, it stores their video and joints."""
        return BatchedEnv(self.vector_env.backend, num_envs, self.vector_env.max_steps, self.vector_env.judge, record)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start a new episode. ``options`` may have ``task`` or, for a world model, ``pixels`` and ``agent_pos``."""
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31)) if seed is None else seed
        observation, info = self.vector_env.reset(seed=seed, options=options)
        return _unbatch(observation), _unbatch(info)

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Execute ``action``. ``info["frames"]`` has one frame for each joint target."""
        if self.vector_env.has_ended:
            raise gymnasium.error.ResetNeeded("The episode has ended. Call reset(), or raise max_steps.")
        observation, rewards, _, truncated, info = self.vector_env.step(np.asarray(action)[None])
        return _unbatch(observation), float(rewards[0]), False, bool(truncated[0]), _unbatch(info)

    def render(self) -> Any:
        """Return the current frame (H, W, 3) uint8."""
        return self.vector_env.render()[0]


def _unbatch(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value[0] for name, value in values.items() if not name.startswith("_")}


class WorldModelEnv(RobotEnv):
    """An environment whose frames ``model`` generates.

    Args:
        max_steps: The number of frames after which an episode is truncated. None means no limit.
        judge: Determines success from the video. Without one, the reward is always 0.
    """

    def __init__(self, model: WorldModel, max_steps: int | None = None, judge: Judge | None = None) -> None:
        super().__init__(WorldModelBackend(model), max_steps, judge)
        self.model = model

    @classmethod
    def from_run(
        cls, checkpoint: str | Path, max_steps: int | None = None, judge: Judge | None = None, **kwargs: Any
    ) -> Self:
        """Load a run directory, its ``model`` directory or its ``last.ckpt``. ``open_model`` receives ``kwargs``."""
        return cls(open_model(checkpoint, **kwargs), max_steps, judge)


class SimEnv(RobotEnv):
    """An environment of the built-in simulator.

    Args:
        data: The simulator's settings and frame size.
        max_steps: The number of frames after which an episode is truncated. None means no limit.
        judge: Determines success from the video. By default the simulator's state determines it.
    """

    def __init__(
        self, data: DataSettings | None = None, max_steps: int | None = None, judge: Judge | None = None
    ) -> None:
        super().__init__(SimulatorBackend(data or DataSettings()), max_steps, judge)

    @classmethod
    def from_run(cls, checkpoint: str | Path, max_steps: int | None = None, judge: Judge | None = None) -> Self:
        """Return the simulator environment that the model at ``checkpoint`` was trained on."""
        return cls(StoredModel.find(checkpoint).record.arguments.data, max_steps, judge)
