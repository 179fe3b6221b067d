"""Cross-attention: before every block, the video tokens attend to the clip's action tokens in a new layer.

Attention to a single key reduces to a bias, and attention is invariant to the order of its keys. Therefore each latent
frame has several keys, queries have a position embedding, and logits have a learned bias for each pair of frames.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Size, Spec, Stream, zero_linear
from ioi_lightning.kernels.attention import compute_attention

from ._action_encoder import VectorConditioner
from ._position_embedding import create_position_embedding


class ActionCrossAttention(nn.Module):
    """A residual cross-attention layer from video tokens to action tokens, before one block."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.head_count = spec.heads
        self.positions = create_position_embedding(spec)
        self.query = nn.Linear(spec.width, spec.width)
        self.value = nn.Linear(spec.width, spec.width)
        self.key = nn.Linear(spec.width, spec.width, bias=False)
        self.out = zero_linear(spec.width, spec.width)
        frame_indices = torch.arange(spec.grid[0])
        frame_distances = (frame_indices[:, None] - frame_indices).abs()
        self.frame_bias = nn.Parameter(-3.0 * frame_distances.repeat(spec.heads, 1, 1))  # heads F F

    def forward(self, block: nn.Module, stream: Stream, embedding: Tensor) -> Stream:
        tokens = stream.tokens
        query = self._split_heads(self.query(F.layer_norm(tokens, tokens.shape[-1:]) + self.positions))
        key = self._split_heads(self.key(embedding))
        value = self._split_heads(self.value(embedding))
        bias = self.frame_bias.repeat_interleave(tokens.shape[2], 1).repeat_interleave(embedding.shape[2], 2)
        attended = compute_attention(query, key, value, bias[None])  # B FN D
        return block(stream._replace(tokens=tokens + self.out(attended).view(tokens.shape)))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(1, 2).unflatten(-1, (self.head_count, -1))


class CrossAttention(VectorConditioner):
    """Attend to ``tokens`` action tokens per latent frame. ``size`` is the hidden width of the action encoder."""

    def __init__(self, spec: Spec, tokens: int = 8, size: Size = None) -> None:
        super().__init__(spec, tokens, size)
        for index in range(spec.depth):
            self.wrap(index, ActionCrossAttention(spec))
