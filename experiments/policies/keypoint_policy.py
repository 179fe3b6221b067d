"""The policy ``sighted``: a visuomotor policy with spatial softmax keypoints, trained end to end.

It trains on sharp frames only, so it is sensitive to a world model's blur.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.policies.behavior_cloning import (
    CHUNK_COUNT,
    ENCODED_POSE_DIM,
    STATE_NOISE_STD,
    BehaviorCloningPolicy,
    build_training_pairs,
    compute_imitation_loss,
)
from experiments.policies.demonstrations import CHUNK_LENGTH, Demonstrations, DemonstrationStore
from experiments.policies.mlp import MLP, minimize_loss
from ioi_lightning.env.gym import BatchedEnv

KEYPOINT_POLICY_NAME = "sighted"

_IMAGE_SIZE = 64
_HIDDEN_CHANNELS = 16
_KEYPOINT_COUNT = 6
_INVERSE_TEMPERATURE = 8.0
_MAX_COORDINATE = 4.0
"""Gives the keypoint coordinates about the same variance as the other inputs."""
_INPUT_NOISE_STD = torch.tensor([0.02] * 2 * _KEYPOINT_COUNT + [0.15] * 2 * _KEYPOINT_COUNT + STATE_NOISE_STD.tolist())
_EPISODES_PER_BATCH = 8
_STEPS_PER_DEMONSTRATION = 15
_MAX_TRAINING_STEPS = 1500


class SpatialSoftmaxNetwork(nn.Module):
    """A convolutional keypoint encoder, and an MLP head on the initial keypoints, the current ones and the state."""

    def __init__(self) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.encoder = nn.Sequential(
                nn.Conv2d(3, _HIDDEN_CHANNELS, 4, stride=2, padding=1),
                nn.ReLU(inplace=True),
                nn.Conv2d(_HIDDEN_CHANNELS, _KEYPOINT_COUNT, 3, padding=1),
            )
        self.head = MLP(len(_INPUT_NOISE_STD), ENCODED_POSE_DIM * CHUNK_LENGTH)
        axis_coordinates = torch.linspace(-_MAX_COORDINATE, _MAX_COORDINATE, _IMAGE_SIZE // 2)
        self._coordinates = torch.cartesian_prod(axis_coordinates, axis_coordinates)

    def extract_keypoints(self, images: Tensor) -> Tensor:
        """Return the soft argmax of each feature map, as (N, 2 * keypoints), for ``images`` (N, 3, 64, 64)."""
        logits = _INVERSE_TEMPERATURE * self.encoder(images).flatten(2)
        return (logits.softmax(-1) @ self._coordinates).flatten(1)


class KeypointPolicy(BehaviorCloningPolicy):
    """A policy with one ``SpatialSoftmaxNetwork`` per task, trained on first use."""

    def __init__(self, store: DemonstrationStore) -> None:
        super().__init__(store.robot)

        @cache
        def load_network(task: str) -> SpatialSoftmaxNetwork:
            network = SpatialSoftmaxNetwork().requires_grad_(False)
            network.load_state_dict(store.load_or_train(KEYPOINT_POLICY_NAME, task, _train_network))
            return network

        self._load_network = load_network

    def reset(self, env: BatchedEnv) -> None:
        """Load the network for each episode's task, and extract the keypoints of the first frames."""
        super().reset(env)
        self._networks = [self._load_network(task) for task in env.tasks]
        self._initial_keypoints = self._extract_keypoints(env.observation["pixels"])

    def predict_poses(self, frames: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
        """Run each episode's network on its visual features and its state."""
        inputs = np.concatenate([self._initial_keypoints, self._extract_keypoints(frames), states], 1)
        return [network.head.predict(row) for network, row in zip(self._networks, inputs)]

    def _extract_keypoints(self, frames: np.ndarray) -> np.ndarray:
        images = _preprocess_frames(frames)
        keypoints = [network.extract_keypoints(image[None]) for network, image in zip(self._networks, images)]
        return torch.cat(keypoints).numpy()


def _preprocess_frames(frames: np.ndarray) -> Tensor:
    """Convert uint8 frames (N, H, W, 3) to images (N, 3, 64, 64) in [-1, 1]."""
    return F.adaptive_avg_pool2d(torch.from_numpy(frames).movedim(-1, 1) / 127.5 - 1, _IMAGE_SIZE)


def _train_network(demonstrations: Demonstrations) -> SpatialSoftmaxNetwork:
    expert = demonstrations.select_unperturbed()
    episode_count = len(expert.poses)
    states, targets = (torch.from_numpy(array).float() for array in build_training_pairs(expert.poses))
    images = torch.stack([_preprocess_frames(expert.frames[:, index]) for index in range(CHUNK_COUNT)])
    network = SpatialSoftmaxNetwork()
    generator = torch.Generator().manual_seed(0)

    def compute_batch_loss() -> Tensor:
        indices = torch.randint(episode_count, (_EPISODES_PER_BATCH,), generator=generator)
        batch_images = images[:, indices].flatten(0, 1).contiguous(memory_format=torch.channels_last)
        keypoints = network.extract_keypoints(batch_images).unflatten(0, (CHUNK_COUNT, -1))
        inputs = torch.cat([keypoints[:1].expand_as(keypoints), keypoints, states[:, indices]], -1)
        noise = _INPUT_NOISE_STD * torch.randn(inputs.shape, generator=generator)
        return compute_imitation_loss(network.head(inputs + noise), targets[:, indices])

    minimize_loss(network, compute_batch_loss, min(_MAX_TRAINING_STEPS, _STEPS_PER_DEMONSTRATION * episode_count))
    return network
