"""The flow-matching loss, solvers and time shift, against closed-form answers."""

import pytest
import torch

from ioi_lightning.models import flow_matching


@pytest.mark.parametrize("solver", ["euler", "unipc"])
def test_exact_velocity_has_zero_loss_and_integrates_to_the_data(solver):
    data, noise = torch.randn(2, 2, 3, 4)

    def compute_exact_velocity(noisy_latents, tau):
        return (data - noisy_latents) / (1 - tau[:, None, None])

    loss, estimate = flow_matching.compute_loss(compute_exact_velocity, data, noise, torch.tensor([0.1, 0.8]))
    assert loss.max() < 1e-9
    torch.testing.assert_close(estimate, data)
    actual = flow_matching.sample_latents(compute_exact_velocity, noise, solver, 6, 3.0)
    torch.testing.assert_close(actual, data, atol=1e-2, rtol=0)


def test_shift_matches_wans_noise_schedule():
    noise_levels = torch.tensor([0.0, 0.25, 0.5, 1.0])
    shifted_levels = 1 - flow_matching.shift_flow_times(1 - noise_levels, 3.0)
    torch.testing.assert_close(shifted_levels, torch.tensor([0.0, 0.5, 0.75, 1.0]))
