"""Simulated demonstrations for the bundled policies and judge, and the cache of the networks trained on them.

Their seeds differ from those of the world models' training episodes and of the evaluation's initial states.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import safetensors.torch
from torch import Tensor, nn

from experiments.policies.color_detector import ColorDetector
from ioi_lightning.config.settings import DataSettings, SimSettings
from ioi_lightning.runtime import progress
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.sim.expert import commands_to_path, run_expert
from ioi_lightning.sim.scene_renderer import SceneRenderer
from ioi_lightning.sim.simulated_source import SimulatedSource
from ioi_lightning.sim.tasks import DEFAULT_TASKS, EPISODE_STEPS, get_task_seed
from ioi_lightning.storage import cache, revisions

CHUNK_LENGTH = 4
"""The number of actions that a bundled policy predicts per observation."""

_SEED_STREAM = 4
_DEMONSTRATIONS_FILE = "attempts.safetensors"
_TENSOR_NAMES = ("seen", "path", "success", "frames")
"""The names under which the fields of ``Demonstrations`` are stored, in order."""
_WEIGHTS_FILE = "network.safetensors"
_WEIGHTS_FORMAT = 2
"""Part of the weights' cache key. Increment it when a network's state dict keys change."""


class Demonstrations(NamedTuple):
    """N episodes of the scripted expert. Those with odd indices are perturbed, so that some of them fail."""

    detections: np.ndarray
    """(N, observations, objects, 3) from ``ColorDetector``, for ``frames``."""
    poses: np.ndarray
    """(N, T, 5) end-effector targets: x, y, z, yaw and gripper opening."""
    success: np.ndarray
    """(N,) bool."""
    frames: np.ndarray
    """(N, observations, H, W, 3): the first frame, and the frame after each chunk."""

    def select_unperturbed(self) -> Demonstrations:
        """Return the episodes with even indices."""
        return Demonstrations(*(array[::2] for array in self))


class DemonstrationStore:
    """Generates demonstrations and trains networks on demand, and caches both on disk.

    Args:
        data: A world model's data settings, which determine the camera and the appearance of the scenes.
        demonstration_count: The number of unperturbed episodes per task. There are as many perturbed ones.
    """

    def __init__(self, data: DataSettings, demonstration_count: int) -> None:
        self._settings = SimSettings(fumble_cm=(1, 9), fumble_degrees=45).replace(**data.sim.appearance)
        self._image_size = data.size
        self._episode_count = 2 * demonstration_count
        source = SimulatedSource(self._settings, data.size, data.render.max_faces)
        self.robot = source.embodiment.robot
        self._cache_key = cache.compute_digest(
            revisions.POLICIES, source.fingerprint, list(DEFAULT_TASKS), demonstration_count
        )

    def load_or_train(self, name: str, task: str, train: Callable[[Demonstrations], nn.Module]) -> dict[str, Tensor]:
        """Return the state dict of the network ``name`` for ``task``. On a cache miss, ``train`` produces it."""

        def build_entry(directory: Path) -> None:
            demonstrations = self._load_demonstrations(task)
            progress.report_progress(f"training {name} for {task}", 0, 1)
            safetensors.torch.save_file(train(demonstrations).state_dict(), directory / _WEIGHTS_FILE)

        key = cache.compute_digest(self._cache_key, name, task, _WEIGHTS_FORMAT)
        return safetensors.torch.load_file(cache.get_or_build("policies", key, build_entry) / _WEIGHTS_FILE)

    def _load_demonstrations(self, task: str) -> Demonstrations:
        def build_entry(directory: Path) -> None:
            episodes = parallel_map(partial(self._generate_episode, task), range(self._episode_count))
            episodes = progress.track_progress(episodes, f"generating demonstrations of {task}", self._episode_count)
            tensors = {name: np.stack(arrays) for name, arrays in zip(_TENSOR_NAMES, zip(*episodes))}
            safetensors.numpy.save_file(tensors, directory / _DEMONSTRATIONS_FILE)

        directory = cache.get_or_build("policies", cache.compute_digest(self._cache_key, task), build_entry)
        tensors = safetensors.numpy.load_file(directory / _DEMONSTRATIONS_FILE)
        return Demonstrations(*(tensors[name] for name in _TENSOR_NAMES))

    def _generate_episode(self, task: str, index: int) -> Demonstrations:
        """Simulate and render one episode. The result has no episode axis."""
        rng = np.random.default_rng([_SEED_STREAM, get_task_seed(task), index])
        is_perturbed = index % 2 == 1
        episode = run_expert(self.robot, task, EPISODE_STEPS + 1, is_perturbed, rng, self._settings, wander=False)
        renderer = SceneRenderer(self.robot, episode.objects, self._settings, self._image_size, rng)
        frames, _ = renderer.render(episode.world_from_part[::CHUNK_LENGTH])
        detections = ColorDetector(frames[:1]).detect_objects(frames)
        poses = commands_to_path(self.robot, episode.commands)
        return Demonstrations(detections, poses, np.array(episode.success), frames)
