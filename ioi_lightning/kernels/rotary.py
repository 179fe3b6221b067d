"""Fused RMS norm and rotary position embedding (RoPE), for Wan's queries and keys. The norm spans all heads."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.kernels.jit import can_use_jit_kernel, jit_kernel, to_numpy


def apply_rms_norm(tokens: Tensor, norm: nn.RMSNorm) -> Tensor:
    """Apply ``norm`` to ``tokens`` in float32."""
    return F.rms_norm(tokens.float(), tokens.shape[-1:], norm.weight.float(), norm.eps)


def apply_rms_norm_and_rope(tokens: Tensor, norm: nn.RMSNorm, rope: Tensor) -> Tensor:
    """Normalize ``tokens`` (B, F, N, D) and rotate each pair of channels, in float32.

    ``rope`` (F, N, D / 2, 2) holds the cosine and sine of each pair's angle.
    """
    if can_use_jit_kernel(tokens) and not rope.requires_grad:
        # FSDP cannot free the storage of a weight that has been exposed to NumPy, so pass a copy.
        weight = norm.weight.to(torch.float32, copy=True)
        return _RmsNormRope.apply(tokens.float(), weight, rope, norm.eps)
    pairs = apply_rms_norm(tokens, norm).unflatten(-1, (-1, 2))
    if not torch.compiler.is_compiling():
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope)).flatten(-2)
    # torch.compile cannot fuse a complex product with the norm.
    real, imaginary = pairs.unbind(-1)
    cos, sin = rope.unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2)


@jit_kernel
def _forward_kernel(
    tokens: np.ndarray, weight: np.ndarray, rope: np.ndarray, eps: np.float32, output: np.ndarray, scales: np.ndarray
) -> None:
    """Write ``output``, and each token's inverse RMS to ``scales``. ``rope`` interleaves cosines and sines."""
    token_count, width = tokens.shape
    for token in range(token_count):
        position = token % len(rope)
        sum_of_squares = np.float32(0)
        for i in range(width):
            sum_of_squares += tokens[token, i] * tokens[token, i]
        inverse_rms = np.float32(1) / np.sqrt(sum_of_squares / np.float32(width) + eps)
        scales[token] = inverse_rms
        for pair in range(width // 2):
            i = 2 * pair
            real = tokens[token, i] * weight[i] * inverse_rms
            imaginary = tokens[token, i + 1] * weight[i + 1] * inverse_rms
            output[token, i] = real * rope[position, i] - imaginary * rope[position, i + 1]
            output[token, i + 1] = real * rope[position, i + 1] + imaginary * rope[position, i]


@jit_kernel
def _backward_kernel(
    tokens: np.ndarray,
    weight: np.ndarray,
    rope: np.ndarray,
    scales: np.ndarray,
    grad_output: np.ndarray,
    grad_tokens: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    """Write ``grad_tokens``, and accumulate into ``grad_weight``."""
    token_count, width = tokens.shape
    grad_norm = np.empty(width, np.float32)  # The gradient of the norm's output, before the rotation.
    for token in range(token_count):
        position = token % len(rope)
        inverse_rms = scales[token]
        for pair in range(width // 2):
            i = 2 * pair
            cos, sin = rope[position, i], rope[position, i + 1]
            grad_real, grad_imaginary = grad_output[token, i], grad_output[token, i + 1]
            grad_norm[i] = grad_real * cos + grad_imaginary * sin
            grad_norm[i + 1] = grad_imaginary * cos - grad_real * sin
        grad_projection = np.float32(0)
        for i in range(width):
            weight_term = grad_norm[i] * tokens[token, i] * inverse_rms
            grad_weight[i] += weight_term
            grad_projection += weight_term * weight[i]
        grad_projection *= inverse_rms / np.float32(width)
        for i in range(width):
            grad_tokens[token, i] = inverse_rms * (grad_norm[i] * weight[i] - tokens[token, i] * grad_projection)


def _to_matrix(tensor: Tensor, width: int) -> np.ndarray:
    return to_numpy(tensor).reshape(-1, width)


class _RmsNormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
        width = len(weight)
        output = tokens.new_empty(tokens.shape)
        scales = tokens.new_empty(tokens.numel() // width)
        inputs = _to_matrix(tokens, width), to_numpy(weight), _to_matrix(rope, width), np.float32(eps)
        _forward_kernel(*inputs, _to_matrix(output, width), scales.numpy())
        ctx.save_for_backward(tokens, weight, rope, scales)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        tokens, weight, rope, scales = ctx.saved_tensors
        width = len(weight)
        grad_tokens = tokens.new_empty(tokens.shape)
        grad_weight = weight.new_zeros(width)
        inputs = _to_matrix(tokens, width), to_numpy(weight), _to_matrix(rope, width), to_numpy(scales)
        _backward_kernel(*inputs, _to_matrix(grad_output, width), _to_matrix(grad_tokens, width), grad_weight.numpy())
        return grad_tokens, grad_weight, None, None
