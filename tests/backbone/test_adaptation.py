"""A backbone that was not trained on clean history is adapted once, and all arms share the adaptation."""

import shutil

import pytest
import torch

from conditioners.none import NoActions
from experiments.config import load_preset
from experiments.pretraining import adaptation
from experiments.runs.run import Run
from ioi_lightning import InputError, WorldModel
from ioi_lightning.backbone.adaptation import save_adaptation
from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.wan.adapter import WanBackbone
from tests.helpers import get_training_batch, make_smoke_plan, train_run

SHORT_RUN = {
    "data.sim.episodes": 6,
    "data.future": 4,
    "data.clip_stride": 40,
    "data.split.test": 0.3,
    "trainer.max_steps": 1,
    "backbone.adaptation.lr": 0.05,
}
NO_ADAPTATION = {"backbone.adaptation.steps": 0}


def make_plan(backbone_directory, overrides=None):
    backbone = str(backbone_directory) if backbone_directory else None
    return make_smoke_plan("adaln", {"backbone.pretrained": backbone} | (overrides or {}))


def test_merged_adaptation_matches_the_unmerged_lora(wan21, tmp_path):
    base_source = BackboneSource(str(wan21))
    lora_backbone = WanBackbone(base_source.load_transformer())
    lora_backbone.add_lora(2)
    for parameter in lora_backbone.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    save_adaptation(lora_backbone, tmp_path / "lora.safetensors")
    adapted_source = base_source.with_adaptation(tmp_path / "lora.safetensors")

    text = TextEmbedding(torch.randn(1, 2, 16), torch.ones(1, 2))
    inputs = torch.randn(1, 4, 2, 4, 4), torch.tensor([[0.0, 500]]), text, 1, NoActions(None), None
    expected = lora_backbone(*inputs)
    merged_output = WanBackbone(adapted_source.load_transformer())(*inputs)
    base_output = WanBackbone(base_source.load_transformer())(*inputs)
    torch.testing.assert_close(merged_output, expected, atol=1e-5, rtol=1e-4)
    assert (base_output - expected).abs().max() > 0.01
    assert adapted_source.fingerprint != base_source.fingerprint


def test_backbone_is_adapted_only_for_an_unsupported_history_length(wan21, wan22):
    assert all(load_preset(name).backbone.adaptation.steps for name in ("cpu", "gpu", "paper"))
    assert make_plan(wan21).has_adaptation
    assert make_plan(wan22, {"data.history": 5}).has_adaptation
    assert make_plan(None, {"backbone.small.history": False}).has_adaptation
    for backbone_directory in (wan22, None):
        plan = make_plan(backbone_directory)
        assert plan.weights_id == make_plan(backbone_directory, NO_ADAPTATION).weights_id
        assert not any("history" in note for note in plan.notes)
    unadapted_plan = make_plan(wan21, NO_ADAPTATION)
    assert unadapted_plan.backbone_id != make_plan(wan21).backbone_id
    assert any("was not trained on clean history" in note for note in unadapted_plan.notes)


@pytest.mark.slow
def test_arms_share_one_adaptation_and_exports_contain_it(wan21, tmp_path, monkeypatch):
    monkeypatch.setenv("IOI_CACHE", str(tmp_path / "cache"))
    backbone_directory = shutil.copytree(wan21, tmp_path / "wan")
    overrides = SHORT_RUN | {"backbone.pretrained": str(backbone_directory)}
    first_run = train_run(tmp_path / "first", "additive", overrides)
    model = first_run.model
    batch = get_training_batch(first_run.data)
    base_weight = BackboneSource(str(backbone_directory)).load_transformer().blocks[0].attn1.to_q.weight
    assert not model.backbone.blocks[0].wan.attn1.to_q.weight.allclose(base_weight)
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())

    monkeypatch.setattr(adaptation, "train_adaptation", lambda *_: pytest.fail("The adaptation was trained again."))
    fingerprint = model.components.backbone_fingerprint
    other_plan = make_smoke_plan("none", overrides | {"seed": 1, "model.lr": 0.1})
    assert Run(other_plan, tmp_path / "second").model.components.backbone_fingerprint == fingerprint
    shutil.rmtree(tmp_path / "cache/backbones")
    third_run = Run(other_plan, tmp_path / "third", shared_backbone_directory=tmp_path / "first/model/backbone")
    assert third_run.model.components.backbone_fingerprint == fingerprint

    run_directory = (tmp_path / "first").rename(tmp_path / "moved")
    backbone_directory = backbone_directory.rename(tmp_path / "wan moved")
    for model_path in (run_directory / "model", run_directory / "last.ckpt"):
        loaded_model = WorldModel.from_export(model_path, backbone=backbone_directory)
        assert loaded_model.compute_loss(batch).equal(model.compute_loss(batch))
    file_names = {path.name for path in (run_directory / "model/backbone").iterdir()}
    assert file_names == {"adaptation.safetensors", "seen_episodes.json"}
    shutil.rmtree(run_directory / "model/backbone")
    with pytest.raises(InputError, match="adaptation.safetensors"):
        WorldModel.from_export(run_directory / "model", backbone=backbone_directory)
