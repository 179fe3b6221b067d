"""Adapters for policies that implement the interface of LeRobot or of RoboTwin."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ioi_lightning.env.gym import BatchedEnv, Observation
from ioi_lightning.env.policy import Policy
from ioi_lightning.env.units import UnitConverter
from ioi_lightning.errors import InputError, format_list


def _split_cameras(pixels: np.ndarray, cameras: Sequence[str], env: BatchedEnv) -> dict[str, np.ndarray]:
    """Split the tiled ``pixels`` (..., H, W, 3) into one image for each of the policy's ``cameras``."""
    recorded_cameras = env.backend.data.cameras
    if (recorded_cameras and len(recorded_cameras) != len(cameras)) or pixels.shape[-2] % len(cameras):
        raise InputError(
            f"The policy reads {format_list(cameras)}, but the frames show {format_list(recorded_cameras)}. Pass one "
            "camera name for each tile."
        )
    return dict(zip(cameras, np.split(pixels, len(cameras), -2)))


class LeRobotPolicy(Policy):
    """Runs a LeRobot policy.

    Args:
        policy: An object with ``reset()`` and ``select_action(batch)``.
        preprocess: The first result of LeRobot's ``make_pre_post_processors``, applied to each batch.
        postprocess: Its second result, applied to each action.
        cameras: The batch's image keys, from left to right in the frame.
        mapping: The mapping that defines the units of the policy's state and actions. Defaults to the model's.
    """

    def __init__(
        self,
        policy: Any,
        preprocess: Callable[[Any], Any] = lambda batch: batch,
        postprocess: Callable[[Any], Any] = lambda action: action,
        cameras: Sequence[str] = ("observation.image",),
        mapping: str | None = None,
    ) -> None:
        self.policy = policy
        self.preprocess = preprocess
        self.postprocess = postprocess
        self.cameras = cameras
        self.mapping = mapping

    def reset(self, env: BatchedEnv) -> None:
        """Reset the policy and both processors."""
        self._env = env
        self._units = UnitConverter(env.backend, self.mapping)
        for component in (self.policy, self.preprocess, self.postprocess):
            if hasattr(component, "reset"):
                component.reset()

    @torch.no_grad()
    def act(self, observation: Observation) -> np.ndarray:
        """Convert ``observation`` to a LeRobot batch, and return the selected action as joint targets."""
        tiles = _split_cameras(observation["pixels"], self.cameras, self._env)
        batch: dict[str, Any] = {
            key: torch.tensor(tile).movedim(-1, 1).contiguous() / 255 for key, tile in tiles.items()
        }
        batch["observation.state"] = torch.tensor(self._units.from_joints(observation["agent_pos"])).float()
        batch["task"] = list(self._env.instructions)
        output = self.policy.select_action(self.preprocess(batch))
        action = self.postprocess(output["action"] if isinstance(output, Mapping) else output)
        return self._units.to_joints(action.float().cpu().numpy())


class RoboTwinTask:
    """Implements RoboTwin's ``TASK_ENV`` on an environment with one episode. Each action lasts one frame."""

    eval_success = False
    """Always False, because success is evaluated only after the episode has ended."""

    def __init__(self, env: BatchedEnv, cameras: Sequence[str] = ("head_camera",), mapping: str | None = None) -> None:
        if env.num_envs != 1:
            raise InputError("A RoboTwin policy runs one episode at a time. Pass env.batched(1).")
        self._env = env
        self._cameras = cameras
        self._units = UnitConverter(env.backend, mapping)
        self.step_lim = env.max_steps

    @property
    def take_action_cnt(self) -> int:
        """The number of actions executed so far."""
        return self._env.elapsed_steps

    def get_instruction(self) -> str:
        """Return the episode's task instruction."""
        return self._env.instructions[0]

    def get_obs(self) -> dict[str, Any]:
        """Return the current images and joints in RoboTwin's observation format."""
        observation = self._env.observation
        vector = self._units.from_joints(observation["agent_pos"][0])
        tiles = _split_cameras(observation["pixels"][0], self._cameras, self._env)
        signals = {name: vector[columns].squeeze().tolist() for name, columns in self._units.signal_columns.items()}
        return {
            "observation": {camera: {"rgb": tile} for camera, tile in tiles.items()},
            "joint_action": signals | {"vector": vector},
        }

    def take_action(self, action: ArrayLike, action_type: str = "qpos") -> None:
        """Execute one action in the policy's units. As in RoboTwin, actions after the episode's end are ignored."""
        if action_type != "qpos":
            raise InputError(
                f"The policy returns '{action_type}' actions. Only 'qpos', absolute joint values, is supported."
            )
        if not self._env.has_ended:
            self._env.step(self._units.to_joints(np.asarray(action, float))[None])


class RoboTwinPolicy(Policy):
    """Runs a RoboTwin policy, from the functions of its ``deploy_policy.py``.

    Args:
        eval: Its ``eval(TASK_ENV, model, observation)``.
        model: The result of its ``get_model``.
        reset_model: Its ``reset_model(model)``, called before each episode.
        cameras: The observation's camera names, from left to right in the frame.
        mapping: The mapping that defines the units of the policy's state and actions. Defaults to the model's.
    """

    batched = False

    def __init__(
        self,
        eval: Callable[[RoboTwinTask, Any, dict[str, Any]], object],
        model: Any,
        reset_model: Callable[[Any], object] = lambda model: None,
        cameras: Sequence[str] = ("head_camera",),
        mapping: str | None = None,
    ) -> None:
        self.eval = eval
        self.model = model
        self.reset_model = reset_model
        self.cameras = cameras
        self.mapping = mapping

    def drive(self, env: BatchedEnv) -> None:
        """Call ``eval`` until the episode ends."""
        task = RoboTwinTask(env, self.cameras, self.mapping)
        self.reset_model(self.model)
        for _ in range(env.episode_length):
            if env.has_ended:
                return
            self.eval(task, self.model, task.get_obs())
        if not env.has_ended:
            raise InputError("The policy's eval returned without acting. It must call take_action.")
