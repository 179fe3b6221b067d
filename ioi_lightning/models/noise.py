"""Per-clip noise that is independent of global generators, and so identical across arms, ranks and restarts."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

type NoiseId = int | tuple[int, ...]
"""Identifies a clip, or a chunk of a rollout."""


class NoisePurpose(IntEnum):
    """Selects one of a clip's independent random streams. The values are part of the seed."""

    TRAINING = 0
    SAMPLING = 1
    HISTORY = 2


def sample_clip_noise(
    seed: int, purpose: NoisePurpose, ids: Sequence[NoiseId], shape: Sequence[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return Gaussian noise (B, *shape) and uniform samples (2, B), from one generator for each of the B ``ids``."""
    # The trailing 1 distinguishes the ids (k,) and (k, 0), because NumPy pads seeds with zeros.
    generators = [np.random.default_rng([seed, int(purpose), *np.atleast_1d(noise_id), 1]) for noise_id in ids]
    uniform = np.stack([generator.random(2, np.float32) for generator in generators], 1)
    noise = np.stack([generator.standard_normal(tuple(shape), np.float32) for generator in generators])
    return torch.from_numpy(noise).to(device), torch.from_numpy(uniform).to(device)
