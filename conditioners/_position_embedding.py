"""Learned absolute position embeddings. The backbone's RoPE is relative, so its tokens do not encode their position."""

import torch
from torch import nn

from ioi_lightning.conditioner import Spec


def create_position_embedding(spec: Spec) -> nn.Parameter:
    """Return an (N, D) embedding. It is initialized to random Fourier features, so neighboring tokens start similar."""
    _, rows, columns = spec.grid
    coordinates = torch.cartesian_prod(torch.arange(rows) / rows, torch.arange(columns) / columns)
    frequencies = 6 * torch.randn(2, spec.width)
    phases = 2 * torch.pi * torch.rand(spec.width)
    return nn.Parameter(torch.sin(coordinates @ frequencies + phases))
