"""Shared configuration of the Numba kernels, which fuse a block's element-wise operations.

At small widths on a CPU, these operations cost as much as the matrix products. A fused kernel makes one pass over
memory where torch makes several, but is single-threaded.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor

_MAX_THREADS = 4
"""With more threads, torch's parallel kernels are faster."""

# These fastmath flags allow vectorized reductions but preserve NaN and infinity, so divergence is still detected.
jit_kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


def can_use_jit_kernel(tensor: Tensor) -> bool:
    """Return whether a Numba kernel supports ``tensor`` and is expected to be faster than torch."""
    return (
        tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.bfloat16)
        and not torch.compiler.is_compiling()
        and torch.get_num_threads() <= _MAX_THREADS
    )


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a contiguous float32 array, which shares the memory of ``tensor`` if that is contiguous float32 too."""
    return tensor.detach().float().contiguous().numpy()
