"""A family or an autoencoder is added by one file."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from skimage import data
from skimage.metrics import peak_signal_noise_ratio

from ioi_lightning import InputError, contract
from ioi_lightning.backbone.registry import PLUGINS_VARIABLE
from ioi_lightning.backbone.source import BackboneSource, LatentGeometry
from ioi_lightning.backbone.tiny.initialization import save_untrained_transformer
from ioi_lightning.config.settings import TinyBackboneSettings
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.storage import hub

EXAMPLE = Path(__file__).parents[2] / "docs/examples/own_autoencoder.py"
FAMILY_SOURCE = """
from dataclasses import replace

from ioi_lightning.backbone.wan.adapter import WanBackbone
from ioi_lightning.backbone.wan.family import WAN


class IgnoresConditioner(WanBackbone):
    def run_blocks(self, stream, conditioner, embedding):
        return stream


FAMILY = replace(WAN, build_adapter=IgnoresConditioner)
"""


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    path = tmp_path / "plugin.py"
    monkeypatch.setenv(PLUGINS_VARIABLE, f"{path}{os.pathsep}")
    return path


@pytest.mark.slow
def test_example_autoencoder_reconstructs_a_photograph_with_its_real_weights(tmp_path, plugin_path, monkeypatch):
    directory = tmp_path / "backbone"
    save_untrained_transformer(TinyBackboneSettings(codec_channels=4), directory)
    (directory / "vae").symlink_to(hub.download_snapshot("stabilityai/sd-vae-ft-mse", ["config.json", "*.safetensors"]))
    shutil.copyfile(EXAMPLE, plugin_path)
    source = BackboneSource(str(directory))
    assert source.geometry == LatentGeometry(temporal_stride=1, spatial_stride=8, patch_size=1, channels=4)
    photograph = torch.from_numpy(data.astronaut())
    video = torch.stack([photograph[:64, :64], photograph[90:154, 190:254]])[None]
    autoencoder = source.load_autoencoder()
    future = autoencoder.decode_future(autoencoder.encode(video), video[:, :1])
    # AutoencoderKL.encode and decode give this value for the same crop.
    assert peak_signal_noise_ratio(video[:, 1:].numpy(), future.numpy()) == pytest.approx(19.42, abs=0.05)

    monkeypatch.delenv(PLUGINS_VARIABLE)
    with pytest.raises(InputError, match=f"its VAE is a AutoencoderKL, which no file in {PLUGINS_VARIABLE} adds"):
        BackboneSource(str(directory))


def test_family_plugin_is_loaded_checked_and_part_of_the_identity(wan22, plugin_path):
    identities = []
    for suffix in ("", "# A comment.", "SCALE = 2"):
        plugin_path.write_text(FAMILY_SOURCE + suffix)
        source = BackboneSource(str(wan22))
        identities.append(source.identity)
    assert identities[0] == identities[1] != identities[2]
    assert type(source.family.build_adapter(source.load_transformer())).__name__ == "IgnoresConditioner"
    with pytest.raises(contract.ContractError, match="ignores 'joints'. The backbone was a WanTransformer3DModel"):
        contract.check_output_depends_on_actions(Scheme("additive"))


def test_plugin_without_a_descriptor_is_rejected(wan22, plugin_path):
    plugin_path.write_text("from ioi_lightning.backbone.wan.family import WAN")
    with pytest.raises(InputError, match="defines no BackboneFamily or AutoencoderType"):
        BackboneSource(str(wan22))
