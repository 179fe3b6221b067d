"""The learning rate schedules that ``model.schedule`` selects."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ioi_lightning.config.settings import ModelSettings


def create_scheduler(optimizer: Optimizer, settings: ModelSettings, total_steps: int) -> LambdaLR:
    """Return the scheduler of ``settings.schedule``, which must be stepped after each optimizer step."""
    if settings.schedule == "wsd":
        stable_steps = count_stable_steps(total_steps, settings.decay_fraction)
        return create_wsd_scheduler(optimizer, settings.warmup_steps, stable_steps, total_steps)
    return create_warmup_cosine_scheduler(optimizer, settings.warmup_steps, total_steps)


def count_stable_steps(total_steps: int, decay_fraction: float) -> int:
    """Return the number of steps before the decay of a warmup-stable-decay schedule, including the warm-up."""
    return total_steps - max(1, round(total_steps * decay_fraction))


def create_wsd_scheduler(optimizer: Optimizer, warmup_steps: int, stable_steps: int, total_steps: int) -> LambdaLR:
    """Return a linear warm-up, a constant phase, and the 1 - sqrt decay of Hägele et al. (2024).

    The learning rates up to the step index ``stable_steps`` do not depend on ``total_steps``, so a longer run can
    resume from a checkpoint after ``stable_steps`` steps.
    """

    def get_factor(step: int) -> float:
        warmup_factor = min(1, (step + 1) / max(1, warmup_steps))
        decay_progress = max(0, step - stable_steps) / (total_steps - stable_steps)
        return warmup_factor * max(0, 1 - math.sqrt(decay_progress))

    return LambdaLR(optimizer, get_factor)


def create_warmup_cosine_scheduler(optimizer: Optimizer, warmup_steps: int, total_steps: int) -> LambdaLR:
    """Return diffusers' linear warm-up and cosine decay, with the warm-up advanced by one step.

    The first step would otherwise have a learning rate of zero.
    """
    from diffusers.optimization import get_cosine_schedule_with_warmup

    get_factor = get_cosine_schedule_with_warmup(optimizer, warmup_steps, total_steps).lr_lambdas[0]
    return LambdaLR(optimizer, lambda step: get_factor(step + 1 if step < warmup_steps else step))
