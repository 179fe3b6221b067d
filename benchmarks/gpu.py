"""Time a random Wan 1.3B on a GPU with the paper preset's clips, against diffusers and for each scheme."""

import gc
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch.nn.attention import SDPBackend, sdpa_kernel

from ablations.dry_run import estimate_run
from benchmarks.timing import BenchmarkResult, measure_median_seconds, require_matching_outputs
from benchmarks.vace_comparison import IMPLEMENTATIONS, Implementation, VaceComparison
from experiments.config import load_preset
from experiments.estimation.flops import count_flops
from experiments.estimation.timing import measure_speed
from experiments.runs.planner import Planner
from ioi_lightning.backbone.wan.family import WAN
from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.runtime.devices import get_memory_bytes

WAN_1_3B: dict[str, Any] = {
    "num_attention_heads": 12,
    "attention_head_dim": 128,
    "in_channels": 16,
    "text_dim": 4096,
    "ffn_dim": 8960,
    "num_layers": 30,
}
PROMPT_TOKEN_COUNTS = (1, 24)
"""The lengths of an empty prompt, which is one end-of-text token, and of a typical one-sentence instruction."""
_SCHEMES = ("additive", "concat", "cross_attention", "adaln", "mkai", "perspective")
_LATENT_SHAPE = (5, 32, 40)
_BATCH_SIZE = 4
"""The per-device batch size of the paper, which has 32 clips on eight devices."""
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "4090": 165, "3090": 71}
"""NVIDIA's specifications for dense bfloat16 products with float32 accumulation."""
_MIN_BYTES_WITHOUT_CHECKPOINTING = 75e9
"""The memory for both models and for the baseline's activations without gradient checkpointing."""


def save_random_wan(directory: Path) -> None:
    """Write a backbone of Wan 1.3B's size with random weights, in diffusers' layout."""
    with torch.device("cuda"):
        models: dict[str, Any] = {"transformer": WanTransformer3DModel(**WAN_1_3B), "vae": AutoencoderKLWan()}
    torch.nn.Module.bfloat16(models["transformer"])
    for name, model in models.items():
        model.save_pretrained(directory / name)
    (directory / "scheduler").mkdir()
    (directory / "scheduler/scheduler_config.json").write_text(json.dumps({"flow_shift": 3.0}))


def compare_with_diffusers(
    comparison: VaceComparison, gradient_checkpointing: bool, suffix: str = ""
) -> Iterator[BenchmarkResult]:
    """Yield the times of a training step and of sampling, with ``suffix`` in their keys.

    Throughput excludes recomputed FLOPs. Sampling does not depend on ``gradient_checkpointing``, so it is timed only
    when that is set.
    """
    comparison.backbone.gradient_checkpointing = False
    future = comparison.latents[:, :, 1:]
    with torch.compiler.set_stance("force_eager"), sdpa_kernel(SDPBackend.MATH):
        batch_flops = count_flops(lambda: comparison.build_velocity_field("ioi")(future, future.new_zeros(len(future))))

    comparison.backbone.gradient_checkpointing = gradient_checkpointing
    benchmarks = {"train_step": (comparison.run_training_step, batch_flops.total)}
    size = f"{comparison.size}, {comparison.text.tokens.shape[1]} text keys"
    if gradient_checkpointing:
        comparison.vace.enable_gradient_checkpointing()
        benchmarks["sample"] = comparison.sample_latents, comparison.sample_steps * batch_flops.forward
        size += ", checkpointed"
    else:
        comparison.vace.disable_gradient_checkpointing()

    for name, (method, flops) in benchmarks.items():
        expected = method("diffusers").clone()
        require_matching_outputs((method("ioi") - expected).norm() < 0.05 * expected.norm(), name)
        runners: dict[str, Any] = {library: partial(_run_synchronized, method, library) for library in IMPLEMENTATIONS}
        seconds = measure_median_seconds(3, runners)
        key = f"gpu_{name}{suffix}_vs_diffusers{suffix}"
        throughput = _format_throughput(flops, seconds["ioi"])
        yield BenchmarkResult(key, size, seconds["ioi"], seconds["diffusers"], throughput)


def _run_synchronized(method: Callable[[Implementation], object], implementation: Implementation) -> None:
    method(implementation)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _format_throughput(flops: float, seconds: float) -> str:
    tflops = flops / seconds / 1e12
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    for model_name, peak_tflops in _PEAK_TFLOPS.items():
        if model_name in device_name:
            return f"{tflops:.0f} TFLOP/s, {tflops / peak_tflops:.0%} of the peak of {peak_tflops}"
    return f"{tflops:.0f} TFLOP/s"


def _benchmark_prompt_length(token_count: int, include_compiled: bool) -> Iterator[BenchmarkResult]:
    settings = ModelSettings(sample_steps=4)
    with torch.device("cuda"):
        comparison = VaceComparison(WAN_1_3B, _LATENT_SHAPE, _BATCH_SIZE, settings, True, token_count, WAN.text_length)
    yield from compare_with_diffusers(comparison, gradient_checkpointing=True)
    suffix = "_compiled" if include_compiled else ""
    if include_compiled:
        comparison.compile_blocks()
        yield from compare_with_diffusers(comparison, gradient_checkpointing=True, suffix=suffix)
    if get_memory_bytes("cuda") > _MIN_BYTES_WITHOUT_CHECKPOINTING:
        yield from compare_with_diffusers(comparison, gradient_checkpointing=False, suffix=suffix)


def _profile_scheme(scheme: str, backbone_directory: Path, use_compile: bool) -> str:
    """Return one line with the size, speed and memory use of ``scheme``."""
    overrides = {
        "scheme": scheme,
        "backbone.pretrained": str(backbone_directory),
        "data.mapping": None,
        "data.batch_size": _BATCH_SIZE,
        "metrics.batch_size": _BATCH_SIZE,
        "model.compile": use_compile,
    }
    plan = Planner()(load_preset("paper").apply_overrides(overrides))
    workload, _, step, *_ = estimate_run(plan)
    speed = measure_speed(plan, step, repeat_count=3, text_token_count=max(PROMPT_TOKEN_COUNTS))
    checkpointing = " (checkpointed)" if step.gradient_checkpointing else ""
    peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9
    estimated_gigabytes = workload.estimate_memory_bytes(step) / 1e9
    return (
        f"{scheme:<16}{workload.trainable_params / 1e6:>6.0f}M trainable"
        f"{_BATCH_SIZE * speed.training:>7.3f} s per step{checkpointing}"
        f"{peak_gigabytes:>6.1f} GB (estimate {estimated_gigabytes:.1f})"
        f"{speed.sampling:>6.2f} s to sample a clip, and {speed.encoding:.2f} s to encode one"
    )


def run(include_compiled: bool) -> Iterator[BenchmarkResult]:
    """Print each scheme's profile to stderr, and yield the comparisons with diffusers."""
    print(torch.cuda.get_device_name(), file=sys.stderr)
    with tempfile.TemporaryDirectory() as backbone_directory:
        save_random_wan(Path(backbone_directory))
        for scheme in _SCHEMES:
            _release_memory()
            print(_profile_scheme(scheme, Path(backbone_directory), include_compiled), file=sys.stderr, flush=True)
    for token_count in PROMPT_TOKEN_COUNTS:
        _release_memory()
        yield from _benchmark_prompt_length(token_count, include_compiled)
