"""The grid of ``hand_window``'s feature maps, which subdivides each token into square cells."""

import torch
import torch.nn.functional as F
from torch import Tensor

CELLS_PER_SIDE = 4
"""The number of cells along each side of a token."""


def compute_cell_centers(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the (rows, columns, 2) x and y of the cell centers, normalized to [-1, 1] as for ``grid_sample``."""
    y = (2 * torch.arange(rows, device=device) + 1) / rows - 1
    x = (2 * torch.arange(columns, device=device) + 1) / columns - 1
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def group_cells_by_token(feature_maps: Tensor) -> Tensor:
    """Rearrange ``feature_maps`` (B, C, rows, columns) to (B, N, C * CELLS_PER_SIDE**2)."""
    return F.pixel_unshuffle(feature_maps, CELLS_PER_SIDE).flatten(2).mT
