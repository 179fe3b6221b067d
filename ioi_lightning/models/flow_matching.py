"""Flow matching in the paper's convention: z_tau = (1 - tau) noise + tau z, with velocity u = z - noise.

diffusers' schedulers reverse both time and sign: their timestep is 1000 (1 - tau), and they take -u.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

type VelocityField = Callable[[Tensor, Tensor], Tensor]
"""Maps noisy latents (B, ...) and flow times (B,) to the velocity u."""

type NoiseSchedule = float | tuple[float, float]
"""The shift of uniform flow times, as in ``shift_flow_times``, or the minimum and maximum of Karras sigmas."""

TIMESTEP_COUNT = 1000


def shift_flow_times(tau: Tensor, shift: float) -> Tensor:
    """Move flow times towards noise: with k = ``shift``, the noise level s = 1 - tau becomes k s / (1 + (k - 1) s)."""
    return tau / (shift - (shift - 1) * tau)


def compute_loss(velocity: VelocityField, latents: Tensor, noise: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    """Evaluate ``velocity`` at flow times ``tau``, between ``noise`` and ``latents``.

    Returns its (B,) mean squared error, and the detached estimate of ``latents`` to which it points.
    """
    times = tau.view(-1, *[1] * (latents.ndim - 1))
    noisy_latents = torch.lerp(noise, latents, times)
    predicted = velocity(noisy_latents, tau)
    loss = (predicted - (latents - noise)).square().flatten(1).mean(1)
    return loss, noisy_latents + (1 - times) * predicted.detach()


def apply_guidance(unconditional: VelocityField, conditional: VelocityField, scale: float) -> VelocityField:
    """Return the classifier-free guidance field ``unconditional + scale * (conditional - unconditional)``."""
    return lambda latents, tau: torch.lerp(unconditional(latents, tau), conditional(latents, tau), scale)


def sample_latents(velocity: VelocityField, noise: Tensor, solver: str, steps: int, schedule: NoiseSchedule) -> Tensor:
    """Integrate the flow ODE from ``noise`` at tau = 0 to data at tau = 1.

    Args:
        velocity: The velocity field.
        noise: (B, ...) the initial state.
        solver: ``"euler"`` or ``"unipc"``.
        steps: The number of evaluations of ``velocity``.
        schedule: The spacing of the flow times.
    """
    scheduler = _create_scheduler(solver, steps, schedule, noise.device)
    # UniPC truncates its timesteps to integers. Wan's pipelines use those, and Cosmos's the exact noise levels.
    noise_levels = scheduler.timesteps.float() / TIMESTEP_COUNT
    if isinstance(schedule, tuple):
        noise_levels = scheduler.sigmas.to(noise.device)
    latents = noise
    for timestep, noise_level in zip(scheduler.timesteps, noise_levels):
        tau = (1 - noise_level).expand(len(noise))
        model_output = -velocity(latents, tau)
        with torch.autocast(noise.device.type, enabled=False):
            latents = scheduler.step(model_output, timestep, latents, return_dict=False)[0]
    return latents


def _create_scheduler(solver: str, steps: int, schedule: NoiseSchedule, device: torch.device) -> Any:
    from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

    scheduler: Any
    create_unipc = partial(UniPCMultistepScheduler, prediction_type="flow_prediction", use_flow_sigmas=True)
    if isinstance(schedule, tuple):
        scheduler = create_unipc(use_karras_sigmas=True, sigma_min=schedule[0], sigma_max=schedule[1])
        scheduler.set_timesteps(steps, device=device)
        if solver == "euler":
            noise_levels = scheduler.sigmas[:-1].tolist()
            scheduler = FlowMatchEulerDiscreteScheduler()
            scheduler.set_timesteps(sigmas=noise_levels, device=device)
    elif solver == "unipc":
        scheduler = create_unipc(flow_shift=schedule)
        scheduler.set_timesteps(steps, device=device)
    else:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=schedule)
        # The default spacing would spend the last step on a noise level of almost zero.
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps, endpoint=False).tolist(), device=device)
    scheduler.set_begin_index(0)
    return scheduler
