"""``mkai_plus`` with a side branch that starts from the context frames, so that its tokens contain no noise.

Each side token is initialized from the first and the last context frame at the same position. The branch then only has
to predict how the robot changes that position.
"""

from torch import Tensor, nn

from ioi_lightning.conditioner import Size, Spec, Stream

from .mkai_plus import MKAIPlus


class MKAIAnchored(MKAIPlus):
    """Feed the fused renders, added to a projection of the context tokens, into a side branch."""

    def __init__(self, spec: Spec, every: int = 2, size: Size = None) -> None:
        super().__init__(spec, every, size)
        self.anchor = nn.Linear(2 * spec.width, spec.width)

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        context_tokens = stream.tokens[:, [0, stream.history - 1]].transpose(1, 2).flatten(2)  # B N 2D
        return stream._replace(side=(self.anchor(context_tokens)[:, None] + embedding).float())
