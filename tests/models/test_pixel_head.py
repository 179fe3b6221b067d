"""Pixel heads: their inputs, their independence from the conditioner, their run ids, and stored models."""

import numpy as np
import pytest
import torch

from experiments.estimation.meta_model import MetaModel, count_training_flops
from experiments.runs.run import Run
from ioi_lightning import InputError, WorldModel
from ioi_lightning.batch import HeadBatch
from ioi_lightning.conditioner import Controls
from ioi_lightning.controls.episode import Episode
from ioi_lightning.head import HeadSpec, PixelHead
from ioi_lightning.models.head_inference import gather_head_inputs
from ioi_lightning.predictor import make_batch, predict
from tests.helpers import get_training_batch, make_smoke_plan, train_run

SMALL_HEAD = {"model.head_size": 8, "trainer.max_steps": 4}


def test_head_inputs_belong_to_the_selected_frames():
    frame_numbers = torch.arange(4, dtype=torch.uint8).view(1, 4, 1, 1, 1).expand(2, 4, 2, 2, 3)
    context_frames = torch.tensor([[9, 255], [9, 0]], dtype=torch.uint8).view(2, 2, 1, 1, 1).expand(2, 2, 2, 2, 3)
    joints = torch.tensor([[0.0, 1, 10, 20, 30, 40], [0, 2, 50, 60, 70, 80]])[..., None]
    batch = HeadBatch(torch.tensor([[3, 0], [1, 2]]), torch.empty(2, 2, 0, 2, 2, 3, dtype=torch.uint8))
    inputs = gather_head_inputs(frame_numbers, context_frames, Controls(joints=joints), batch)
    assert ((inputs.decoded[:, 0, 0, 0] + 1) * 127.5).round().tolist() == [3, 0, 1, 2]
    assert inputs.history[:, 0, 0, 0].tolist() == [1, 1, -1, -1]
    assert inputs.vectors.tolist() == [[40, 39], [10, 9], [60, 58], [70, 68]]


def test_loss_prefers_a_sharp_misplaced_edge_to_a_blurred_one_more_than_pixel_errors_do():
    truth = torch.zeros(1, 3, 16, 16)
    truth[..., 6] = 1
    misplaced = truth.roll(1, -1)
    erased = torch.zeros_like(truth)
    compute_loss = PixelHead(HeadSpec((16, 16), 0, 0), 1).compute_loss
    pixel_ratio = (misplaced - truth).norm() / (erased - truth).norm()
    assert compute_loss(misplaced, truth) / compute_loss(erased, truth) < pixel_ratio
    assert compute_loss(truth, truth) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["adaln", "mkai"])
def test_a_head_changes_neither_the_conditioner_nor_its_gradients(tmp_path, scheme):
    gradients = []
    for has_head in (False, True):
        run = Run(make_smoke_plan(scheme, SMALL_HEAD | {"model.head": has_head}), tmp_path / str(has_head))
        run.model.compute_loss(get_training_batch(run.data)).mean().backward()
        gradients.append([parameter.grad for parameter in run.model.conditioner.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert run.model.head.pixel_output.weight.grad.any()


@pytest.mark.slow
def test_a_stored_model_predicts_what_the_run_scored(tmp_path):
    run = train_run(tmp_path, "warp_residual", SMALL_HEAD)
    assert run.score("test")["action_gain"] > 1
    clip_index = run.data.clip_index
    table, first_id = clip_index.get_clips("test")
    episode_index, start = table[0].tolist()
    data = clip_index.source.read_episode(episode_index)
    episode = Episode(np.stack(list(data.frames)), data.joints, data.calibration)
    clip = slice(start, start + 9)
    batch = run.data.get_evaluation_batch("test", np.arange(1))
    expected = run.model.predict_step(batch).frames[0].numpy()
    model = WorldModel.from_export(tmp_path / "model")
    actual = predict(model, episode.frames[clip][:1], episode.joints[clip], episode.camera.rows(clip), seed=first_id)
    assert np.abs(actual / 1.0 - expected).max() <= 1
    torch.testing.assert_close(make_batch(model, [(episode, start)], for_evaluation=True).head, batch.head)


@pytest.mark.slow
def test_warp_residual_trains_and_rolls_out_on_a_pretrained_backbone(tmp_path, wan21, run_cli):
    run = train_run(tmp_path / "run", "warp_residual", SMALL_HEAD | {"backbone.pretrained": str(wan21)})
    assert run.score("test")["action_gain"] > 1
    run_cli("rollout", tmp_path / "run", "--frames", 12, "--episodes", 1, "--out", tmp_path / "rollout")
    assert any((tmp_path / "rollout").rglob("*.mp4"))


@pytest.mark.slow
def test_the_head_alone_never_calls_the_transformer(tmp_path, monkeypatch):
    monkeypatch.setattr("ioi_lightning.models.world_model.WorldModel.build_velocity_field", None)
    run = train_run(tmp_path, "warp_residual", SMALL_HEAD | {"model.head_only": True})
    assert run.score("test")["action_gain"] > 1
    assert not list(run.model.conditioner.parameters())


def test_the_head_counts_in_parameters_and_flops():
    plans = [make_smoke_plan("mkai", changes) for changes in ({}, {"model.head": True}, {"model.head_only": True})]
    without_head, with_head, head_alone = (MetaModel.from_plan(plan).trainable_params for plan in plans)
    assert with_head == without_head + head_alone
    without_head, with_head, head_alone = (count_training_flops(plan, 1) for plan in plans)
    assert with_head > without_head + head_alone > without_head  # The remainder is decoding.


def test_head_settings_change_only_the_ids_of_runs_with_a_head():
    def get_id(scheme, **settings):
        return make_smoke_plan(scheme, {f"model.{key}": value for key, value in settings.items()}).weights_id

    assert get_id("mkai") == get_id("mkai", head=False, head_size=8) != get_id("mkai", head=True)
    assert get_id("warp_residual") == get_id("warp_residual", head=True) != get_id("warp_residual", head=False)
    assert get_id("warp_residual") != get_id("warp_residual", head_size=8)


def test_a_head_excludes_refiner_finetuning():
    with pytest.raises(InputError, match="replaces the refiner"):
        make_smoke_plan("warp_residual", {"model.polish_steps": 2})
