"""Create the optimizer that ``model.optimizer`` selects."""

import torch
from torch import nn

from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.optim.muon import Muon


def create_optimizer(
    parameters: list[nn.Parameter], settings: ModelSettings, use_bfloat16: bool
) -> torch.optim.Optimizer:
    """Return Muon or AdamW for ``parameters``. ``use_bfloat16`` sets the precision of Muon's orthogonalization."""
    if settings.optimizer == "muon":
        dtype = torch.bfloat16 if use_bfloat16 else torch.float32
        return Muon(parameters, settings.lr, settings.weight_decay, dtype, settings.muon_rows)
    # Lightning rejects gradient clipping with fused=True.
    return torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay)
