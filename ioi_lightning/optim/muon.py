"""One optimizer that applies Muon to weight matrices and AdamW to all other parameters, at one learning rate.

``torch.optim.Muon`` accepts only matrices, and always computes in bfloat16, which most CPUs emulate very slowly.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.99)
_ADAM_UPDATE_RMS = 0.2
"""The typical RMS of an AdamW update. Muon's updates are scaled to it, so that both can share a learning rate."""


def orthogonalize(matrices: Tensor, block_rows: int = 0) -> Tensor:
    """Move the singular values of each matrix towards 1, by five quintic Newton-Schulz iterations.

    Args:
        matrices: (count, rows, columns).
        block_rows: Splits the shorter axis into blocks of this size, which are orthogonalized independently. The cost
            is proportional to it. 0 means one block.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, block_rows).mT
    matrix_count, row_count, column_count = matrices.shape
    block_rows = min(block_rows or row_count, row_count)
    blocks = F.pad(matrices, (0, 0, 0, -row_count % block_rows)).reshape(-1, block_rows, column_count)
    blocks = blocks / (torch.linalg.vector_norm(blocks, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = blocks @ blocks.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        blocks = torch.baddbmm(blocks, polynomial, blocks, beta=3.4445)
    return blocks.view(matrix_count, -1, column_count)[:, :row_count]


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum for matrices, and AdamW for the other parameters.

    Args:
        parameters: The parameters to optimize, as one group.
        lr: The learning rate.
        weight_decay: The decoupled weight decay.
        dtype: The precision of the orthogonalization.
        block_rows: See ``orthogonalize``.
        matrix_ndim: Parameters with this many axes are matrices, with all axes but the first flattened.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        block_rows: int = 0,
        matrix_ndim: int = 2,
    ) -> None:
        self.dtype = dtype
        self.block_rows = block_rows
        self.matrix_ndim = matrix_ndim
        # Checkpoints index the optimizer state in this order.
        ordered_parameters = [parameter for batch in self._group_by_shape(parameters).values() for parameter in batch]
        super().__init__(ordered_parameters, {"lr": lr, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the result of ``closure``."""
        loss = closure() if closure else None
        for group in self.param_groups:
            self._update_group(group)
        return loss

    @torch.no_grad()
    def _update_group(self, group: dict[str, Any]) -> None:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        for shape, batch in self._group_by_shape(parameters).items():
            updates = self._compute_muon_updates(batch) if shape else map(self._compute_adam_update, batch)
            for parameter, update in zip(batch, updates):
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _group_by_shape(self, parameters: Iterable[nn.Parameter]) -> dict[tuple[int, ...], list[nn.Parameter]]:
        """Group matrices by shape for batched orthogonalization. All other parameters have the key ``()``."""
        batches: dict[tuple[int, ...], list[nn.Parameter]] = {}
        for parameter in parameters:
            shape = tuple(parameter.shape) if parameter.ndim == self.matrix_ndim else ()
            batches.setdefault(shape, []).append(parameter)
        return batches

    def _update_moment(self, parameter: Tensor, key: str, value: Tensor, decay: float) -> Tensor:
        """Update the exponential moving average ``state[parameter][key]`` with ``value``, and return it."""
        state = self.state[parameter]
        if key not in state:
            state[key] = torch.zeros_like(parameter)
        return state[key].lerp_(value, 1 - decay)

    def _compute_muon_updates(self, parameters: list[Any]) -> Tensor:
        directions = []
        for parameter in parameters:
            momentum = self._update_moment(parameter, "momentum", parameter.grad, _MOMENTUM)
            directions.append(parameter.grad.lerp(momentum, _MOMENTUM))
        stacked = torch.stack(directions).to(self.dtype)
        matrices = stacked.flatten(2)
        scale = _ADAM_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        return (orthogonalize(matrices, self.block_rows) * scale).reshape(stacked.shape)

    def _compute_adam_update(self, parameter: Any) -> Tensor:
        beta1, beta2 = _ADAM_BETAS
        state = self.state[parameter]
        step = state["count"] = state.get("count", 0) + 1
        first_moment = self._update_moment(parameter, "mean", parameter.grad, beta1) / (1 - beta1**step)
        second_moment = self._update_moment(parameter, "square", parameter.grad.square(), beta2) / (1 - beta2**step)
        return first_moment / (second_moment.sqrt() + 1e-8)
