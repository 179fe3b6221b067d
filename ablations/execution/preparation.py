"""Fill the cache with the backbones, controls and latents that a set of runs will read."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.estimation import memory
from experiments.estimation.workload import Workload
from experiments.runs.directory import RunDirectory
from experiments.runs.preparation import encode_shard, prepare_run
from ioi_lightning.data.caches.latents import Shard
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.runtime.devices import get_memory_bytes
from ioi_lightning.storage import cache


class RunInputs(NamedTuple):
    """Specifies the cache entries that one run reads."""

    plan: Plan
    run: RunDirectory
    backbone_directory: Path | None
    evaluation_split: SplitName

    @property
    def needs_training(self) -> bool:
        """Whether the run has trainable parameters and has not finished training."""
        return self.plan.is_trainable and not self.run.is_trained

    @property
    def splits(self) -> list[SplitName]:
        """The splits that the run reads."""
        training_splits: list[SplitName] = ["train", "validation"] if self.needs_training else []
        return list(dict.fromkeys([*training_splits, self.evaluation_split]))

    @property
    def key(self) -> str:
        """A digest that is equal for runs that read the same cache entries."""
        config = self.plan.config
        settings = config.data.to_dict(), config.backbone.to_dict(), config.metrics.to_dict()
        controls = [control.compute_identity() for control in self.plan.controls]
        return cache.compute_digest(settings, self.plan.backbone_id, controls, self.splits)


def fill_cache(run_inputs: Sequence[RunInputs], shard: Shard | None) -> None:
    """Compute the cache entries of ``run_inputs``. With a ``shard``, encode only the latents of its episodes."""
    # Encoding with a pretrained autoencoder takes hours, so runs that exceed the memory are rejected first.
    for inputs in run_inputs:
        if inputs.needs_training and inputs.plan.pretrained:
            _check_memory(inputs.plan)
    for inputs in {inputs.key: inputs for inputs in run_inputs}.values():
        if shard is None:
            _, data = prepare_run(inputs.plan, inputs.run, inputs.backbone_directory)
            data.prepare_splits(*inputs.splits)
        elif inputs.plan.pretrained and not inputs.run.is_trained:
            encode_shard(inputs.plan, inputs.splits, shard)


def _check_memory(plan: Plan) -> None:
    config = plan.config
    capacity = get_memory_bytes(hardware.resolve_device(config.trainer))
    # A user's scheme may fail on the meta device. Its memory is then checked when training starts.
    with contextlib.suppress(RuntimeError):
        workload = Workload.from_plan(plan)
        step = memory.build_step_config(config, hardware.uses_bfloat16(config.trainer))
        step = memory.resolve_gradient_checkpointing(workload, step, config.model.gradient_checkpointing, capacity)
        memory.check_fits_in_memory(workload, step, capacity, f"The arm '{Path(config.scheme).stem}'")
