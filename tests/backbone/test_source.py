"""Validation, lazy downloads and prompt caching of a ``BackboneSource``."""

import json
import shutil

import pytest
import torch

from experiments.config import load_preset
from experiments.config.bundle import load_bundled_backbone
from experiments.estimation.flops import count_flops
from ioi_lightning import InputError
from ioi_lightning.backbone import prompt_encoder
from ioi_lightning.backbone.prompt_encoder import PromptEncoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.tiny.initialization import build_meta_autoencoder
from tests.helpers import make_smoke_plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.size": [48, 70]}, r"multiples of 32. Try \[64, 64\]"),
        ({"data.future": 10}, "Use 8 or 12"),
        ({"data.history": 2}, "Use 1 or 5"),
    ],
)
def test_clip_shapes_that_would_be_cropped_are_rejected(wan22, overrides, message):
    with pytest.raises(InputError, match=message):
        make_smoke_plan(changes={"backbone.pretrained": str(wan22)} | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"in_channels": 36}, "image-to-video"), ({"_class_name": "WanVACETransformer3DModel"}, "VACE")],
)
def test_unsupported_checkpoints_are_rejected(wan22, tmp_path, overrides, message):
    config_path = shutil.copytree(wan22, tmp_path / "wan") / "transformer/config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(InputError, match=f"{message}.*Wan2.1-T2V-1.3B"):
        BackboneSource(str(tmp_path / "wan"))


def test_cached_prompt_does_not_load_the_text_encoder(wan21, monkeypatch):
    prompts = ["lift the cube"]
    expected = PromptEncoder(BackboneSource(str(wan21)), prompts)(prompts)
    monkeypatch.setattr(prompt_encoder, "_load_encoder", lambda *_: pytest.fail("The text encoder was loaded again."))
    assert PromptEncoder(BackboneSource(str(wan21)), prompts)(prompts).tokens.equal(expected.tokens)
    assert expected.counts.tolist() == [[1, 1, 1, 1, 508]]


def test_hub_backbone_downloads_configs_first_and_weights_on_demand(wan21, monkeypatch):
    requested_patterns = []

    def record_download(name, allow_patterns, **_):
        requested_patterns.extend(allow_patterns)
        return str(wan21)

    monkeypatch.setattr("huggingface_hub.snapshot_download", record_download)
    source = BackboneSource("someone/tiny-wan")
    assert all(pattern.endswith(".json") for pattern in requested_patterns)
    source.load_transformer()
    assert requested_patterns[-1] == "transformer/*"


@pytest.mark.slow
def test_meta_autoencoders_have_the_decoding_flops_of_the_real_ones(wan21):
    def count_decoding_flops(autoencoder, channels, device):
        return count_flops(lambda: autoencoder.decode_values(torch.zeros(1, channels, 2, 2, 2, device=device)))

    bundled = load_bundled_backbone()
    for source in (BackboneSource(str(wan21)), bundled):
        expected = count_decoding_flops(source.load_autoencoder(), source.geometry.channels, "cpu")
        actual = count_decoding_flops(source.build_meta_autoencoder(), source.geometry.channels, "meta")
        assert actual.forward == pytest.approx(expected.forward, rel=0.01)
    small_autoencoder = build_meta_autoencoder(load_preset("cpu").backbone.small)
    assert count_decoding_flops(small_autoencoder, bundled.geometry.channels, "meta") == expected
