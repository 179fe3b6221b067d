"""The residual block of ``hand_window``'s MLPs."""

import torch.nn.functional as F
from torch import Tensor, nn


class GatedResidualBlock(nn.Module):
    """A pre-norm SwiGLU feed-forward layer with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.proj_in = nn.Linear(width, 2 * width)
        self.proj_out = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        gate, value = self.proj_in(self.norm(features)).chunk(2, -1)
        return features + self.proj_out(F.silu(gate) * value)
