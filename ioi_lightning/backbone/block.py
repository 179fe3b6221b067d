"""The base class of a family's transformer blocks, with one flow time per latent frame."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from ioi_lightning.conditioner import Stream
from ioi_lightning.kernels.linear import linear
from ioi_lightning.kernels.modulation import apply_modulated_layer_norm


class Block(nn.Module, ABC):
    """Map a ``Stream`` to a ``Stream`` by modulated self-attention, text attention and a feed-forward layer.

    Args:
        eps: The epsilon of the layer norms.
        is_last: Skips the update of the history tokens, which no later layer reads.
    """

    def __init__(self, eps: float, is_last: bool) -> None:
        super().__init__()
        self.eps = eps
        self.is_last = is_last

    @abstractmethod
    def copy_for_side_branch(self) -> Block:
        """Return a trainable float32 copy without text attention."""

    @abstractmethod
    def compute_modulation(self, stream: Stream) -> Tensor:
        """Return (B, F, 6, D): ``stream.modulation`` plus this block's own terms."""

    @abstractmethod
    def apply_self_attention(self, tokens: Tensor, rope: Tensor, start_frame: int) -> Tensor:
        """Attend to all of ``tokens`` (B, F, N, D), and return the outputs of the frames from ``start_frame`` on."""

    @abstractmethod
    def add_text_attention(self, tokens: Tensor, stream: Stream, start_frame: int) -> Tensor:
        """Return ``tokens``, which are the frames from ``start_frame`` on, plus their attention to the text."""

    @abstractmethod
    def apply_feed_forward(self, tokens: Tensor) -> Tensor:
        """Return the output of the feed-forward layer for normalized ``tokens``."""

    def forward(self, stream: Stream) -> Stream:
        start_frame = stream.history if self.is_last else 0
        modulation = self.compute_modulation(stream).unsqueeze(3)  # B F 6 1 D
        normalized = apply_modulated_layer_norm(stream.tokens, modulation[:, :, 0], modulation[:, :, 1], self.eps)
        _, _, attention_gate, ffn_shift, ffn_scale, ffn_gate = modulation[:, start_frame:].unbind(2)

        tokens = stream.tokens[:, start_frame:]
        tokens = torch.addcmul(tokens, self.apply_self_attention(normalized, stream.rope, start_frame), attention_gate)
        tokens = self.add_text_attention(tokens, stream, start_frame)
        normalized = apply_modulated_layer_norm(tokens, ffn_shift, ffn_scale, self.eps)
        tokens = torch.addcmul(tokens, self.apply_feed_forward(normalized), ffn_gate)

        if start_frame:
            tokens = torch.cat([stream.tokens[:, :start_frame], tokens], 1)
        # In torch 2.11, torch.compile loses the result of stream._replace.
        return Stream(tokens, *stream[1:])


def apply_linear(layer: Any, tokens: Tensor) -> Tensor:
    """Apply a linear ``layer``. A high-rank LoRA is merged into the weight first, since one product is then faster."""
    if not hasattr(layer, "lora_A"):
        return layer(tokens)
    ((adapter_name, rank),) = layer.r.items()
    out_features, in_features = layer.weight.shape
    if 3 * rank * (in_features + out_features) < in_features * out_features:
        return layer(tokens)
    return linear(tokens, layer.weight + layer.get_delta_weight(adapter_name), layer.bias)
