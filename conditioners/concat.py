"""Token concatenation: action tokens are appended to each frame's video tokens, and take part in self-attention.

Concatenating on channels would be equivalent to additive injection. The frozen blocks were not trained to preserve
extra tokens, so each block receives a new projection of them, as in deep prompt tuning.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Size, Spec, Stream, zero_linear

from ._action_encoder import VectorConditioner


class ActionTokenUpdate(nn.Module):
    """Add a projection of the action embedding to the action tokens, before one block."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = zero_linear(spec.width, spec.width)

    def forward(self, block: nn.Module, stream: Stream, embedding: Tensor) -> Stream:
        video_token_count = stream.tokens.shape[2] - embedding.shape[2]
        update = F.pad(self.project(embedding), (0, 0, video_token_count, 0))
        return block(stream._replace(tokens=stream.tokens + update))


class Concat(VectorConditioner):
    """Append action tokens to each latent frame.

    Args:
        spec: The shapes of the backbone and the controls.
        per_side: There are ``per_side`` x ``per_side`` tokens, whose rotary positions form a grid over the image.
        size: The hidden width of the action encoder.
    """

    def __init__(self, spec: Spec, per_side: int = 4, size: Size = None) -> None:
        super().__init__(spec, per_side**2, size)
        _, rows, columns = spec.grid
        centers = [(index + 0.5) / per_side for index in range(per_side)]
        self.rope_indices = [math.floor(y * rows) * columns + math.floor(x * columns) for y in centers for x in centers]
        for index in range(1, spec.depth):
            self.wrap(index, ActionTokenUpdate(spec))

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(
            tokens=torch.cat([stream.tokens, embedding.float()], 2),
            rope=torch.cat([stream.rope, stream.rope[:, self.rope_indices]], 1),
        )
