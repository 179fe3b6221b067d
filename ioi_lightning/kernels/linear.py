"""Float32 linear layers through oneDNN. torch uses MKL by default, which runs at half the speed on recent AMD CPUs."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_IS_ONEDNN_SUPPORTED = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_MIN_MULTIPLY_ADDS = 2**22
"""Below this, oneDNN's setup overhead exceeds the gain."""


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute ``F.linear``, through oneDNN for large float32 inputs on an x86 CPU."""
    if (
        _IS_ONEDNN_SUPPORTED
        and not torch.compiler.is_compiling()
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() * len(weight) >= _MIN_MULTIPLY_ADDS
        and not torch.is_autocast_enabled("cpu")
    ):
        return _OneDnnLinearFunction.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def use_onednn_linear(network: nn.Module) -> None:
    """Make each ``nn.Linear`` in ``network`` call ``linear``. Subclasses and ``state_dict`` keys are unaffected."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = _OneDnnLinear


def _call_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        # Without detach, the output is a view, on which autograd forbids in-place operations.
        return _call_onednn(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inputs, weight = ctx.saved_tensors
        needs_grad_inputs, needs_grad_weight, needs_grad_bias = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        flat_grad = grad_output.view(-1, len(weight))
        return (
            _call_onednn(grad_output, weight.T) if needs_grad_inputs else None,
            _call_onednn(flat_grad.T, inputs.reshape(len(flat_grad), -1).T) if needs_grad_weight else None,
            flat_grad.sum(0) if needs_grad_bias else None,
        )


class _OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)
