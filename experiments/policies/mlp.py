"""The multilayer perceptron of the bundled policies and judge, and its training loop."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

_HIDDEN_DIM = 128
_BATCH_SIZE = 128
_MAX_LEARNING_RATE = 1e-2


class MLP(nn.Module):
    """Two hidden layers with SiLU activations, on standardized inputs. The initialization has a fixed seed."""

    mean: Tensor
    std: Tensor

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(input_dim))
        self.register_buffer("std", torch.ones(input_dim))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.layers = nn.Sequential(
                nn.Linear(input_dim, _HIDDEN_DIM),
                nn.SiLU(),
                nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM),
                nn.SiLU(),
                nn.Linear(_HIDDEN_DIM, output_dim),
            )

    @classmethod
    def from_state_dict(cls, state_dict: dict[str, Tensor]) -> Self:
        """Build a network whose dimensions and weights are those of ``state_dict``."""
        network = cls(len(state_dict["mean"]), len(state_dict["layers.4.bias"]))
        network.load_state_dict(state_dict)
        return network

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (..., input_dim) to (..., output_dim)."""
        return self.layers((inputs - self.mean) / self.std)

    @torch.no_grad()
    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Run ``forward`` on a NumPy array, without gradients."""
        return self(torch.from_numpy(inputs).float()).numpy()


def train_mlp(
    inputs: np.ndarray,
    targets: np.ndarray,
    noise_std: np.ndarray,
    loss_function: Callable[[Tensor, Tensor], Tensor],
    step_count: int,
) -> MLP:
    """Train a new ``MLP`` to map ``inputs`` (N, input_dim) to ``targets`` (N, output_dim).

    Args:
        noise_std: (input_dim,) standard deviations of the Gaussian noise that is added to the inputs in each step.
        loss_function: Maps predictions and targets to a scalar.
    """
    x, y, noise_scale = (torch.from_numpy(array).float() for array in (inputs, targets, noise_std))
    network = MLP(x.shape[1], y.shape[1])
    network.mean = x.mean(0)
    network.std = (x.var(0, correction=0) + noise_scale**2 + 1e-4).sqrt()
    generator = torch.Generator().manual_seed(0)
    batch_indices = iter(torch.randint(len(x), (step_count, _BATCH_SIZE), generator=generator))

    def compute_batch_loss() -> Tensor:
        indices = next(batch_indices)
        noise = noise_scale * torch.randn(_BATCH_SIZE, x.shape[1], generator=generator)
        return loss_function(network(x[indices] + noise), y[indices])

    minimize_loss(network, compute_batch_loss, step_count)
    return network


@torch.enable_grad()
def minimize_loss(network: nn.Module, compute_batch_loss: Callable[[], Tensor], step_count: int) -> None:
    """Train ``network`` with AdamW and a one-cycle schedule. Each call of ``compute_batch_loss`` samples a batch."""
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _MAX_LEARNING_RATE, step_count, pct_start=0.05)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_batch_loss().backward()
        optimizer.step()
        scheduler.step()
