"""Cosmos-Predict2.5, against diffusers' implementation on small random weights."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, Cosmos2_5_PredictBasePipeline, CosmosTransformer3DModel, UniPCMultistepScheduler
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer, Qwen2_5_VLForConditionalGeneration

from conditioners.none import NoActions
from ioi_lightning import Controls, InputError
from ioi_lightning.backbone.adaptation import merge_adaptation, save_adaptation
from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.cosmos.adapter import CosmosBackbone
from ioi_lightning.backbone.cosmos.family import COSMOS
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.models import flow_matching
from ioi_lightning.models.scheme_harness import SchemeHarness
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.optim.moving_average import gather_full_tensor
from tests.backbone.cosmos_samples import create_tiny_transformer, save_tiny_cosmos
from tests.backbone.test_diffusers_parity import build_model, encode_prompts
from tests.helpers import make_set_flags, read_rows


@pytest.fixture(scope="module")
def cosmos(wan21, tmp_path_factory):
    return save_tiny_cosmos(tmp_path_factory.mktemp("cosmos"), wan21)


class MockSafetyChecker:
    """The pipeline requires a checker. These weights are random, and the tests decode no video."""

    def to(self, device):
        return self

    def check_text_safety(self, prompt):
        return True


def make_inputs():
    """Return latents, per-frame timesteps, and text features before ``crossattn_proj``."""
    return torch.randn(2, 4, 3, 4, 6), 1000 * torch.rand(2, 3), torch.randn(2, 5, 32)


def run_diffusers(transformer, latents, timesteps, features, history_length):
    mask = torch.zeros_like(latents[:, :1])
    mask[:, :, :history_length] = 1
    sigmas = timesteps[:, None, :, None, None] / 1000
    output = transformer(latents, sigmas, features, condition_mask=mask, padding_mask=torch.zeros(1, 1, 32, 48))
    return output.sample[:, :, history_length:]


def run_adapter(backbone, transformer, latents, timesteps, features, history_length):
    text = TextEmbedding(F.linear(features, transformer.crossattn_proj[0].weight), torch.ones(features.shape[:2]))
    return backbone(latents, timesteps, text, history_length, NoActions(None), None)


@pytest.mark.parametrize(("history_length", "has_text"), [(0, True), (1, False), (2, True)])
def test_adapter_output_matches_diffusers(history_length, has_text):
    transformer = create_tiny_transformer()
    latents, timesteps, features = make_inputs()
    expected = run_diffusers(transformer, latents, timesteps, features * has_text, history_length)
    features = features if has_text else torch.zeros(2, 1, 32)
    actual = run_adapter(CosmosBackbone(transformer), transformer, latents, timesteps, features, history_length)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("use_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_adapter_gradients_match_diffusers(use_bfloat16, tolerance):
    transformer = create_tiny_transformer()
    inputs = *make_inputs(), 1
    parameters = list(transformer.parameters())
    expected_gradients = torch.autograd.grad(run_diffusers(transformer, *inputs).square().sum(), parameters)
    with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
        output = run_adapter(CosmosBackbone(transformer), transformer, *inputs)
    for actual, expected in zip(torch.autograd.grad(output.square().sum(), parameters), expected_gradients):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 0.1)


def test_merged_adaptation_matches_the_unmerged_lora(tmp_path):
    transformer = create_tiny_transformer().requires_grad_(False)
    backbone = CosmosBackbone(transformer)
    backbone.add_lora(2)
    factors = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    assert len(factors) == 2 * 6 * 2, "Expected two factors for six layers in each block."
    for factor in factors:
        factor.data.normal_(std=0.3)
    save_adaptation(backbone, tmp_path / "lora.safetensors")
    merged = create_tiny_transformer()
    merge_adaptation(merged, tmp_path / "lora.safetensors")
    inputs = *make_inputs(), 1
    expected = run_diffusers(merged, *inputs)
    torch.testing.assert_close(run_adapter(backbone, transformer, *inputs), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("history_frames", [1, 5])
def test_text_encoder_and_sampler_match_the_pipeline(cosmos, history_frames):
    pipeline = Cosmos2_5_PredictBasePipeline(
        Qwen2_5_VLForConditionalGeneration.from_pretrained(cosmos / "text_encoder"),
        AutoTokenizer.from_pretrained(cosmos / "tokenizer"),
        CosmosTransformer3DModel.from_pretrained(cosmos / "transformer"),
        AutoencoderKLWan.from_pretrained(cosmos / "vae"),
        UniPCMultistepScheduler.from_pretrained(cosmos / "scheduler"),
        MockSafetyChecker(),
    )
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (1, history_frames, 32, 64, 3), dtype=torch.uint8, generator=generator)
    noise = torch.randn(1, 4, 3, 4, 8, generator=generator)
    model = build_model(cosmos, solver="unipc", sample_steps=5)
    history = model.autoencoder.encode(frames)
    history_length = history.shape[2]
    expected = pipeline(
        video=frames.movedim(-1, 1) / 127.5 - 1, prompt="push the red cube", latents=noise, height=32, width=64,
        num_frames=9, num_inference_steps=5, guidance_scale=1, num_latent_conditional_frames=history_length,
        output_type="latent",
    ).frames[:, :, history_length:]  # fmt: skip

    def sample(prompt):
        return model.sample_latents(history, Controls(), encode_prompts(model, [prompt]), noise[:, :, history_length:])

    torch.testing.assert_close(sample("push the red cube"), expected, atol=2e-5, rtol=1e-4)
    assert (sample("lift") - expected).abs().max() > 1e-4


def test_euler_takes_the_same_karras_sigmas():
    flow_times = []

    def record_flow_time(latents, tau):
        flow_times.append(tau.item())
        return torch.ones_like(latents)

    result = flow_matching.sample_latents(record_flow_time, torch.zeros(1, 1), "euler", 5, (0.01, 200.0))
    sigmas = np.linspace(200 ** (1 / 7), 0.01 ** (1 / 7), 5) ** 7
    assert flow_times == pytest.approx(1 / (1 + sigmas), abs=1e-6)
    assert result.item() == pytest.approx(1 - flow_times[0], abs=1e-6)


def test_one_or_five_history_frames_need_no_adaptation(cosmos):
    source = BackboneSource(str(cosmos))
    for history, memory, expected in [(1, 0, True), (5, 0, True), (9, 0, False), (1, 4, False)]:
        assert source.supports_history(DataSettings(history=history, memory=memory)) == expected


def copy_with_config(source, destination, component, **overrides):
    config_path = shutil.copytree(source, destination) / component / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    return BackboneSource(str(destination))


def test_backbones_with_the_same_vae_share_their_latents(cosmos, wan21, tmp_path):
    expected = BackboneSource(str(wan21)).encoder_digest
    assert copy_with_config(cosmos, tmp_path / "a", "vae", _diffusers_version="0.1").encoder_digest == expected
    assert copy_with_config(cosmos, tmp_path / "b", "vae", latents_mean=[0] * 4).encoder_digest != expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"use_crossattn_projection": False}, "earlier Cosmos"), ({"img_context_dim_in": 8}, "Cosmos-Transfer")],
)
def test_other_cosmos_models_are_rejected(cosmos, tmp_path, overrides, message):
    with pytest.raises(InputError, match=f"{message}.*Cosmos-Predict2.5-2B@diffusers"):
        copy_with_config(cosmos, tmp_path / "other", "transformer", **overrides)


@pytest.mark.slow
def test_study_trains_exports_and_rolls_out(cosmos, run_cli, trained_directories, tmp_path):
    changes = {"data.future": 4, "trainer.max_steps": 1, "data.test_clips": 2, "metrics.test": ["psnr"]}
    changes |= {"data.sim.episodes": 8, "data.clip_stride": 32}
    flags = ["--backbone", cosmos, "--arms", "adaln", *make_set_flags(changes | {"model.lora_rank": 2})]
    run_cli("ablate", "smoke", "--out", tmp_path / "out", *flags)
    assert all(float(row["psnr"]) > 0 for row in read_rows(tmp_path / "out/results.csv"))
    assert "Built on NVIDIA Cosmos" in (tmp_path / "out/report.md").read_text()
    (run,) = trained_directories
    run_cli("rollout", run / "model", "--frames", 8, "--out", tmp_path / "rollout")
    assert list(tmp_path.glob("rollout/*.mp4"))


@pytest.mark.slow
def test_sharded_backbone_has_the_same_output_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        results = []
        for is_sharded in (False, True):
            harness = SchemeHarness(Scheme("mkai"), COSMOS)
            if is_sharded:
                harness.backbone.shard(harness.conditioner, init_device_mesh("cpu", (1,)))
            output = harness(harness.controls)
            output.square().mean().backward()
            gradients = [gather_full_tensor(parameter.grad) for parameter in harness.conditioner.parameters()]
            results.append([output, *gradients])
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*results)
