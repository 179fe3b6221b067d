"""The Wan adapter, autoencoder, text embedding and sampler, against diffusers' implementations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, WanImageToVideoPipeline, WanPipeline, WanTransformer3DModel

from conditioners.none import NoActions
from ioi_lightning import Controls, InputError, WorldModel
from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.prompt_encoder import PromptEncoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.wan.adapter import WanBackbone
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.models.builder import build_components
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.storage.exports import ModelConfig
from tests.helpers import make_smoke_plan

TOKENS_PER_FRAME = 6
PIPELINE_ARGUMENTS = {"height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 5, "guidance_scale": 1}


class UniformEulerScheduler(FlowMatchEulerDiscreteScheduler):
    def set_timesteps(self, steps, device):
        super().set_timesteps(sigmas=[1 - step / steps for step in range(steps)], device=device)


def build_model(backbone_directory, use_bfloat16=False, **settings):
    config = ModelConfig(
        backbone=str(backbone_directory), data={"size": (32, 64)}, settings=settings, use_bfloat16=use_bfloat16
    )
    return WorldModel(build_components(config, Scheme("none"), fit_rig(make_smoke_plan().clip_index, [])))


def encode_prompts(model, prompts):
    return PromptEncoder(model.components.backbone_source, prompts)(prompts)


def make_transformer_and_inputs(layer_count, token_count):
    """Return a random transformer, latents, per-frame timesteps and prompt tokens."""
    torch.manual_seed(0)
    transformer = WanTransformer3DModel((1, 2, 2), 2, 12, 5, 5, 16, 32, 32, layer_count)
    return transformer, torch.randn(2, 5, 3, 4, 6), 1000 * torch.rand(2, 3), torch.randn(2, token_count, 16)


@pytest.mark.parametrize(("token_count", "history_length"), [(0, 0), (0, 1), (3, 2)])
def test_adapter_output_matches_diffusers(token_count, history_length):
    transformer, latents, timesteps, prompt = make_transformer_and_inputs(3, token_count)
    padded_prompt = F.pad(prompt, (0, 0, 0, 512 - token_count))
    expected = transformer(latents, timesteps.repeat_interleave(TOKENS_PER_FRAME, 1), padded_prompt).sample
    backbone = WanBackbone(transformer)
    text = TextEmbedding(F.pad(prompt, (0, 0, 0, 1)), torch.tensor([[1.0] * token_count + [512 - token_count]] * 2))
    actual = backbone(latents, timesteps, text, history_length, NoActions(backbone.build_spec((3, 4, 6), 4)), None)
    torch.testing.assert_close(actual, expected[:, :, history_length:], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("use_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_adapter_gradients_match_diffusers(use_bfloat16, tolerance):
    transformer, latents, timesteps, prompt = make_transformer_and_inputs(2, 4)
    backbone = WanBackbone(transformer)
    parameters = list(transformer.parameters())
    with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
        output = backbone(latents, timesteps, TextEmbedding(prompt, torch.ones(2, 4)), 1, NoActions(None), None)
    expected_output = transformer(latents, timesteps.repeat_interleave(TOKENS_PER_FRAME, 1), prompt).sample[:, :, 1:]
    actual_gradients = torch.autograd.grad(output.square().sum(), parameters)
    expected_gradients = torch.autograd.grad(expected_output.square().sum(), parameters)
    for actual, expected in zip(actual_gradients, expected_gradients):
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 0.1)


@pytest.mark.parametrize("solver", ["unipc", "euler"])
def test_sampling_matches_the_text_to_video_pipeline(wan21, solver):
    pipeline = WanPipeline.from_pretrained(wan21)
    if solver == "euler":
        pipeline.scheduler = UniformEulerScheduler(shift=3.0)
    prompts = ["push the red cube", ""]
    noise = torch.randn(2, 4, 3, 4, 8, generator=torch.Generator().manual_seed(0))
    expected = pipeline(prompts, latents=noise, output_type="latent", **PIPELINE_ARGUMENTS).frames
    model = build_model(wan21, solver=solver, sample_steps=5)
    empty_history = noise[:, :, :0]
    actual = model.sample_latents(empty_history, Controls(), encode_prompts(model, prompts), noise)
    assert (expected - noise).abs().mean() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_sampling_from_a_first_frame_matches_the_ti2v_pipeline(wan22):
    base = WanPipeline.from_pretrained(wan22, text_encoder=None, tokenizer=None)
    pipeline = WanImageToVideoPipeline(
        None, None, base.vae, base.scheduler, transformer=base.transformer, expand_timesteps=True
    )
    generator = torch.Generator().manual_seed(0)
    frame = torch.randint(256, (1, 1, 32, 64, 3), dtype=torch.uint8, generator=generator)
    noise = torch.randn(1, 6, 3, 2, 4, generator=generator)
    inputs = {"image": frame[0].movedim(-1, 1) / 255, "prompt_embeds": torch.zeros(1, 512, 16), "latents": noise}
    expected_latents = pipeline(**inputs, **PIPELINE_ARGUMENTS, output_type="latent").frames
    expected_video = 255 * pipeline(**inputs, **PIPELINE_ARGUMENTS, output_type="np").frames

    model = build_model(wan22, solver="unipc", sample_steps=5)
    history = model.autoencoder.encode(frame)
    future = model.sample_latents(history, Controls(), encode_prompts(model, [""]), noise[:, :, 1:])
    latents = torch.cat([history, future], 2)
    torch.testing.assert_close(latents, expected_latents, atol=1e-4, rtol=1e-4)
    assert np.abs(model.autoencoder.decode(latents).numpy() - expected_video).max() < 0.6


def test_bfloat16_model_keeps_modulation_rope_and_lora_in_float32(wan21):
    float32_model = build_model(wan21)
    bfloat16_model = build_model(wan21, use_bfloat16=True, lora_rank=2)
    backbone = bfloat16_model.backbone
    assert backbone.proj_out.weight.dtype == torch.bfloat16
    assert backbone.rope.freqs_cos.dtype == backbone.scale_shift_table.dtype == torch.float32
    assert {parameter.dtype for parameter in backbone.parameters() if parameter.requires_grad} == {torch.float32}

    history, future = torch.randn(1, 4, 3, 4, 8).tensor_split([1], 2)
    text = encode_prompts(float32_model, ["lift"])
    tau = torch.tensor([0.3])
    expected = float32_model.build_velocity_field(history, Controls(), text)(future, tau)
    actual = bfloat16_model.build_velocity_field(history, Controls(), text)(future, tau)
    assert (actual - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("fixture_name", ["wan21", "wan22"])
def test_autoencoder_is_causal_and_rejects_partial_latent_frames(fixture_name, request):
    autoencoder = BackboneSource(str(request.getfixturevalue(fixture_name))).load_autoencoder()
    video = torch.randint(256, (1, 9, 32, 32, 3), dtype=torch.uint8)
    torch.testing.assert_close(autoencoder.encode(video)[:, :, :2], autoencoder.encode(video[:, :5]))
    with pytest.raises(InputError, match="drop 3 of 8 frames. Pass 5 or 9"):
        autoencoder.encode(video[:, :8])
