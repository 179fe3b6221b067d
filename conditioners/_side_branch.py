"""The paper's Kinematic Blocks: a side branch of trainable copies of backbone blocks, as in VACE."""

from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Spec, Stream, zero_linear
from ioi_lightning.errors import InputError


class KinematicBlock(nn.Module):
    """Apply a copy of block ``index`` to ``stream.side``, and add its projection to the frozen block's output."""

    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__()
        self.side = spec.copy_block(index)
        self.hint = zero_linear(spec.width, spec.width)

    def forward(self, block: nn.Module, stream: Stream, embedding: Tensor) -> Stream:
        assert stream.side is not None
        side_tokens = self.side(stream._replace(tokens=stream.side)).tokens
        return stream._replace(tokens=block(stream).tokens + self.hint(side_tokens), side=side_tokens)


def add_side_branch(conditioner: Conditioner, every: int) -> None:
    """Wrap one block in ``every`` with a ``KinematicBlock``. ``conditioner.enter`` must set ``stream.side``."""
    if every < 1:
        raise InputError(f"conditioner.every is {every}, but must be at least 1.")
    for index in range(0, conditioner.spec.depth, every):
        conditioner.wrap(index, KinematicBlock(conditioner.spec, index))
