"""Forecast whether each keypoint is static or follows the end effector, in each of the next two latent frames.

The outcome of a grasp is determined when the fingers close, which changes only a few pixels. By the time the end
effector rises, the context frames already reveal it, so flow matching gives almost no signal about grasp success. This
network is supervised two latent frames ahead instead, and is small enough to train on a million examples in a minute.

Positions and lengths are in normalized image coordinates, from -1 to 1.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Episode
from ioi_lightning.controls.builtin.hand_in_view import FEATURES_PER_END_EFFECTOR
from ioi_lightning.optim.muon import Muon
from ioi_lightning.optim.schedule import create_warmup_cosine_scheduler
from ioi_lightning.runtime import progress

from ._gated_block import GatedResidualBlock
from ._keypoints import KEYPOINT_COUNT, detect_keypoints

FEATURE_WIDTH = 128
OUTPUT_WIDTH = KEYPOINT_COUNT * 2 * 5
"""The size of one example's ``Forecast.mixture``."""

_PROXIMITY_RADIUS = 0.45
_OFFSET_SATURATION = 0.15
"""Input offsets pass through tanh(offset / this)."""
_INPUT_GAIN = 3.0
_OUTPUT_OFFSET_SCALE = 0.1
_ERROR_SCALE = 0.014
_KEYPOINT_NOISE_STD = torch.tensor([0.008, 0.008, 0.06])
"""Augments x, y and size in the last context frame, which is a generated frame during a rollout."""
_MIN_VISIBLE_SIZE = 0.3

_DETECTION_BATCH_SIZE = 16
_BATCH_SIZE = 128
_EPOCH_COUNT = 16
_MAX_STEPS = 12_000
_CONTACT_SAMPLING_WEIGHT = 4.0


class Forecast(NamedTuple):
    """The output of ``Forecaster``."""

    features: Tensor
    """(B, FEATURE_WIDTH) the last hidden layer."""
    mixture: Tensor
    """(B, keypoints, 2, 5) per latent frame: the logit of following, and the xy offsets if static and if following."""
    proximity: Tensor
    """(B, keypoints, 1) from 0 to 1. High for a keypoint that is visible and near the end effector's trajectory."""

    @property
    def bounded_mixture(self) -> Tensor:
        """(B, OUTPUT_WIDTH) ``mixture``, squashed to [-4, 4] and weighted by ``proximity``."""
        logits, offsets = self.mixture.tensor_split([1], -1)
        squashed = 4 * torch.cat([logits / 2, offsets], -1).tanh()
        return (squashed * self.proximity[..., None]).flatten(1)


class Forecaster(nn.Module):
    """A mixture density network for keypoint motion, given keypoint positions relative to the end effector."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        waypoint_count = 1 + stride
        keypoint_width = 2 * KEYPOINT_COUNT * (2 * waypoint_count + 1) + 2 * KEYPOINT_COUNT
        self.input_proj = nn.Linear(keypoint_width + waypoint_count * FEATURES_PER_END_EFFECTOR, FEATURE_WIDTH)
        self.mlp = nn.Sequential(*(GatedResidualBlock(FEATURE_WIDTH) for _ in range(3)), nn.LayerNorm(FEATURE_WIDTH))
        self.head = nn.Linear(FEATURE_WIDTH, OUTPUT_WIDTH)
        self.head.weight.data *= 0.1

    def forward(self, keypoints: Tensor, trajectory: Tensor) -> Forecast:
        """Forecast the motion of ``keypoints``.

        Args:
            keypoints: (B, 2, keypoints, 3) in the first and the last context frame.
            trajectory: (B, 1 + stride, features) of the end effector, from the last context frame on.
        """
        positions, sizes = keypoints.split([2, 1], -1)
        offsets = positions[:, :, :, None] - trajectory[:, None, None, :, :2]  # B 2 keypoints waypoints 2
        distances = offsets.norm(dim=-1).amin(-1, keepdim=True)
        proximity = (2 * sizes).clamp(max=1) * torch.exp(-((distances / _PROXIMITY_RADIUS) ** 4))
        offset_inputs = _INPUT_GAIN * (offsets.flatten(3) / _OFFSET_SATURATION).tanh() * proximity
        displacement_inputs = _INPUT_GAIN * (positions.diff(dim=1) / _OFFSET_SATURATION).tanh() * proximity[:, 1:]
        inputs = [offset_inputs, proximity, displacement_inputs, trajectory]
        features = self.mlp(self.input_proj(torch.cat([tensor.flatten(1) for tensor in inputs], 1)))
        mixture = self.head(features).view(len(trajectory), KEYPOINT_COUNT, 2, -1)
        return Forecast(features, mixture, proximity[:, 1])

    def convert_parameters_to_buffers(self) -> Self:
        """Turn the parameters into buffers, which are stored with a world model but not updated by its optimizer."""
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
        return self


class ForecastExamples(NamedTuple):
    """Training examples for ``Forecaster``."""

    keypoints: Tensor
    """(B, 4, keypoints, 3) in the episode's first frame, in the current frame, and one and two latent frames later."""
    trajectories: Tensor
    """(B, 1 + 2 * stride, features) of one end effector, from the current frame on."""


def extract_examples(episode: Episode, stride: int) -> ForecastExamples:
    """Return one example for each end effector and each latent frame of ``episode`` that has two successors."""
    frames = episode.frames[::stride]
    frame_batches = np.split(frames, range(_DETECTION_BATCH_SIZE, len(frames), _DETECTION_BATCH_SIZE))
    keypoints = torch.cat([detect_keypoints(torch.tensor(batch)) for batch in frame_batches])
    assert episode.vectors is not None
    end_effectors = episode.vectors.unflatten(1, (-1, FEATURES_PER_END_EFFECTOR)).transpose(0, 1)
    current = torch.arange(max(0, len(keypoints) - 2))
    frame_indices = torch.stack([torch.zeros_like(current), current, current + 1, current + 2], 1)
    trajectories = end_effectors[:, stride * current[:, None] + torch.arange(1 + 2 * stride)]
    return ForecastExamples(keypoints[frame_indices].repeat(len(end_effectors), 1, 1, 1), trajectories.flatten(0, 1))


def _compute_sampling_weights(examples: ForecastExamples, stride: int) -> Tensor:
    """Oversample the examples in which the end effector reaches a visible keypoint that has not moved yet."""
    initial, current = examples.keypoints[:, 0], examples.keypoints[:, 1]
    is_reached = torch.cdist(current[..., :2], examples.trajectories[:, : 1 + stride, :2]).amin(-1) < 0.2
    is_unmoved = (current - initial)[..., :2].norm(dim=-1) < 0.1
    is_visible = current[..., 2] > _MIN_VISIBLE_SIZE
    return torch.where((is_reached & is_unmoved & is_visible).any(1), _CONTACT_SAMPLING_WEIGHT, 1.0)


def _compute_log_density(errors: Tensor) -> Tensor:
    """Return the unnormalized log density of xy ``errors`` under a heavy-tailed power law."""
    return -3 * torch.log1p(errors.abs().sum(-1, keepdim=True) / _ERROR_SCALE)


def _compute_loss(forecaster: Forecaster, examples: ForecastExamples, stride: int) -> Tensor:
    """Return the negative log likelihood of the keypoints' displacements under the static/following mixture."""
    initial, current, future = examples.keypoints.split([1, 1, 2], 1)
    current = current + _KEYPOINT_NOISE_STD * torch.randn_like(current)
    forecast = forecaster(torch.cat([initial, current], 1), examples.trajectories[:, : 1 + stride])
    logits, static_offsets, following_offsets = forecast.mixture.split([1, 2, 2], -1)
    displacement = (future - current).transpose(1, 2)[..., :2]  # B keypoints 2 2
    end_effector_displacement = examples.trajectories[:, None, ::stride, :2].diff(dim=2)
    static_errors = displacement - _OUTPUT_OFFSET_SCALE * static_offsets
    following_errors = displacement - end_effector_displacement - _OUTPUT_OFFSET_SCALE * following_offsets
    log_static = F.logsigmoid(-logits) + _compute_log_density(static_errors)
    log_following = F.logsigmoid(logits) + _compute_log_density(following_errors)
    weights = forecast.proximity[..., None] * (future.transpose(1, 2)[..., 2:] > _MIN_VISIBLE_SIZE)
    return -(weights * torch.logaddexp(log_static, log_following)).mean()


@torch.enable_grad()
def train_forecaster(episodes: Iterable[Episode], stride: int) -> Forecaster:
    """Train a new forecaster on ``episodes``, on the CPU and with torch's global random generator."""
    keypoints, trajectories = zip(*(extract_examples(episode, stride) for episode in episodes))
    examples = ForecastExamples(torch.cat(keypoints), torch.cat(trajectories))
    forecaster = Forecaster(stride)
    step_count = min(_MAX_STEPS, _EPOCH_COUNT * len(examples.trajectories) // _BATCH_SIZE)
    if not step_count:
        return forecaster
    optimizer = Muon(forecaster.parameters(), lr=3e-3, weight_decay=0.15, dtype=torch.float32, block_rows=32)
    scheduler = create_warmup_cosine_scheduler(optimizer, warmup_steps=20, total_steps=step_count)
    sampling_weights = _compute_sampling_weights(examples, stride)
    batches = torch.multinomial(sampling_weights, step_count * _BATCH_SIZE, replacement=True).view(step_count, -1)
    for indices in progress.track_progress(batches, "training the forecaster", step_count):
        batch = ForecastExamples(examples.keypoints[indices], examples.trajectories[indices])
        optimizer.zero_grad()
        _compute_loss(forecaster, batch, stride).backward()
        optimizer.step()
        scheduler.step()
    return forecaster
