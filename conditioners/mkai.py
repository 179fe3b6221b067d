"""URDF + MKAI (Multi-view Kinematic Aggregation and Injection): orthographic renders feed a side branch."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ioi_lightning.conditioner import Conditioner, Controls, Size, Spec, Stream, patchify
from ioi_lightning.controls.lookup import ControlName

from ._position_embedding import create_position_embedding
from ._side_branch import add_side_branch


class KinematicFusionEmbedder(nn.Module):
    """Add a temporal embedding to each view's latents, and merge the views with a two-layer MLP."""

    def __init__(self, spec: Spec, hidden_width: int) -> None:
        super().__init__()
        self.temporal = nn.Parameter(torch.zeros(spec.channels, spec.grid[0], 1, 1))
        self.merge = nn.Sequential(
            nn.Linear(spec.videos * spec.channels, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, hidden_width),
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Map ``latents`` (B, V, C, F, h, w) to (B, hidden_width, F, h, w)."""
        stacked_views = (latents + self.temporal).flatten(1, 2).movedim(1, -1)  # B F h w VC
        return self.merge(stacked_views).movedim(-1, 1)


class AlignmentEmbedder(nn.Module):
    """Patchify the fused latents into tokens of the backbone's width, and add a position embedding."""

    def __init__(self, spec: Spec, hidden_width: int) -> None:
        super().__init__()
        self.patch_size = spec.patch
        self.project = nn.Linear(hidden_width * spec.patch**2, spec.width)
        self.positions = create_position_embedding(spec)

    def forward(self, fused_latents: Tensor) -> Tensor:
        """Map ``fused_latents`` (B, hidden_width, F, h, w) to (B, F, N, D)."""
        return self.project(patchify(fused_latents, self.patch_size)) + self.positions


class MKAI(Conditioner):
    """Feed the fused renders, added to the input tokens, into a side branch.

    Args:
        spec: The shapes of the backbone and the controls.
        every: The interval between the backbone blocks that have a Kinematic Block.
        size: The channel count of the fused latents.
    """

    requires: ClassVar[tuple[ControlName, ...]] = ("triview",)
    reads = "videos"

    def __init__(self, spec: Spec, every: int = 2, size: Size = None) -> None:
        super().__init__(spec)
        hidden_width = size or 4 * spec.channels
        self.fusion = KinematicFusionEmbedder(spec, hidden_width)
        self.alignment = AlignmentEmbedder(spec, hidden_width)
        add_side_branch(self, every)

    def encode(self, controls: Controls) -> Tensor:
        return self.alignment(self.fusion(controls.videos))

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(side=stream.tokens + embedding)
