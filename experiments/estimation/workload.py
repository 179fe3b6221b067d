"""Estimate the device memory of a training step from the model's shapes."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from experiments.config.plan import Plan
from experiments.estimation.meta_model import MetaModel
from ioi_lightning.backbone.adapter import Backbone
from ioi_lightning.conditioner import Conditioner

# The bytes that one block saves for the backward pass, per token and channel, in bfloat16 with float32 residuals.
_BLOCK_ACTIVATION_BYTES = 60
_CHECKPOINTED_BLOCK_ACTIVATION_BYTES = 5


@dataclass(frozen=True)
class StepConfig:
    """The settings that determine the memory of one optimizer step."""

    batch_size: int
    """The number of clips per optimizer step, over all devices."""
    world_size: int = 1
    accumulation_steps: int = 1
    gradient_checkpointing: bool = False
    use_bfloat16: bool = True
    use_fsdp: bool = False
    use_ema: bool = False

    @property
    def micro_batch_size(self) -> int:
        """The number of clips in one forward pass on one device."""
        return self.batch_size // (self.world_size * self.accumulation_steps)

    def replace(self, **fields: Any) -> Self:
        """Return a copy with new values for ``fields``."""
        return replace(self, **fields)


@dataclass(frozen=True)
class Workload:
    """The parameter counts and activation shapes of a backbone with its conditioner."""

    frozen_params: int
    trainable_params: int
    token_count: int
    """The number of video tokens per clip."""
    width: int
    block_count: int
    side_block_count: int
    """The number of backbone blocks that the conditioner has copied."""

    @classmethod
    def from_modules(cls, backbone: Backbone, conditioner: Conditioner) -> Self:
        """Read the sizes of ``backbone`` and ``conditioner``."""
        spec = conditioner.spec
        parameters = [*backbone.parameters(), *conditioner.parameters()]
        return cls(
            frozen_params=sum(parameter.numel() for parameter in parameters if not parameter.requires_grad),
            trainable_params=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            token_count=math.prod(spec.grid),
            width=spec.width,
            block_count=spec.depth,
            side_block_count=sum(isinstance(module, backbone.block_class) for module in conditioner.modules()),
        )

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Read the sizes of the plan's model without loading its weights."""
        model = MetaModel.from_plan(plan)
        return replace(cls.from_modules(model.backbone, model.conditioner), trainable_params=model.trainable_params)

    def estimate_memory_bytes(self, step: StepConfig) -> float:
        """Return the peak memory per device: weights, gradients, optimizer state and saved activations."""
        return self._estimate_state_bytes(step) + self._estimate_activation_bytes(step)

    def _estimate_state_bytes(self, step: StepConfig) -> float:
        frozen_bytes = 2 if step.use_bfloat16 else 4
        trainable_bytes = 18  # a float32 value, gradient and two moments, and a bfloat16 copy
        if step.use_ema:
            trainable_bytes += 4
        if step.world_size > 1 and not step.use_fsdp:
            trainable_bytes += 4  # DDP's gradient buckets
        shard_count = step.world_size if step.use_fsdp else 1
        return (frozen_bytes * self.frozen_params + trainable_bytes * self.trainable_params) / shard_count

    def _estimate_activation_bytes(self, step: StepConfig) -> int:
        block_count = self.block_count + self.side_block_count
        if not self.trainable_params:
            element_bytes = _BLOCK_ACTIVATION_BYTES
        elif step.gradient_checkpointing:
            element_bytes = _CHECKPOINTED_BLOCK_ACTIVATION_BYTES * block_count + 2 * _BLOCK_ACTIVATION_BYTES
        else:
            element_bytes = _BLOCK_ACTIVATION_BYTES * block_count
        if not step.use_bfloat16:
            element_bytes *= 2
        return step.micro_batch_size * self.token_count * self.width * element_bytes
