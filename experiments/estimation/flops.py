"""Count the floating-point operations of matrix products and convolutions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode


class Flops(NamedTuple):
    """The floating-point operations of one forward pass and its backward pass."""

    forward: int
    backward: int

    @property
    def total(self) -> int:
        """The sum of both passes."""
        return self.forward + self.backward


def count_flops(run_forward: Callable[[], torch.Tensor]) -> Flops:
    """Count ``run_forward`` and the backward pass from its output. The latter is zero if nothing needs a gradient."""
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        output = run_forward()
        forward = counter.get_total_flops()
        if output.requires_grad:
            output.sum().backward()
    return Flops(forward, counter.get_total_flops() - forward)
