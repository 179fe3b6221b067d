"""Weights in safetensors files, optionally quantized to int8 with one scale per row."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_SCALE_SUFFIX = "/scale"
_INT8_MAX = 127


def quantize_to_int8(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Quantize the tensors with two or more dimensions. The error is at most 1/254 of a row's largest magnitude."""
    quantized = dict(weights)
    for name, weight in weights.items():
        if weight.ndim > 1:
            row_max = weight.float().abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
            quantized[name + _SCALE_SUFFIX] = row_max.clamp(min=1e-12) / _INT8_MAX
            quantized[name] = (weight / quantized[name + _SCALE_SUFFIX]).round().char().contiguous()
    return quantized


def read_weights(path: Path) -> dict[str, Tensor]:
    """Load a safetensors file, and dequantize what ``quantize_to_int8`` stored."""
    from safetensors.torch import load_file

    weights = load_file(path)
    for name in [name for name in weights if name + _SCALE_SUFFIX in weights]:
        weights[name] = weights[name] * weights.pop(name + _SCALE_SUFFIX)
    return weights
