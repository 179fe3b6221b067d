"""Queries of a device's capabilities."""

import psutil
import torch


def has_bfloat16(device: str) -> bool:
    """Return whether ``device`` has bfloat16 units. Emulated bfloat16 is many times slower than float32."""
    if torch.device(device).type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def get_memory_bytes(device: torch.device | str) -> int:
    """Return the total memory of ``device``, including memory that is in use."""
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
