"""Weights that release 0.3.0 stored under earlier submodule names still load.

The bundled demo model is such an export, and is the source of the old keys in these tests.
"""

import pkgutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from conditioners._gated_block import GatedResidualBlock
from conditioners._window_network import WindowNetwork
from ioi_lightning import WorldModel
from ioi_lightning.backbone.tiny.refiner import FineTunedRefiner, Refiner
from ioi_lightning.optim.moving_average import RAW_WEIGHTS_KEY
from ioi_lightning.storage.exports import AUTOENCODER_PREFIX, DEMO_DIRECTORY, StoredModel
from ioi_lightning.storage.migrations.weight_keys import RENAMED_SUBMODULES, upgrade_weight_keys


@pytest.fixture
def model():
    return WorldModel.from_export(DEMO_DIRECTORY)


@pytest.fixture
def old_weights():
    weights = StoredModel(DEMO_DIRECTORY).read_weights()
    return {key: weight for key, weight in weights.items() if not key.startswith(AUTOENCODER_PREFIX)}


def test_every_rename_refers_to_an_existing_class_and_submodule(model):
    refiner = FineTunedRefiner(Refiner(4))
    window = WindowNetwork(model.conditioner.spec, 4)
    modules = [*window.modules(), *model.autoencoder.modules(), *refiner.modules()]
    for class_path, renames in RENAMED_SUBMODULES.items():
        module = next(module for module in modules if isinstance(module, pkgutil.resolve_name(class_path)))
        assert set(renames.values()) <= dict(module.named_children()).keys()


def test_custom_modules_with_the_old_names_are_unaffected():
    subclass_instance = type("CustomBlock", (GatedResidualBlock,), {})(2)
    subclass_instance.out = nn.Linear(2, 2)
    module = nn.ModuleDict({"see": nn.ModuleDict({"both": nn.Linear(2, 2)}), "think": subclass_instance})
    assert list(upgrade_weight_keys(module, module.state_dict())) == list(module.state_dict())


def test_refiner_loads_old_keys_as_a_submodule():
    """Checkpoints of an interrupted pre-training store the refiner under a prefix."""
    weights = load_file(DEMO_DIRECTORY / "backbone/vae/restorer.safetensors")
    parent = nn.ModuleDict({"network": Refiner(len(weights["enter.bias"]))})
    parent.load_state_dict({f"network.{key}": weight for key, weight in weights.items()})
    assert parent.network.encoder.conv2.weight.equal(weights["early.second.weight"].float())


def test_format_2_checkpoint_restores_raw_and_averaged_weights(model, old_weights):
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    average_state = {"step": 1, "averages": [parameter.detach() + 1 for parameter in trainable.values()]}
    checkpoint = {
        "format_version": 2,
        "backbone_fingerprint": model.components.backbone_fingerprint,
        "state_dict": old_weights,
        "callbacks": {"MovingAverage": average_state},
    }
    model.on_load_checkpoint(checkpoint)
    assert checkpoint["state_dict"].keys() == model.state_dict().keys()
    for (name, parameter), raw_weight in zip(trainable.items(), average_state[RAW_WEIGHTS_KEY], strict=True):
        assert raw_weight.float().equal(parameter)
        assert checkpoint["state_dict"][name].equal(parameter + 1)


def test_renamed_weights_are_loaded_when_the_strategy_has_consumed_the_state_dict(model, old_weights, tmp_path):
    """``ModelParallelStrategy`` loads only the keys that match, and removes ``state_dict`` before the hook runs."""
    checkpoint = {"format_version": 2, "backbone_fingerprint": model.components.backbone_fingerprint}
    torch.save(checkpoint | {"state_dict": old_weights}, tmp_path / "last.ckpt")
    model._trainer = SimpleNamespace(ckpt_path=tmp_path / "last.ckpt")
    window = model.conditioner.window
    nn.init.zeros_(window.crop_proj.weight)
    nn.init.zeros_(window.forecaster.head.weight)
    model.on_load_checkpoint(checkpoint)
    assert window.crop_proj.weight.equal(old_weights["conditioner.window.see.weight"])
    assert window.forecaster.head.weight.equal(old_weights["conditioner.window.forecaster.answer.weight"])
