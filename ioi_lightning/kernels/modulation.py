"""Fused adaptive layer norm (adaLN), with one shift and one scale per latent frame."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ioi_lightning.kernels.jit import can_use_jit_kernel, jit_kernel, to_numpy

_ONE = np.float32(1)


def apply_modulated_layer_norm(tokens: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
    """Compute ``shift + layer_norm(tokens) * (1 + scale)`` in float32.

    ``tokens`` is (B, F, N, D), and ``shift`` and ``scale`` are (B, F, 1, D). Under autocast, the result is cast once
    here instead of by each layer that reads it.
    """
    if can_use_jit_kernel(tokens) and shift.shape == scale.shape == tokens[:, :, :1].shape:
        output = _ModulatedLayerNorm.apply(tokens.float(), shift.float(), scale.float(), eps)
    else:
        output = torch.addcmul(shift, F.layer_norm(tokens, tokens.shape[-1:], eps=eps), 1 + scale)
    device_type = tokens.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return output.to(torch.get_autocast_dtype(device_type))
    return output


@jit_kernel
def _forward_kernel(
    tokens: np.ndarray, shift: np.ndarray, scale: np.ndarray, eps: np.float32, output: np.ndarray, moments: np.ndarray
) -> None:
    """Write ``output``, and each token's mean and inverse standard deviation to ``moments``."""
    frame_count, token_count, width = tokens.shape
    for frame in range(frame_count):
        for token in range(token_count):
            total = np.float32(0)
            for i in range(width):
                total += tokens[frame, token, i]
            mean = total / np.float32(width)
            sum_of_squares = np.float32(0)
            for i in range(width):
                sum_of_squares += (tokens[frame, token, i] - mean) * (tokens[frame, token, i] - mean)
            inverse_std = _ONE / np.sqrt(sum_of_squares / np.float32(width) + eps)
            moments[frame, token, 0] = mean
            moments[frame, token, 1] = inverse_std
            for i in range(width):
                normalized = (tokens[frame, token, i] - mean) * inverse_std
                output[frame, token, i] = shift[frame, i] + normalized * (_ONE + scale[frame, i])


@jit_kernel
def _backward_kernel(
    tokens: np.ndarray,
    scale: np.ndarray,
    moments: np.ndarray,
    grad_output: np.ndarray,
    grad_tokens: np.ndarray,
    grad_shift: np.ndarray,
    grad_scale: np.ndarray,
) -> None:
    """Write ``grad_tokens``, and accumulate into ``grad_shift`` and ``grad_scale``."""
    frame_count, token_count, width = tokens.shape
    for frame in range(frame_count):
        for token in range(token_count):
            mean = moments[frame, token, 0]
            inverse_std = moments[frame, token, 1]
            grad_mean = np.float32(0)
            grad_projection = np.float32(0)
            for i in range(width):
                normalized = (tokens[frame, token, i] - mean) * inverse_std
                grad_normalized = grad_output[frame, token, i] * (_ONE + scale[frame, i])
                grad_mean += grad_normalized
                grad_projection += grad_normalized * normalized
            grad_mean /= np.float32(width)
            grad_projection /= np.float32(width)
            for i in range(width):
                normalized = (tokens[frame, token, i] - mean) * inverse_std
                grad_normalized = grad_output[frame, token, i] * (_ONE + scale[frame, i])
                centered_grad = grad_normalized - grad_mean
                grad_tokens[frame, token, i] = inverse_std * (centered_grad - normalized * grad_projection)
            for i in range(width):
                grad_shift[frame, i] += grad_output[frame, token, i]
                grad_scale[frame, i] += grad_output[frame, token, i] * (tokens[frame, token, i] - mean) * inverse_std


def _to_token_array(tensor: Tensor) -> np.ndarray:
    """Convert (B, F, N, width) to an array (B * F, N, width)."""
    return to_numpy(tensor).reshape(-1, *tensor.shape[2:])


def _to_frame_array(tensor: Tensor) -> np.ndarray:
    """Convert (B, F, 1, D) to an array (B * F, D)."""
    return to_numpy(tensor).reshape(-1, tensor.shape[-1])


class _ModulatedLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        output = tokens.new_empty(tokens.shape)
        moments = tokens.new_empty(*tokens.shape[:3], 2)
        inputs = _to_token_array(tokens), _to_frame_array(shift), _to_frame_array(scale), np.float32(eps)
        _forward_kernel(*inputs, _to_token_array(output), _to_token_array(moments))
        ctx.save_for_backward(tokens, scale, moments)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        tokens, scale, moments = ctx.saved_tensors
        grad_tokens = tokens.new_empty(tokens.shape)
        grad_shift = scale.new_zeros(scale.shape)
        grad_scale = scale.new_zeros(scale.shape)
        inputs = _to_token_array(tokens), _to_frame_array(scale), _to_token_array(moments), _to_token_array(grad_output)
        outputs = _to_token_array(grad_tokens), _to_frame_array(grad_shift), _to_frame_array(grad_scale)
        _backward_kernel(*inputs, *outputs)
        return grad_tokens, grad_shift, grad_scale, None
