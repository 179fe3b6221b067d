"""The FLOP, time and memory estimates, compared with measurements."""

import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ablations.dry_run import estimate_run
from experiments.config import load_preset
from experiments.estimation import cost
from experiments.estimation.meta_model import MetaModel, estimate_clip_flops
from experiments.estimation.workload import StepConfig, Workload
from experiments.runs.planner import Planner
from experiments.runs.run import Run
from tests.helpers import get_training_batch, make_set_flags, make_smoke_plan

pytestmark = pytest.mark.slow

WAN_1_3B_CONFIGS = {
    "transformer/config.json": {
        "_class_name": "WanTransformer3DModel",
        "patch_size": [1, 2, 2],
        "in_channels": 16,
        "num_attention_heads": 12,
        "ffn_dim": 8960,
        "num_layers": 30,
    },
    "vae/config.json": {"_class_name": "AutoencoderKLWan", "latents_mean": [0] * 16, "latents_std": [1] * 16},
    "scheduler/scheduler_config.json": {},
}
H100_MEASUREMENTS = [
    ("additive", 0.21, 5.6),
    ("concat", 0.22, 6.2),
    ("cross_attention", 0.29, 9.4),
    ("adaln", 0.27, 11.5),
    ("mkai", 0.33, 14.8),
]
"""From docs/explanation/speed.md: the seconds and peak GB of ``H100_STEP``, with an all-zero text context."""
H100_STEP = StepConfig(batch_size=4, gradient_checkpointing=True)


def write_configs(directory, configs):
    for name, content in configs.items():
        (directory / name).parent.mkdir()
        (directory / name).write_text(json.dumps(content))


@pytest.fixture(scope="module")
def make_paper_plan(tmp_path_factory):
    """Return a function that plans a scheme with the ``paper`` preset, on Wan 1.3B without a text encoder."""
    directory = tmp_path_factory.mktemp("wan")
    write_configs(directory, WAN_1_3B_CONFIGS)
    overrides = {"backbone.pretrained": str(directory), "data.mapping": None, "data.sim.episodes": 100}
    config = load_preset("paper").apply_overrides(overrides | {"model.compile": False, "metrics.test": "psnr"})
    planner = Planner()
    return lambda scheme: planner(config.replace(scheme=scheme))


@pytest.mark.parametrize(("scheme", "step_seconds", "peak_gigabytes"), H100_MEASUREMENTS)
def test_estimates_match_the_h100_measurements(make_paper_plan, scheme, step_seconds, peak_gigabytes):
    plan = make_paper_plan(scheme)
    model = MetaModel.from_plan(plan)
    speed = cost.estimate_speed(plan, model.count_clip_flops(), H100_STEP)
    assert H100_STEP.batch_size * speed.training == pytest.approx(step_seconds, rel=0.3)

    memory_bytes = Workload.from_modules(model.backbone, model.conditioner).estimate_memory_bytes(H100_STEP)
    assert peak_gigabytes < memory_bytes / 1e9 < 1.25 * peak_gigabytes


def test_meta_device_flops_match_a_real_training_step(tmp_path):
    run = Run(make_smoke_plan(changes={"data.future": 16}), tmp_path)
    batch = get_training_batch(run.data)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run.model.compute_loss(batch).sum().backward()
    estimated_flops = len(batch.latents) * estimate_clip_flops(run.plan).total
    assert estimated_flops == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_gpu_preset_fits_in_24_gb_and_60_hours(tmp_path):
    write_configs(tmp_path, WAN_1_3B_CONFIGS | {"text_encoder/config.json": {}})
    overrides = {"backbone.pretrained": str(tmp_path), "data.mapping": None, "data.sim.episodes": 1500}
    plan = Planner()(load_preset("gpu").apply_overrides(overrides))
    estimate = estimate_run(plan, 24e9)
    assert estimate.hint is None
    assert len(plan.clip_index.get_clips("test").table) == 256

    # 18 runs of the most expensive scheme, on a GPU with one sixth of an H100's throughput.
    assert 18 * 6 * cost.estimate_run_hours(plan, estimate.speed, include_training=True) < 60


def test_dry_run_times_steps_and_suggests_memory_settings(run_cli, invoke_cli, tmp_path):
    command = "ablate", "smoke", "--arms", "adaln", "--out", tmp_path / "out", "--dry-run"
    output = run_cli(*command, "--time-steps", 1, *make_set_flags({"trainer.max_steps": 10**7}))
    assert "timed on one device of this machine" in output
    hours = float(re.search(r"Hours: ([\d,.]+)", output)[1].replace(",", ""))
    assert 1e-4 < hours * 3600 / 10**7 < 10  # seconds per step

    _, output = invoke_cli(*command, "--gpu-memory", 1, *make_set_flags({"data.batch_size": 4096}))
    assert "adaln does not fit. Set trainer.accumulate_grad_batches=2," in output
    assert not (tmp_path / "out").exists()
