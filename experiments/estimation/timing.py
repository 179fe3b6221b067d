"""Time a plan's model on this machine. The inputs are random, so no episode has to be prepared."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.estimation.cost import SecondsPerClip
from experiments.estimation.memory import OUT_OF_MEMORY_MESSAGE
from experiments.estimation.meta_model import build_rest_pose_controls
from experiments.estimation.workload import StepConfig
from ioi_lightning.backbone.tiny.initialization import fit_patch_autoencoder, save_untrained_transformer
from ioi_lightning.batch import Batch
from ioi_lightning.errors import InputError
from ioi_lightning.models.builder import build_components
from ioi_lightning.models.random_inputs import make_random_batch, make_random_head_batch, make_random_text
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.storage.exports import ModelConfig

_CHARACTERS_PER_TOKEN = 4


def measure_speed(
    plan: Plan, step: StepConfig, repeat_count: int, text_token_count: int | None = None
) -> SecondsPerClip:
    """Time training, sampling and encoding on one device, without communication between devices.

    Args:
        repeat_count: The number of training steps to time, after one warm-up step.
        text_token_count: The length of the prompt. The default is estimated from the plan's longest prompt.
    """
    token_count = text_token_count or _estimate_token_count(plan)
    device = hardware.resolve_device(plan.config.trainer)
    try:
        with tempfile.TemporaryDirectory() as temp_path:
            # No local variable holds the model, so that the ``finally`` clause can free its memory.
            return _measure_model(
                plan, _build_model(plan, step, Path(temp_path)).to(device), step, repeat_count, token_count
            )
    except torch.OutOfMemoryError as error:
        raise InputError(OUT_OF_MEMORY_MESSAGE) from error
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _estimate_token_count(plan: Plan) -> int:
    if not (plan.pretrained and plan.pretrained.has_text_encoder):
        return 0
    max_prompt_length = max(map(len, plan.prompts))
    return plan.pretrained.family.count_text_tokens(1 + max_prompt_length // _CHARACTERS_PER_TOKEN)


def _build_model(plan: Plan, step: StepConfig, temp_path: Path) -> WorldModel:
    """Build the model on the pretrained backbone, or else on an untrained small backbone saved in ``temp_path``."""
    assert plan.scheme is not None
    config = plan.config
    if not plan.pretrained:
        save_untrained_transformer(config.backbone.small, temp_path)
        fit_patch_autoencoder(config.backbone.small, _make_random_videos(plan, 64)).save(temp_path / "vae")
    model_config = ModelConfig(
        backbone=plan.pretrained.name if plan.pretrained else str(temp_path),
        data=config.data,
        settings=config.model.replace(gradient_checkpointing=step.gradient_checkpointing),
        use_bfloat16=step.use_bfloat16,
    )
    return WorldModel(build_components(model_config, plan.scheme, build_rest_pose_controls(plan).rig))


def _make_random_videos(plan: Plan, clip_count: int) -> torch.Tensor:
    data = plan.config.data
    return torch.randint(256, (clip_count, data.clip_length, *data.size, 3), dtype=torch.uint8)


def _make_batch(model: WorldModel, clip_count: int, token_count: int) -> Batch:
    backbone = model.components.backbone_source
    with torch.device(model.device):
        text = make_random_text(clip_count, token_count, backbone.text_width, backbone.family.text_length)
        return make_random_batch(model.controls, model.geometry, text)


def _measure_model(
    plan: Plan, model: WorldModel, step: StepConfig, repeat_count: int, token_count: int
) -> SecondsPerClip:
    training_seconds = _measure_training(model, step, repeat_count, token_count) if plan.is_trainable else 0
    batch = _make_batch(model, plan.config.metrics.batch_size, token_count)
    if model.head:
        with torch.device(model.device):
            batch = batch._replace(head=make_random_head_batch(model.controls, len(batch.ids), model.data.future))
    video = _make_random_videos(plan, 1).to(model.device)
    with torch.no_grad():
        sampling_seconds = _measure_median_seconds(lambda: model.predict_step(batch), 1, model.device)
    encoding_seconds = _measure_median_seconds(lambda: model.autoencoder.encode(video), 1, model.device)
    return SecondsPerClip(training_seconds, sampling_seconds / len(batch.ids), encoding_seconds)


def _measure_training(model: WorldModel, step: StepConfig, repeat_count: int, token_count: int) -> float:
    """Return the training time per clip, in seconds."""
    batch = _make_batch(model, step.micro_batch_size, token_count)
    optimizer = model.build_optimizer(step.use_bfloat16)
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # training on random clips could diverge

    def run_step() -> None:
        for _ in range(step.accumulation_steps):
            model.compute_loss(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step_seconds = _measure_median_seconds(run_step, repeat_count, model.device)
    return step_seconds / (step.micro_batch_size * step.accumulation_steps)


def _measure_median_seconds(function: Callable[[], object], repeat_count: int, device: torch.device) -> float:
    """Return the median time of ``repeat_count`` calls, after one call that warms up and compiles."""
    durations = []
    for _ in range(1 + repeat_count):
        start_time = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])
