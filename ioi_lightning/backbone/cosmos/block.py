"""The layers of diffusers' ``CosmosTransformerBlock``."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ioi_lightning.backbone.block import Block, apply_linear
from ioi_lightning.conditioner import Stream
from ioi_lightning.kernels.attention import compute_attention
from ioi_lightning.kernels.modulation import apply_modulated_layer_norm
from ioi_lightning.kernels.rotary import apply_rms_norm


class CosmosBlock(Block):
    """Shares the weights of ``cosmos``, a ``CosmosTransformerBlock``.

    Cosmos modulates its text attention too. That takes the same rows of ``stream.modulation`` as self-attention.
    """

    def __init__(self, cosmos: Any, is_last: bool = False) -> None:
        super().__init__(cosmos.norm1.norm.eps, is_last)
        self.cosmos = cosmos

    def copy_for_side_branch(self) -> CosmosBlock:
        cosmos = copy.deepcopy(self.cosmos).float().requires_grad_(True)
        cosmos.attn2 = cosmos.norm2 = None
        return type(self)(cosmos)

    def compute_modulation(self, stream: Stream) -> Tensor:
        terms = [project_time(norm, stream.time) for norm in (self.cosmos.norm1, self.cosmos.norm3)]
        return stream.modulation + torch.cat(terms, 2)

    def apply_self_attention(self, tokens: Tensor, rope: Tensor, start_frame: int) -> Tensor:
        attention = self.cosmos.attn1
        query = _project_heads(attention, attention.to_q, tokens[:, start_frame:].contiguous())
        query = _apply_rope(apply_rms_norm(query, attention.norm_q), rope[start_frame:])
        key = _apply_rope(apply_rms_norm(_project_heads(attention, attention.to_k, tokens), attention.norm_k), rope)
        attended = compute_attention(query, key, _project_heads(attention, attention.to_v, tokens))
        return apply_linear(attention.to_out[0], attended).unflatten(1, (-1, tokens.shape[2]))

    def add_text_attention(self, tokens: Tensor, stream: Stream, start_frame: int) -> Tensor:
        attention = self.cosmos.attn2
        if attention is None:
            return tokens
        modulation = stream.modulation[:, :, :3] + project_time(self.cosmos.norm2, stream.time)
        shift, scale, gate = modulation[:, start_frame:].unsqueeze(3).unbind(2)
        value = _project_heads(attention, attention.to_v, stream.context)
        if value.shape[1] == 1:  # The softmax over a single key is 1 for every query.
            return torch.addcmul(tokens, attention.to_out[0](value.flatten(2))[:, None], gate)
        normalized = apply_modulated_layer_norm(tokens, shift, scale, self.eps)
        query = apply_rms_norm(_project_heads(attention, attention.to_q, normalized), attention.norm_q)
        key = apply_rms_norm(_project_heads(attention, attention.to_k, stream.context), attention.norm_k)
        attended = compute_attention(query, key, value, stream.context_counts.log()[:, None, None])
        return torch.addcmul(tokens, attention.to_out[0](attended).view(tokens.shape), gate)

    def apply_feed_forward(self, tokens: Tensor) -> Tensor:
        layers = self.cosmos.ff.net
        return apply_linear(layers[2], F.gelu(apply_linear(layers[0].proj, tokens)))


def project_time(norm: Any, time: Tensor) -> Tensor:
    """Return the low-rank terms (B, F, rows, D) that an adaptive ``norm`` computes from ``time`` (B, F, D)."""
    return norm.linear_2(norm.linear_1(F.silu(time))).float().unflatten(-1, (-1, time.shape[-1]))


def _project_heads(attention: Any, layer: Any, tokens: Tensor) -> Tensor:
    """Apply ``layer`` to ``tokens`` (B, ..., width), and return (B, tokens, heads, head size)."""
    return apply_linear(layer, tokens).flatten(1, -2).unflatten(-1, (attention.heads, -1))


def _apply_rope(heads: Tensor, rope: Tensor) -> Tensor:
    """Rotate channel i of each head with channel i + head size / 2, by the angles in ``rope`` (F, N, D / 2, 2)."""
    cos, sin = rope.reshape(*heads.shape[1:3], -1, 2).unbind(-1)
    real, imaginary = heads.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
