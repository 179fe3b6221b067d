"""Channel concatenation: the latents of the video controls become additional input channels.

Adding a zero-initialized projection of them is equivalent to widening the patch embedding with zero weights.
"""

from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Controls, Size, Spec, Stream, patchify, zero_linear


class Channels(Conditioner):
    """Add the projected control latents to the input tokens. ``size`` inserts two hidden layers of that width."""

    requires = ("perspective",)
    reads = "videos"

    def __init__(self, spec: Spec, size: Size = None) -> None:
        super().__init__(spec)
        input_width = spec.videos * spec.channels * spec.patch**2
        layers = [nn.Linear(input_width, size), nn.GELU(), nn.Linear(size, size), nn.GELU()] if size else []
        self.hidden = nn.Sequential(*layers)
        self.project = zero_linear(size or input_width, spec.width)

    def encode(self, controls: Controls) -> Tensor:
        patches = patchify(controls.videos.flatten(1, 2), self.spec.patch)
        return self.project(self.hidden(patches))  # B F N D

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(tokens=stream.tokens + embedding)
