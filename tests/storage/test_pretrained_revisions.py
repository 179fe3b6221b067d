"""The revisions of the pretrained path: their probes, and the cache keys and run ids that each one invalidates."""

import shutil
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from experiments.config.bundle import load_bundled_backbone
from ioi_lightning.backbone.adaptation import save_adaptation
from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.prompt_encoder import PromptEncoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.wan.adapter import WanBackbone
from ioi_lightning.conditioner import Conditioner
from ioi_lightning.config.settings import DataSettings, ModelSettings
from ioi_lightning.data.caches.encoder import TrackEncoder
from ioi_lightning.head import HeadInputs, HeadSpec
from ioi_lightning.models import flow_matching
from ioi_lightning.models.unet_head import UNetHead
from ioi_lightning.optim.factory import create_optimizer
from ioi_lightning.storage import revisions
from tests.backbone.cosmos_samples import save_tiny_cosmos
from tests.helpers import make_smoke_plan
from tests.storage.test_revisions import check_revision

TOLERANCE = 1e-3


def make_tensor(name, *shape):
    """Return normal samples seeded by ``name``. NumPy's legacy stream is the same in every release."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def copy_with_fixed_weights(source, destination):
    """Replace the libraries' initial weights, so that a change to their initialization changes no revision."""
    shutil.copytree(source, destination)
    for file in destination.glob("*/*.safetensors"):
        weights = {}
        for name, weight in load_file(file).items():
            seed_name = "shared.weight" if "embed_tokens" in name else name
            fan_in = weight[0].numel()
            weights[name] = make_tensor(seed_name, *weight.shape) / max(fan_in, 4) ** 0.5
            if "norm" in name and not name.endswith("bias"):
                weights[name] += 1
        save_file(weights, file, {"format": "pt"})
    return BackboneSource(str(destination))


@pytest.fixture(scope="module")
def backbones(wan21, wan22, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fixed_weights")
    return [copy_with_fixed_weights(source, directory / source.name) for source in (wan21, wan22)]


def run_transformer(backbone, make_conditioner=Conditioner):
    """Return the output for one history and one future latent frame, with a prompt of two tokens."""
    conditioner = make_conditioner(backbone.build_spec((2, 4, 4), 4))
    text = TextEmbedding(make_tensor("text", 1, 3, 16), torch.tensor([[1.0, 1.0, 2.0]]))
    return backbone(make_tensor("latents", 1, 4, 2, 4, 4), torch.tensor([[0.0, 700.0]]), text, 1, conditioner, None)


def test_pixel_head():
    head = UNetHead(HeadSpec((16, 24), 3, 2, prediction=1, masks=(2,)), 4)
    head.load_state_dict({name: 0.1 * make_tensor(name, *weight.shape) for name, weight in head.state_dict().items()})
    images = make_tensor("images", 2, 6, 3, 16, 24).tanh()
    frames = head(HeadInputs(images[:, 0], images[:, 1], images[:, 2:5], make_tensor("vectors", 2, 2))).detach()
    check_revision(revisions.PIXEL_HEAD, [frames, head.compute_loss(frames, images[:, 5])], TOLERANCE)


def test_wan_encoder(backbones):
    video = (127 + 50 * make_tensor("video", 1, 6, 32, 32, 3)).clamp(0, 255).byte()
    check_revision(
        revisions.WAN_ENCODER,
        [backbone.load_autoencoder().encode(video, memory=1) for backbone in backbones],
        TOLERANCE,
    )


def test_wan_decoder(backbones):
    context_frames = torch.zeros(1, 2, 32, 32, 3, dtype=torch.uint8)
    videos = []
    for backbone in backbones:
        latents = make_tensor("latents", 1, backbone.geometry.channels, 3, 2, 2)
        videos.append(backbone.load_autoencoder().decode_future(latents, context_frames, memory=1) / 255)
    check_revision(revisions.WAN_DECODER, videos, TOLERANCE)


def test_wan_transformer(backbones):
    check_revision(
        revisions.WAN_TRANSFORMER, [run_transformer(WanBackbone(backbones[0].load_transformer()))], TOLERANCE
    )


def test_text_encoder(backbones):
    prompts = ["lift  the red cube ", ""]
    text = PromptEncoder(backbones[0], prompts)(prompts)
    check_revision(revisions.TEXT_ENCODER, [text.tokens, text.counts], TOLERANCE)


def test_cosmos(wan21, tmp_path):
    source = copy_with_fixed_weights(save_tiny_cosmos(tmp_path / "random", wan21), tmp_path / "fixed")
    backbone = source.family.build_adapter(source.load_transformer())
    text = PromptEncoder(source, ["lift"])(["lift"])
    history, future = make_tensor("latents", 1, 4, 2, 4, 4).tensor_split([1], 2)

    def predict_velocity(latents, tau):
        return backbone.predict_velocity(history, latents, tau, text, Conditioner(None), None, None)

    velocity = predict_velocity(future, torch.tensor([0.3]))
    sample = flow_matching.sample_latents(predict_velocity, future, "unipc", 3, source.noise_schedule)
    check_revision(revisions.COSMOS, [text.tokens, velocity / 100, sample / 100], TOLERANCE)


def test_adamw():
    weights = [torch.nn.Parameter(make_tensor("matrix", 4, 4)), torch.nn.Parameter(make_tensor("bias", 4))]
    optimizer = create_optimizer(
        weights, ModelSettings(optimizer="adamw", lr=0.3, weight_decay=0.1), use_bfloat16=False
    )
    for step in range(40):
        for weight in weights:
            # The gradients span several orders of magnitude, so that epsilon and both betas affect the result.
            weight.grad = make_tensor(f"gradient {step}", *weight.shape) * torch.logspace(0, -8, 4) * 0.9**step
        optimizer.step()
    check_revision(revisions.ADAMW, [weight.detach() for weight in weights], TOLERANCE)


def test_lora(backbones, tmp_path):
    arrays = []
    for rank in (1, 8):  # these take the two code paths of the forward pass
        backbone = WanBackbone(backbones[0].load_transformer())
        torch.manual_seed(0)
        backbone.add_lora(rank)
        factors = {name: weight for name, weight in backbone.named_parameters() if weight.requires_grad}
        initial_norms = [weight.detach().norm() for weight in factors.values()]
        for name, weight in factors.items():
            weight.data = 0.2 * make_tensor(name, *weight.shape)
        output = run_transformer(backbone)
        output.square().mean().backward()
        gradients = torch.cat([weight.grad.flatten() for weight in factors.values()])
        arrays += [initial_norms, output.detach(), 10 * gradients]
    save_adaptation(backbone, tmp_path / "adaptation.safetensors")
    merged = WanBackbone(backbones[0].with_adaptation(tmp_path / "adaptation.safetensors").load_transformer())
    check_revision(revisions.LORA, [*arrays, run_transformer(merged)], TOLERANCE)


def test_side_blocks(backbones):
    backbone = WanBackbone(backbones[0].load_transformer())
    spec = backbone.build_spec((2, 4, 4), 4)
    side_blocks = torch.nn.Sequential(spec.copy_block(0), spec.copy_block(1))
    outputs = []

    class Recorder(Conditioner):
        def enter(self, stream, code):
            outputs.append(side_blocks(stream).tokens)
            return stream

    run_transformer(backbone, Recorder)
    outputs[0].square().mean().backward()
    gradients = torch.cat([weight.grad.flatten() for weight in side_blocks.parameters()])
    check_revision(revisions.SIDE_BLOCKS, [outputs[0].detach(), gradients], TOLERANCE)


def test_unipc():
    def compute_velocity(latents, tau):
        return (2 * latents).sin() + 3 * tau[:, None]

    check_revision(
        revisions.UNIPC,
        [flow_matching.sample_latents(compute_velocity, make_tensor("noise", 2, 8), "unipc", 5, 3.0)],
        TOLERANCE,
    )


def list_cache_keys(wan21, wan22):
    """Return run ids and cache keys by name. Each run's name says how it differs from ``small``."""
    unadapted = {"backbone.adaptation.steps": 0}
    variants = {
        "small": ("adaln", {}),
        "adamw": ("adaln", {"model.optimizer": "adamw"}),
        "lora": ("adaln", {"model.lora_rank": 2}),
        "unipc": ("adaln", {"model.solver": "unipc"}),
        "mkai": ("mkai_plus", {}),
        "wan": ("adaln", unadapted | {"backbone.pretrained": str(wan22)}),
        "wan_text": ("adaln", unadapted | {"backbone.pretrained": str(wan21)}),
        "wan_text_adapted": ("adaln", {"backbone.pretrained": str(wan21)}),
    }
    keys = {}
    for name, (scheme, changes) in variants.items():
        plan = make_smoke_plan(scheme, changes)
        keys[f"{name} weights"] = plan.weights_id
        keys[f"{name} scores"] = plan.id
    keys["wan latents"] = TrackEncoder(BackboneSource(str(wan22)), DataSettings(), "cpu").get_video_encoding().key
    keys["small latents"] = TrackEncoder(load_bundled_backbone(), DataSettings(), "cpu").get_video_encoding().key
    keys["prompt"] = PromptEncoder(BackboneSource(str(wan21)), ["push"])._cache_directories["push"]
    return keys


WAN_RUNS = ["wan", "wan_text", "wan_text_adapted"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("revision", "retrained_runs", "other_keys"),
    [
        ("WAN_ENCODER", WAN_RUNS, ["wan latents"]),
        ("WAN_DECODER", [], [f"{name} scores" for name in WAN_RUNS]),
        ("WAN_TRANSFORMER", WAN_RUNS, ["prompt"]),  # A family's revisions also cover its text encoding.
        ("TEXT_ENCODER", ["wan_text", "wan_text_adapted"], ["prompt"]),
        ("ADAMW", ["adamw", "wan_text_adapted"], []),
        ("LORA", ["lora", "wan_text_adapted"], []),
        ("SIDE_BLOCKS", ["mkai"], []),
        ("UNIPC", [], ["unipc scores"]),
    ],
)
def test_a_revision_invalidates_exactly_its_dependents(wan21, wan22, monkeypatch, revision, retrained_runs, other_keys):
    before = list_cache_keys(wan21, wan22)
    monkeypatch.setattr(revisions, revision, (123.0,))
    after = list_cache_keys(wan21, wan22)
    expected = {f"{name} {stage}" for name in retrained_runs for stage in ("weights", "scores")} | set(other_keys)
    assert {name for name in before if before[name] != after[name]} == expected


def test_a_revision_at_its_initial_value_leaves_a_key_unchanged(monkeypatch):
    monkeypatch.setattr(revisions, "LORA", revisions._INITIAL_VALUES["LORA"])
    assert revisions.apply_revisions("key", "LORA") == "key"
