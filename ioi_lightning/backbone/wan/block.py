"""The layers of diffusers' ``WanTransformerBlock``, with faster kernels."""

import copy
from typing import Any

from torch import Tensor

from ioi_lightning.backbone.block import Block, apply_linear
from ioi_lightning.conditioner import Stream
from ioi_lightning.kernels.attention import compute_attention
from ioi_lightning.kernels.gelu import gelu
from ioi_lightning.kernels.rotary import apply_rms_norm, apply_rms_norm_and_rope


class WanBlock(Block):
    """Shares the weights of ``wan``, a ``WanTransformerBlock``."""

    def __init__(self, wan: Any, is_last: bool = False) -> None:
        super().__init__(wan.norm1.eps, is_last)
        self.wan = wan

    def copy_for_side_branch(self) -> WanBlock:
        wan = copy.deepcopy(self.wan).float().requires_grad_(True)
        wan.attn2 = wan.norm2 = None
        return type(self)(wan)

    def compute_modulation(self, stream: Stream) -> Tensor:
        return self.wan.scale_shift_table + stream.modulation

    def apply_feed_forward(self, tokens: Tensor) -> Tensor:
        layers = self.wan.ffn.net
        return apply_linear(layers[2], gelu(apply_linear(layers[0].proj, tokens)))

    def apply_self_attention(self, tokens: Tensor, rope: Tensor, start_frame: int) -> Tensor:
        attention = self.wan.attn1
        query = apply_linear(attention.to_q, tokens[:, start_frame:].contiguous())
        query = self._split_heads(apply_rms_norm_and_rope(query, attention.norm_q, rope[start_frame:]))
        key = apply_linear(attention.to_k, tokens)
        key = self._split_heads(apply_rms_norm_and_rope(key, attention.norm_k, rope))
        value = self._split_heads(apply_linear(attention.to_v, tokens))
        attended = compute_attention(query, key, value)
        return apply_linear(attention.to_out[0], attended).unflatten(1, (-1, tokens.shape[2]))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """View (B, F, N, D) as (B, F * N, heads, head size)."""
        head_count = self.wan.attn1.heads
        return tokens.view(len(tokens), -1, head_count, tokens.shape[-1] // head_count)

    def add_text_attention(self, tokens: Tensor, stream: Stream, start_frame: int) -> Tensor:
        attention = self.wan.attn2
        if attention is None:
            return tokens
        value = attention.to_v(stream.context)
        if value.shape[1] == 1:  # The softmax over a single key is 1 for every query.
            return tokens + attention.to_out[0](value)[:, None]
        query = apply_rms_norm(attention.to_q(self.wan.norm2(tokens)), attention.norm_q).flatten(1, 2)
        key = apply_rms_norm(attention.to_k(stream.context), attention.norm_k)
        query, key, value = (tensor.unflatten(-1, (attention.heads, -1)) for tensor in (query, key, value))
        # n identical keys are equivalent to one key with log(n) added to its logit.
        attended = compute_attention(query, key, value, stream.context_counts.log()[:, None, None])
        return tokens + attention.to_out[0](attended).view(tokens.shape)
