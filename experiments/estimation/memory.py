"""Check that a training step fits in device memory, and suggest settings if it does not."""

from typing import Literal

from experiments.config import RunConfig
from experiments.estimation.workload import StepConfig, Workload
from ioi_lightning.errors import InputError

OUT_OF_MEMORY_MESSAGE = (
    "The GPU ran out of memory. Stop other processes on it, raise trainer.accumulate_grad_batches, set "
    "model.gradient_checkpointing=true, or lower metrics.batch_size. None of these changes the result."
)

_CHECKPOINTING_THRESHOLD = 0.85
"""``model.gradient_checkpointing=auto`` enables checkpointing above this fraction of the device's memory."""
_MAX_WORLD_SIZE = 64


def build_step_config(config: RunConfig, use_bfloat16: bool) -> StepConfig:
    """Return the optimizer step that ``config`` describes, without gradient checkpointing."""
    trainer = config.trainer
    return StepConfig(
        batch_size=config.data.batch_size,
        world_size=trainer.world_size,
        accumulation_steps=trainer.accumulate_grad_batches,
        use_bfloat16=use_bfloat16,
        use_fsdp=trainer.strategy == "fsdp",
        use_ema=bool(config.model.ema_decay),
    )


def resolve_gradient_checkpointing(
    workload: Workload, step: StepConfig, gradient_checkpointing: bool | Literal["auto"], capacity_bytes: float
) -> StepConfig:
    """Return ``step`` with the setting ``gradient_checkpointing``, where ``"auto"`` depends on the memory estimate."""
    if gradient_checkpointing == "auto":
        required_bytes = workload.estimate_memory_bytes(step.replace(gradient_checkpointing=False))
        gradient_checkpointing = required_bytes > _CHECKPOINTING_THRESHOLD * capacity_bytes
    return step.replace(gradient_checkpointing=gradient_checkpointing)


def find_min_accumulation_steps(workload: Workload, step: StepConfig, capacity_bytes: float) -> int | None:
    """Return the smallest divisor of the per-device batch size with which ``step`` fits, or None if there is none."""
    device_batch_size = step.batch_size // step.world_size
    for accumulation_steps in range(1, device_batch_size + 1):
        if device_batch_size % accumulation_steps:
            continue
        if workload.estimate_memory_bytes(step.replace(accumulation_steps=accumulation_steps)) <= capacity_bytes:
            return accumulation_steps
    return None


def get_memory_hint(workload: Workload, step: StepConfig, capacity_bytes: float) -> str | None:
    """Return a sentence with the settings that make ``step`` fit, or None if it already fits.

    Try gradient accumulation first, then gradient checkpointing, and then FSDP over more devices.
    """
    if workload.estimate_memory_bytes(step) <= capacity_bytes:
        return None
    if accumulation_steps := find_min_accumulation_steps(workload, step, capacity_bytes):
        return f"Set trainer.accumulate_grad_batches={accumulation_steps}, which gives the same result."

    checkpointed_step = step.replace(gradient_checkpointing=True)
    if accumulation_steps := find_min_accumulation_steps(workload, checkpointed_step, capacity_bytes):
        return (
            f"Set model.gradient_checkpointing=true and trainer.accumulate_grad_batches={accumulation_steps}, which "
            "give the same result."
        )

    smaller_model_hint = "choose a smaller backbone or data.size, or for a side branch a higher conditioner.every."
    for world_size in range(2, _MAX_WORLD_SIZE + 1):
        if step.batch_size % world_size:
            continue
        sharded_step = checkpointed_step.replace(world_size=world_size, use_fsdp=True)
        if accumulation_steps := find_min_accumulation_steps(workload, sharded_step, capacity_bytes):
            return (
                f"Shard the model over {world_size} devices, with trainer.devices={world_size} trainer.strategy=fsdp "
                f"trainer.accumulate_grad_batches={accumulation_steps} model.gradient_checkpointing=true. "
                f"Or {smaller_model_hint}"
            )
    return f"A single clip does not fit, so {smaller_model_hint}"


def check_fits_in_memory(workload: Workload, step: StepConfig, capacity_bytes: float, name: str = "Training") -> None:
    """Raise ``InputError`` with a hint if ``step`` does not fit. ``name`` is the subject of the message."""
    if hint := get_memory_hint(workload, step, capacity_bytes):
        required_bytes = workload.estimate_memory_bytes(step)
        raise InputError(
            f"{name} needs about {required_bytes / 1e9:.1f} GB for a micro-batch of {step.micro_batch_size} clip(s), "
            f"but the device has {capacity_bytes / 1e9:.1f} GB. {hint}"
        )
