"""The policies ``novice``, ``learner`` and ``adept``: an MLP on the colour detector's output."""

import math
from functools import cache, partial

import numpy as np

from experiments.policies.behavior_cloning import (
    STATE_NOISE_STD,
    BehaviorCloningPolicy,
    build_training_pairs,
    compute_imitation_loss,
)
from experiments.policies.color_detector import OBJECT_COUNT, ColorDetector
from experiments.policies.demonstrations import Demonstrations, DemonstrationStore
from experiments.policies.mlp import MLP, train_mlp
from ioi_lightning.env.gym import BatchedEnv

DEMONSTRATION_FRACTIONS = {"novice": 0.08, "learner": 0.25, "adept": 1.0}
"""The fraction of the expert's demonstrations on which each policy trains."""

_INPUT_NOISE_STD = np.concatenate(
    [[0.002, 0.002, 0.005] * OBJECT_COUNT, [0.015, 0.015, 0.02] * OBJECT_COUNT, STATE_NOISE_STD]
)
_STEPS_PER_DEMONSTRATION = 100
_MAX_TRAINING_STEPS = 4000


class ColorFeaturePolicy(BehaviorCloningPolicy):
    """A policy that observes the objects' detections in the first and in the current frame.

    Args:
        name: A key of ``DEMONSTRATION_FRACTIONS``.
    """

    def __init__(self, store: DemonstrationStore, name: str) -> None:
        super().__init__(store.robot)
        train = partial(_train_network, fraction=DEMONSTRATION_FRACTIONS[name])
        self._load_network = cache(lambda task: MLP.from_state_dict(store.load_or_train(name, task, train)))

    def reset(self, env: BatchedEnv) -> None:
        """Load the network for each episode's task, and calibrate the detector on the first frames."""
        super().reset(env)
        self._networks = [self._load_network(task) for task in env.tasks]
        self._detector = ColorDetector(env.observation["pixels"])

    def predict_poses(self, frames: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
        """Run each episode's network on its visual features and its state."""
        inputs = _build_inputs(self._detector.initial_detections, self._detector.detect_objects(frames), states)
        return [network.predict(row) for network, row in zip(self._networks, inputs)]


def _build_inputs(initial_detections: np.ndarray, detections: np.ndarray, states: np.ndarray) -> np.ndarray:
    batch_size = len(states)
    return np.concatenate([initial_detections.reshape(batch_size, -1), detections.reshape(batch_size, -1), states], 1)


def _train_network(demonstrations: Demonstrations, fraction: float) -> MLP:
    expert = demonstrations.select_unperturbed()
    episode_count = math.ceil(fraction * len(expert.poses))
    detections = expert.detections[:episode_count]
    states, targets = build_training_pairs(expert.poses[:episode_count])
    inputs = [_build_inputs(detections[:, 0], detections[:, index], states[index]) for index in range(len(states))]
    step_count = min(_MAX_TRAINING_STEPS, _STEPS_PER_DEMONSTRATION * episode_count)
    return train_mlp(
        np.concatenate(inputs), np.concatenate(targets), _INPUT_NOISE_STD, compute_imitation_loss, step_count
    )
