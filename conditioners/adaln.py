"""AdaLN, as in IRASim: a frame's action and flow time set the shift, scale and gate of every block."""

import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Size, Spec, Stream, zero_linear

from ._action_encoder import VectorConditioner


class ActionModulation(nn.Module):
    """Add an action-dependent offset to the modulation parameters of one block."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = zero_linear(spec.width, 6 * spec.width)

    def forward(self, block: nn.Module, stream: Stream, embedding: Tensor) -> Stream:
        offset = self.project(F.silu(stream.time + embedding[:, :, 0])).unflatten(-1, (6, -1))  # B F 6 D
        output = block(stream._replace(modulation=stream.modulation + offset))
        return stream._replace(tokens=output.tokens)


class AdaLN(VectorConditioner):
    """Modulate every block by the actions. ``size`` is the hidden width of the action encoder."""

    def __init__(self, spec: Spec, size: Size = None) -> None:
        super().__init__(spec, size=size)
        for index in range(spec.depth):
            self.wrap(index, ActionModulation(spec))
