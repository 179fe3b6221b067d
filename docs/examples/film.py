"""FiLM: before each block, the actions scale and shift every channel of their frame's tokens."""

from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Controls, Spec, Stream, zero_linear


class ScaleAndShift(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.project = zero_linear(hidden, 2 * width)

    def forward(self, block: nn.Module, stream: Stream, code: Tensor) -> Stream:
        scale, shift = self.project(code)[:, :, None].chunk(2, -1)  # B F 1 D
        return block(stream._replace(tokens=stream.tokens * (1 + scale) + shift))


class FiLM(Conditioner):
    requires = ("joints",)

    def __init__(self, spec: Spec, hidden: int = 256) -> None:
        super().__init__(spec)
        self.encoder = nn.Sequential(nn.Linear(spec.stride * spec.joints, hidden), nn.GELU())
        for index in range(spec.depth):
            self.wrap(index, ScaleAndShift(hidden, spec.width))

    def encode(self, controls: Controls) -> Tensor:
        return self.encoder(self.spec.by_latent_frame(controls.joints).flatten(2))  # B F hidden
