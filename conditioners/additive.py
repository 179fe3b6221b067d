"""Additive injection: before every block, a frame's action embedding is added to all of that frame's tokens."""

from torch import Tensor, nn

from ioi_lightning.conditioner import Size, Spec, Stream, zero_linear

from ._action_encoder import VectorConditioner


class AdditiveInjection(nn.Module):
    """Add a projection of the action embedding to the input of one block."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = zero_linear(spec.width, spec.width)

    def forward(self, block: nn.Module, stream: Stream, embedding: Tensor) -> Stream:
        return block(stream._replace(tokens=stream.tokens + self.project(embedding)))


class Additive(VectorConditioner):
    """Add the actions to the input of every block. ``size`` is the hidden width of the action encoder."""

    def __init__(self, spec: Spec, size: Size = None) -> None:
        super().__init__(spec, size=size)
        for index in range(spec.depth):
            self.wrap(index, AdditiveInjection(spec))
