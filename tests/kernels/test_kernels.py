"""The CPU kernels match torch's operators, in the forward and the backward pass."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ioi_lightning.kernels.gelu import gelu
from ioi_lightning.kernels.linear import linear, use_onednn_linear
from ioi_lightning.kernels.modulation import apply_modulated_layer_norm
from ioi_lightning.kernels.rotary import apply_rms_norm_and_rope


def make_random_tokens(seed):
    """Return tokens (B, F, N, D) of a random shape, with an even D."""
    torch.manual_seed(seed)
    batch_size, frame_count, token_count, pair_count = np.random.default_rng(seed).integers(1, (4, 4, 20, 40)).tolist()
    return 3 * torch.randn(batch_size, frame_count, token_count, 2 * pair_count + 2)


def compute_output_and_gradients(function, inputs, dtype):
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    output = function(*leaves)
    grad_output = torch.arange(output.numel()).cos().view(output.shape).to(dtype)
    return [output, *torch.autograd.grad(output, leaves, grad_output)]


def assert_matches_reference(kernel, reference, *inputs, tolerance=2e-5):
    """Compare ``kernel`` in float32 with ``reference`` in float64."""
    actual_tensors = compute_output_and_gradients(kernel, inputs, torch.float32)
    expected_tensors = compute_output_and_gradients(reference, inputs, torch.float64)
    for actual, expected in zip(actual_tensors, expected_tensors):
        assert (actual - expected).abs().max() <= tolerance * (1 + expected.abs().max())


@pytest.mark.parametrize("seed", range(6))
def test_modulated_layer_norm_matches_torch(seed):
    tokens = make_random_tokens(seed)
    shift, scale = torch.randn(2, *tokens[:, :, :1].shape)

    def compute_reference(tokens, shift, scale):
        return shift + F.layer_norm(tokens, tokens.shape[-1:], eps=1e-6) * (1 + scale)

    assert_matches_reference(partial(apply_modulated_layer_norm, eps=1e-6), compute_reference, tokens, shift, scale)


@pytest.mark.parametrize("seed", range(6))
def test_rms_norm_and_rope_match_complex_multiplication(seed):
    tokens = make_random_tokens(seed)
    angles = torch.randn(*tokens.shape[1:3], tokens.shape[3] // 2)

    def run_kernel(tokens, weight):
        norm = nn.RMSNorm(len(weight), 1e-6, elementwise_affine=False)
        del norm.weight
        norm.weight = weight
        return apply_rms_norm_and_rope(tokens, norm, torch.stack([angles.cos(), angles.sin()], -1))

    def compute_reference(tokens, weight):
        normalized = F.rms_norm(tokens, weight.shape, weight, 1e-6)
        rotated = torch.complex(normalized[..., ::2], normalized[..., 1::2]) * torch.exp(1j * angles.double())
        return torch.view_as_real(rotated).flatten(-2)

    assert_matches_reference(run_kernel, compute_reference, tokens, torch.randn(tokens.shape[-1]))


def test_float32_gelu_matches_torch_beyond_saturation():
    inputs = torch.linspace(-12, 12, 20001)
    assert_matches_reference(gelu, partial(F.gelu, approximate="tanh"), inputs, tolerance=2e-6)


def test_bfloat16_gelu_matches_torch_on_transposed_inputs():
    inputs = (3 * torch.randn(40, 50, generator=torch.Generator().manual_seed(0))).bfloat16().T.requires_grad_()
    actual = gelu(inputs)
    expected = F.gelu(inputs, approximate="tanh")
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0.008)
    actual_gradient = torch.autograd.grad(actual, inputs, inputs.detach())
    expected_gradient = torch.autograd.grad(expected, inputs, inputs.detach())
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=0.02)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_values_propagate(value):
    tokens = torch.ones(1, 1, 2, 4)
    tokens[0, 0, 0, 0] = value
    assert not gelu(tokens).isfinite().all()
    assert not apply_modulated_layer_norm(tokens, tokens[:, :, 1:], tokens[:, :, 1:], 1e-6).isfinite().all()


@pytest.mark.parametrize("is_strided", [False, True])
def test_large_linear_layer_matches_torch(is_strided):
    torch.manual_seed(0)
    inputs = torch.randn(3, 130, 70, 96)

    def select_view(inputs):
        return inputs.transpose(1, 2)[:, 1:] if is_strided else inputs

    def run_kernel(inputs, weight, bias):
        return linear(select_view(inputs), weight, bias).mul_(2)  # In place, like ReLU(inplace=True).

    def compute_reference(inputs, weight, bias):
        return 2 * F.linear(select_view(inputs), weight, bias)

    assert_matches_reference(run_kernel, compute_reference, inputs, torch.randn(33, 96), torch.randn(33))


def test_use_onednn_linear_preserves_keys_and_subclasses():
    class NegatedLinear(nn.Linear):
        def forward(self, inputs):
            return -super().forward(inputs)

    network = nn.Sequential(nn.Linear(256, 256), NegatedLinear(256, 256))
    inputs = torch.randn(100, 256)
    expected_output = network(inputs)
    expected_keys = list(network.state_dict())
    use_onednn_linear(network)
    assert list(network.state_dict()) == expected_keys
    torch.testing.assert_close(network(inputs), expected_output)
