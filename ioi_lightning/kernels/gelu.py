"""GELU with the tanh approximation. On a CPU, torch's tanh costs as much as the adjacent matrix products.

bfloat16 inputs use a lookup table, and float32 inputs a rational approximation that is accurate to float32 precision.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ioi_lightning.kernels.jit import can_use_jit_kernel, jit_kernel, to_numpy

_LINEAR_COEFFICIENT = np.float32(np.sqrt(2 / np.pi))
_CUBIC_COEFFICIENT = np.float32(0.044715 * np.sqrt(2 / np.pi))
_SATURATION_LIMIT = np.float32(5.2)
"""Beyond this magnitude, the normal CDF rounds to 0 or 1."""
_ONE = np.float32(1)
_HALF = np.float32(0.5)


def gelu(inputs: Tensor) -> Tensor:
    """Compute ``F.gelu(inputs, approximate="tanh")``."""
    if not can_use_jit_kernel(inputs):
        return F.gelu(inputs, approximate="tanh")
    if inputs.dtype == torch.bfloat16:
        return _LookupGelu.apply(inputs)
    return _RationalGelu.apply(inputs)


@jit_kernel
def _compute_gelu_tanh(x: np.float32) -> np.float32:
    """Return tanh(u) for GELU's cubic u(x): Lambert's continued fraction at u / 4, then two double-angle steps."""
    quarter = np.float32(0.25) * x * (_LINEAR_COEFFICIENT + _CUBIC_COEFFICIENT * x * x)
    square = quarter * quarter
    numerator = quarter * (np.float32(10395) + square * (np.float32(1260) + square * np.float32(21)))
    denominator = np.float32(10395) + square * (np.float32(4725) + square * (np.float32(210) + square))
    quarter_tanh = numerator / denominator
    half_numerator = quarter_tanh + quarter_tanh
    half_denominator = _ONE + quarter_tanh * quarter_tanh
    sum_of_squares = half_denominator * half_denominator + half_numerator * half_numerator
    return (half_numerator + half_numerator) * half_denominator / sum_of_squares


@jit_kernel
def _forward_kernel(inputs: np.ndarray, output: np.ndarray) -> None:
    for index in range(len(inputs)):
        x = inputs[index]
        output[index] = _HALF * x * (_ONE + _compute_gelu_tanh(min(max(x, -_SATURATION_LIMIT), _SATURATION_LIMIT)))


@jit_kernel
def _backward_kernel(inputs: np.ndarray, grad_output: np.ndarray, grad_inputs: np.ndarray) -> None:
    for index in range(len(inputs)):
        x = min(max(inputs[index], -_SATURATION_LIMIT), _SATURATION_LIMIT)
        tanh = _compute_gelu_tanh(x)
        cubic_derivative = _LINEAR_COEFFICIENT + np.float32(3) * _CUBIC_COEFFICIENT * x * x
        grad_inputs[index] = grad_output[index] * _HALF * (_ONE + tanh + x * (_ONE - tanh * tanh) * cubic_derivative)


class _RationalGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        output = inputs.new_empty(inputs.shape)
        _forward_kernel(to_numpy(inputs).ravel(), output.numpy().ravel())
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        (inputs,) = ctx.saved_tensors
        grad_inputs = grad_output.new_empty(grad_output.shape)
        _backward_kernel(to_numpy(inputs).ravel(), to_numpy(grad_output).ravel(), grad_inputs.numpy().ravel())
        return grad_inputs


def _to_bit_patterns(tensor: Tensor) -> np.ndarray:
    return tensor.detach().flatten().view(torch.uint16).numpy()


@cache
def _get_lookup_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return the bit patterns of torch's GELU and of its derivative, for all 65,536 bfloat16 values."""
    inputs = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    derivatives = torch.ops.aten.gelu_backward(torch.ones_like(inputs), inputs, approximate="tanh")
    return _to_bit_patterns(F.gelu(inputs, approximate="tanh")), _to_bit_patterns(derivatives)


@jit_kernel
def _gather_kernel(table: np.ndarray, indices: np.ndarray, output: np.ndarray) -> None:
    for position in range(len(indices)):
        output[position] = table[indices[position]]


def _apply_lookup_table(table: np.ndarray, inputs: Tensor) -> Tensor:
    output = inputs.new_empty(inputs.shape)
    _gather_kernel(table, _to_bit_patterns(inputs), _to_bit_patterns(output))
    return output


class _LookupGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        value_table, _ = _get_lookup_tables()
        return _apply_lookup_table(value_table, inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:  # type: ignore[override]
        (inputs,) = ctx.saved_tensors
        _, derivative_table = _get_lookup_tables()
        return _apply_lookup_table(derivative_table, inputs).mul_(grad_output)
