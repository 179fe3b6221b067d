"""Gradient checkpointing, and the settings that are suggested when a step does not fit in memory."""

import re

import numpy as np
import pytest

from experiments.config import load_preset
from experiments.estimation import memory
from experiments.estimation.workload import StepConfig, Workload
from experiments.runs.run import Run
from ioi_lightning import InputError
from tests.helpers import make_smoke_plan

MKAI_ON_WAN_1_3B = Workload(
    frozen_params=1_419_000_000,
    trainable_params=591_000_000,
    token_count=1600,
    width=1536,
    block_count=30,
    side_block_count=15,
)


@pytest.mark.parametrize(("capacity_bytes", "expected"), [(80e9, False), (24e9, True)])
def test_paper_preset_uses_gradient_checkpointing_only_if_memory_requires_it(capacity_bytes, expected):
    settings = load_preset("paper").model
    assert settings.compile
    step = StepConfig(batch_size=32, world_size=8)
    step = memory.resolve_gradient_checkpointing(
        MKAI_ON_WAN_1_3B, step, settings.gradient_checkpointing, capacity_bytes
    )
    assert step.gradient_checkpointing == expected


def test_applying_the_hint_makes_the_step_fit():
    rng = np.random.default_rng(0)
    field_names = {"accumulate_grad_batches": "accumulation_steps", "devices": "world_size"}
    setting_counts = set()
    for _ in range(200):
        step = StepConfig(int(rng.choice([4, 6, 32, 96])), gradient_checkpointing=bool(rng.integers(2)))
        capacity_bytes = rng.uniform(8e9, 40e9)
        hint = memory.get_memory_hint(MKAI_ON_WAN_1_3B, step, capacity_bytes) or ""
        setting_counts.add(hint.count("="))

        fields = {field_names[key]: int(value) for key, value in re.findall(r"trainer\.(\w+)=(\d+)", hint)}
        use_checkpointing = step.gradient_checkpointing or "gradient_checkpointing=true" in hint
        step = step.replace(**fields, use_fsdp="fsdp" in hint, gradient_checkpointing=use_checkpointing)
        assert MKAI_ON_WAN_1_3B.estimate_memory_bytes(step) <= capacity_bytes
        assert step.micro_batch_size * step.world_size * step.accumulation_steps == step.batch_size
    assert setting_counts == {0, 1, 2, 4}  # every type of hint occurred


def test_oversized_batch_is_rejected_before_the_first_step(tmp_path, monkeypatch):
    run = Run(make_smoke_plan(changes={"data.batch_size": 4096}), tmp_path)
    monkeypatch.setattr("experiments.training.fitting.get_memory_bytes", lambda _: 1e9)
    with pytest.raises(InputError, match="has 1.0 GB. Set trainer.accumulate_grad_batches=4,"):
        run.fit()
    assert run.trainer.global_step == 0
