"""MKAI's side branch on joint vectors. Compared with ``mkai``, it separates geometry from parameter count."""

from torch import Tensor

from ioi_lightning.conditioner import Controls, Size, Spec, Stream

from ._action_encoder import VectorConditioner
from ._position_embedding import create_position_embedding
from ._side_branch import add_side_branch


class SideJoints(VectorConditioner):
    """Feed the action embedding, added to the input tokens, into a side branch.

    Args:
        spec: The shapes of the backbone and the controls.
        every: The interval between the backbone blocks that have a Kinematic Block.
        size: The hidden width of the action encoder.
    """

    def __init__(self, spec: Spec, every: int = 2, size: Size = None) -> None:
        super().__init__(spec, size=size)
        self.positions = create_position_embedding(spec)
        add_side_branch(self, every)

    def encode(self, controls: Controls) -> Tensor:
        return super().encode(controls) + self.positions

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(side=stream.tokens + embedding)
