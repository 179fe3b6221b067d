"""Time training and sampling with a side branch on the small backbone, against diffusers' VACE model."""

import warnings
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import BenchmarkResult, measure_median_seconds, require_matching_outputs
from benchmarks.vace_comparison import IMPLEMENTATIONS, VaceComparison
from experiments.config import load_preset
from ioi_lightning.backbone.source import LatentGeometry
from ioi_lightning.backbone.tiny.initialization import get_transformer_config
from ioi_lightning.runtime.devices import has_bfloat16


def _build_comparison(preset: str, use_bfloat16: bool) -> VaceComparison:
    config = load_preset(preset)
    settings = config.backbone.small
    geometry = LatentGeometry(settings.codec_frames, settings.codec_pixels, 1, settings.codec_channels)
    latent_shape = geometry.get_latent_shape(config.data)
    transformer_config = get_transformer_config(settings)
    return VaceComparison(transformer_config, latent_shape, config.data.batch_size, config.model, use_bfloat16)


def _benchmark_preset(preset: str, use_bfloat16: bool, use_compile: bool) -> Iterator[BenchmarkResult]:
    comparison = _build_comparison(preset, use_bfloat16)
    variant = "bfloat16" if use_bfloat16 else "float32"
    if use_compile:
        comparison.compile_blocks()
        variant += "_compiled"
    tolerance = 0.05 if use_bfloat16 else 1e-4
    size = f"{preset}, {comparison.size}"
    for name, method in (("train_step", comparison.run_training_step), ("sample", comparison.sample_latents)):
        expected = method("diffusers").clone()
        require_matching_outputs((method("ioi") - expected).norm() < tolerance * expected.norm(), name)
        seconds = measure_median_seconds(15, {library: partial(method, library) for library in IMPLEMENTATIONS})
        yield BenchmarkResult(f"{name}_{variant}_vs_diffusers", size, seconds["ioi"], seconds["diffusers"])


def run(include_compiled: bool) -> Iterator[BenchmarkResult]:
    """Yield results for the CPU presets in each supported precision, on one thread as in a study's workers."""
    warnings.simplefilter("ignore", UserWarning)
    torch.set_num_threads(1)
    precisions = (False, True) if has_bfloat16("cpu") else (False,)
    for use_bfloat16 in precisions:
        for preset in ("cpu", "cpu-long"):
            yield from _benchmark_preset(preset, use_bfloat16, use_compile=False)
    if include_compiled:
        yield from _benchmark_preset("cpu", use_bfloat16=False, use_compile=True)
