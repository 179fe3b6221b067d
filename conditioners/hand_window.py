"""A render through a camera that is estimated from the video, plus local features around each end effector.

Both are added to the tokens before the first block. The scheme has no side branch, and is meant to train with LoRA.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Controls, Episode, Size, Spec, Stream, zero_linear
from ioi_lightning.controls.builtin.hand_in_view import FEATURES_PER_END_EFFECTOR

from ._forecaster import train_forecaster
from ._window_network import WindowNetwork
from .mkai import AlignmentEmbedder, KinematicFusionEmbedder

_DEFAULT_HIDDEN_WIDTH = 192


class HandWindowEmbedding(NamedTuple):
    """The result of ``HandWindow.encode``."""

    render_tokens: Tensor
    """(B, F, N, D)."""
    end_effectors: Tensor
    """(B, F, end effectors, stride, features) from the control ``hand_in_view``."""


class HandWindow(Conditioner):
    """Add render, context and window tokens to the input tokens. ``size`` is the width of the hidden layers."""

    requires = ("usual_view", "hand_in_view")

    def __init__(self, spec: Spec, size: Size = None) -> None:
        super().__init__(spec)
        hidden_width = size or _DEFAULT_HIDDEN_WIDTH
        self.fusion = KinematicFusionEmbedder(spec, hidden_width)
        self.alignment = AlignmentEmbedder(spec, hidden_width)
        self.anchor = nn.Linear(2 * spec.width, spec.width)
        self.window = WindowNetwork(spec, hidden_width)
        self.out = zero_linear(spec.width, spec.width)

    def study(self, episodes: Iterable[Episode]) -> None:
        """Train the keypoint forecaster, which stays fixed afterwards."""
        self.window.forecaster.load_state_dict(train_forecaster(episodes, self.spec.stride).state_dict())

    def encode(self, controls: Controls) -> HandWindowEmbedding:
        end_effectors = self.spec.by_latent_frame(controls.vectors).unflatten(-1, (-1, FEATURES_PER_END_EFFECTOR))
        return HandWindowEmbedding(self.alignment(self.fusion(controls.videos)), end_effectors.transpose(2, 3))

    def enter(self, stream: Stream, embedding: HandWindowEmbedding) -> Stream:
        assert stream.given is not None
        context_tokens = torch.stack([stream.tokens[:, 0], stream.tokens[:, stream.history - 1]], 1)  # B 2 N D
        context_frames = torch.stack([stream.given[:, 0], stream.given[:, -1]], 1)  # B 2 H W 3
        trajectories = _build_trajectories(embedding.end_effectors, stream.history)
        window_count = trajectories.shape[1] * trajectories.shape[2]
        window_tokens = self.window(
            context_tokens.repeat_interleave(window_count, 0),
            context_frames.repeat_interleave(window_count, 0),
            trajectories.flatten(0, 2),
        )
        window_tokens = window_tokens.unflatten(0, trajectories.shape[:3]).sum(2)  # B F_future N D
        anchor_tokens = self.anchor(context_tokens.transpose(1, 2).flatten(2))[:, None]  # B 1 N D
        update = embedding.render_tokens + anchor_tokens + F.pad(window_tokens, (0, 0, 0, 0, stream.history, 0))
        return stream._replace(tokens=stream.tokens + self.out(update))


def _build_trajectories(end_effectors: Tensor, history_length: int) -> Tensor:
    """Return (B, F_future, end effectors, 1 + stride, features): the last context frame, then a latent frame's own."""
    future = end_effectors[:, history_length:]
    first_waypoints = future[:, :, :, :1]
    current = end_effectors[:, history_length - 1 : history_length, :, -1:] if history_length else first_waypoints
    return torch.cat([current.expand_as(first_waypoints), future], 3)
