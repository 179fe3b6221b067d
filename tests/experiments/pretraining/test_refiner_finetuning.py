"""Fine-tuning the refiner on a trained model's predictions, which ``model.polish_steps`` enables."""

import shutil

import numpy as np
import pytest
import torch

from experiments.pretraining.refiner_finetuning import crop_moving_regions
from experiments.runs.run import Run
from ioi_lightning import InputError, WorldModel
from ioi_lightning.env.loading import compute_model_digest, open_model
from tests.helpers import make_smoke_plan, train_run

FINETUNING_SETTINGS = {
    "backbone.small.restorer_steps": 2,
    "backbone.small.restorer_width": 4,
    "model.polish_steps": 3,
    "data.memory": 1,
    "data.future": 4,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), "additive", FINETUNING_SETTINGS)


@pytest.mark.slow
def test_export_and_checkpoint_reproduce_the_finetuned_predictions(run):
    batch = run.data.get_batch("test", np.arange(2), range(2))
    expected_frames = run.model.predict_step(batch).frames
    assert run.model.autoencoder.refiner.detail_head[-1].weight.any()  # it is initialized to zero
    loaded_models = [
        open_model(run.directory),
        Run(run.plan, run.directory).model,
        WorldModel.load_from_checkpoint(run.directory / "last.ckpt"),
    ]
    for model in loaded_models:
        assert model.predict_step(batch).frames.equal(expected_frames)


def test_format_2_checkpoint_loads_the_refiner_from_the_export_or_warns(run, tmp_path, caplog):
    directory = shutil.copytree(run.directory, tmp_path / "run")
    checkpoint_path = directory / "last.ckpt"
    expected_digest = compute_model_digest(WorldModel.load_from_checkpoint(checkpoint_path))
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    del checkpoint["polisher_state_dict"]
    torch.save(checkpoint | {"format_version": 2}, checkpoint_path)
    assert compute_model_digest(WorldModel.load_from_checkpoint(checkpoint_path)) == expected_digest
    assert "no fine-tuned refiner" not in caplog.text

    (directory / "model/trained.safetensors").unlink()
    assert compute_model_digest(WorldModel.load_from_checkpoint(checkpoint_path)) != expected_digest
    assert "no fine-tuned refiner" in caplog.text


def test_refiner_uses_the_memory_frame_and_ignores_the_history_frame(run):
    torch.manual_seed(0)
    memory_frame, history_frame = torch.randint(256, (2, 1, 1, *run.model.data.size, 3), dtype=torch.uint8)
    context_frames = torch.cat([memory_frame, history_frame], 1)
    autoencoder = run.model.autoencoder
    latents = autoencoder.encode(torch.cat([context_frames, memory_frame.repeat_interleave(4, 1)], 1), 1)
    frames = autoencoder.decode_future(latents, context_frames, 1)
    assert (frames.float() - memory_frame).abs().mean() < 10  # independent random frames differ by 85
    assert frames.equal(autoencoder.decode_future(latents, memory_frame.repeat_interleave(2, 1), 1))


def test_crops_contain_the_motion_even_in_a_corner():
    motion = torch.zeros(2, 1, 32, 48)
    motion[0, 0, 10:14, 20:24] = 1
    motion[1, 0, -4:, -4:] = 2
    (crops,) = crop_moving_regions(motion, motion)
    assert crops.sum((1, 2, 3)).tolist() == [2 * 64, 64]


def test_backbone_without_a_refiner_is_rejected(wan21):
    for overrides in ({}, {"backbone.pretrained": str(wan21)}):
        with pytest.raises(InputError, match="a small backbone with a refiner"):
            make_smoke_plan("additive", {"model.polish_steps": 1} | overrides)


def test_step_count_changes_the_weights_id():
    plans = [make_smoke_plan("additive", FINETUNING_SETTINGS | {"model.polish_steps": steps}) for steps in (0, 1, 2)]
    assert len({plan.weights_id for plan in plans}) == 3
