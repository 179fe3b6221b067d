"""Muon's Newton-Schulz orthogonalization."""

import torch

from ioi_lightning.optim.muon import orthogonalize


def test_orthogonalization_moves_singular_values_close_to_one():
    matrices = torch.randn(3, 40, 12, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 12)
    singular_values = torch.linalg.svdvals(orthogonalize(matrices))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25
