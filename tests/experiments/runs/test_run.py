"""One run: equal conditions for all arms, training options, stored models and the commands."""

import json
import subprocess
import sys
from itertools import islice

import lightning
import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.runs.preparation import prepare_run
from experiments.runs.run import Run
from ioi_lightning import InputError, WorldModel
from ioi_lightning.predictor import predict
from tests.helpers import RaiseAtStep, flatten_weights, get_training_batch, make_smoke_plan, train_run
from tests.tiny_wan import save_tiny_wan

ALL_TRAINING_OPTIONS = {
    "trainer.accumulate_grad_batches": 2,
    "model.optimizer": "adamw",
    "model.ema_decay": 0.8,
    "model.action_dropout": 0.3,
    "model.guidance": 1.5,
    "model.lora_rank": 2,
    "model.gradient_checkpointing": True,
}
PREDICTION_SCRIPT = """
import os, sys, numpy as np
from ioi_lightning import WorldModel
from ioi_lightning.predictor import predict
clip = np.load("clip.npz")
os.environ["IOI_CACHE"] = "empty"
np.save("checkpoint.npy", predict(WorldModel.load_from_checkpoint(sys.argv[1]), **clip))
model = WorldModel.from_export("moved")
assert model.components.backbone_source.directory.parts[0] == "moved"
np.save("export.npy", predict(model, **clip))
"""


@pytest.fixture(scope="module")
def scored_run(tmp_path_factory):
    run = train_run(tmp_path_factory.mktemp("run"))
    run.score("test")
    return run


def read_metrics(directory):
    return json.loads((directory / "result.json").read_text())["metrics"]


def test_clip_order_depends_on_the_seed_but_not_on_the_scheme():
    def load_first_latents(scheme, seed):
        _, data = prepare_run(make_smoke_plan(scheme, {"seed": seed}))
        return torch.cat([batch.latents for batch in islice(data.train_dataloader(), 15)])

    latents = load_first_latents("adaln", 0)
    assert latents.equal(load_first_latents("mkai", 0))
    assert not latents.equal(load_first_latents("adaln", 1))


def test_all_schemes_get_the_same_noise(tmp_path):
    """These schemes are initialized to the identity, so with equal noise their outputs equal those of ``none``."""
    runs = [Run(make_smoke_plan(scheme), tmp_path) for scheme in ("none", "adaln", "mkai")]
    losses = {run.model.compute_loss(get_training_batch(run.data, 3)).mean().item() for run in runs}
    videos = [run.model.predict_step(run.data.get_evaluation_batch("test", np.arange(2))).frames for run in runs]
    assert len(losses) == 1
    assert all(video.equal(videos[0]) for video in videos[1:])


@pytest.mark.slow
def test_prediction_is_independent_of_the_future_latents(scored_run):
    batch = scored_run.data.get_evaluation_batch("test", np.arange(2))
    perturbed_latents = batch.latents.clone()
    perturbed_latents[:, :, 1:] += 9
    perturbed_batch = batch._replace(latents=perturbed_latents, truth=None)
    assert scored_run.model.predict_step(perturbed_batch).frames.equal(scored_run.model.predict_step(batch).frames)


@pytest.mark.slow
def test_swapped_controls_come_from_another_episode(scored_run):
    episodes = scored_run.data.clip_index.get_clips("test").table[:, 0]
    batch = scored_run.data.get_evaluation_batch("test", np.arange(len(episodes)))
    for episode, swapped in zip(episodes, batch.other_controls.triview):
        (source_index,) = [index for index, controls in enumerate(batch.controls.triview) if controls.equal(swapped)]
        assert episodes[source_index] != episode


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, ALL_TRAINING_OPTIONS], ids=["defaults", "all_options"])
def test_twice_interrupted_run_resumes_to_identical_weights(tmp_path, options):
    # An epoch has six steps, so the second restart resumes at an epoch boundary.
    overrides = options | {"trainer.checkpoint_every": 3, "data.clip_stride": 20}

    def train_weights(name, *callbacks):
        return flatten_weights(train_run(tmp_path / name, "mkai", overrides, callbacks).model)

    for step in (4, 8):
        with pytest.raises(OSError):
            train_weights("interrupted", RaiseAtStep(step))
    expected = train_weights("uninterrupted")
    assert train_weights("interrupted", RaiseAtStep(1)).equal(expected)  # raises if training restarts from step 0
    (tmp_path / "interrupted/model/model.json").unlink()
    assert train_weights("interrupted").equal(expected)


@pytest.mark.slow
def test_gradient_accumulation_does_not_change_the_weights(tmp_path):
    def train_weights(accumulation_steps):
        overrides = {"trainer.accumulate_grad_batches": accumulation_steps, "model.optimizer": "adamw"}
        return flatten_weights(train_run(tmp_path / str(accumulation_steps), "adaln", overrides).model)

    assert (train_weights(1) - train_weights(2)).abs().mean() < 1e-5


@pytest.mark.slow
def test_moving_average_is_the_exponentially_weighted_mean_of_the_steps(tmp_path):
    step_weights = []

    class WeightRecorder(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            step_weights.append(flatten_weights(model))

    run = train_run(tmp_path, "mkai", {"model.ema_decay": 0.7}, [WeightRecorder()])
    coefficients = 0.7 ** torch.arange(len(step_weights)).flip(0)
    expected = coefficients @ torch.stack(step_weights) / coefficients.sum()
    torch.testing.assert_close(flatten_weights(run.model), expected)
    torch.testing.assert_close(flatten_weights(WorldModel.load_from_checkpoint(tmp_path / "last.ckpt")), expected)


@pytest.mark.slow
def test_guidance_extrapolates_from_the_unconditional_prediction(tmp_path):
    run = train_run(tmp_path, "adaln", {"model.action_dropout": 0.3, "model.sample_steps": 1})
    model = run.model
    batch = run.data.get_evaluation_batch("test", np.arange(2))
    history = batch.latents[:, :, :1]
    noise = torch.randn_like(batch.latents[:, :, 1:])
    conditional = model.sample_latents(history, batch.controls, batch.text, noise)
    unconditional = model.sample_latents(history, batch.controls.map(torch.zeros_like), batch.text, noise)
    assert not torch.allclose(conditional, unconditional, atol=1e-4)

    model.settings = model.settings.replace(guidance=3)
    guided = model.sample_latents(history, batch.controls, batch.text, noise)
    torch.testing.assert_close(guided, unconditional + 3 * (conditional - unconditional))


def test_lora_trains_only_the_adapter_weights(tmp_path):
    run = train_run(tmp_path, "none", {"model.lora_rank": 2})
    state_dict = torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]
    assert state_dict
    assert all("lora_" in name for name in state_dict)
    assert all(value.any() for name, value in state_dict.items() if "lora_B" in name)
    original_weight = run.model.components.backbone_source.load_transformer().blocks[0].attn1.to_q.weight
    assert run.model.backbone.blocks[0].wan.attn1.to_q.base_layer.weight.equal(original_weight)


def test_divergence_raises_an_error(tmp_path):
    with pytest.raises(FloatingPointError, match="diverged"):
        train_run(tmp_path, "additive", {"model.lr": 1e30})


def test_checkpoint_stores_only_trainable_weights_and_rejects_another_backbone(wan22, tmp_path):
    run = train_run(tmp_path, "adaln", {"backbone.pretrained": str(wan22), "trainer.max_steps": 2})
    checkpoint = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert sum(value.numel() for value in checkpoint["state_dict"].values()) == run.model.trainable_parameter_count

    other_backbone = save_tiny_wan(tmp_path / "other", "2.2", False, seed=1)
    with pytest.raises(InputError, match="another backbone"):
        WorldModel.load_from_checkpoint(tmp_path / "last.ckpt", backbone=other_backbone)
    torch.save(checkpoint | {"format_version": 99}, tmp_path / "newer.ckpt")
    with pytest.raises(InputError, match="format version 99"):
        WorldModel.load_from_checkpoint(tmp_path / "newer.ckpt")


@pytest.mark.slow
def test_checkpoint_and_moved_export_predict_in_a_new_process(scored_run, tmp_path):
    model = scored_run.model
    store = scored_run.data.clip_index.store
    table, first_clip_id = scored_run.data.clip_index.get_clips("test")
    episode, start = table[0]
    clip = {
        "history": np.array(store.read_frames(episode)[start : start + 1]),
        "joints": store.read_joints(episode)[start : start + 9],
    }
    np.savez(tmp_path / "clip.npz", **clip)
    model.export(tmp_path / "moved")
    # A package in the working directory must not shadow the bundled schemes.
    (tmp_path / "conditioners").mkdir()
    (tmp_path / "conditioners/__init__.py").write_text("raise SystemExit('the wrong package')")
    command = [sys.executable, "-c", PREDICTION_SCRIPT, scored_run.directory / "last.ckpt"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = predict(model, **clip).astype(int)
    assert np.abs(np.load(tmp_path / "checkpoint.npy") - expected).max() <= 1
    assert np.abs(np.load(tmp_path / "export.npy") - expected).max() <= 1

    scored_frames = model.predict_step(scored_run.data.get_evaluation_batch("test", np.arange(1))).frames[0].numpy()
    assert np.abs(predict(model, **clip, seed=first_clip_id).astype(int) - scored_frames).max() <= 1


@pytest.mark.slow
def test_loading_never_executes_a_plugin_that_the_file_names(scored_run, tmp_path):
    marker_path = tmp_path / "executed"
    plugin_path = tmp_path / "untrusted.py"
    plugin_path.write_text(f"open({str(marker_path)!r}, 'w')")

    scored_run.model.export(tmp_path)
    record = json.loads((tmp_path / "model.json").read_text())
    record["arguments"]["conditioner"] = str(plugin_path)
    (tmp_path / "model.json").write_text(json.dumps(record))
    with pytest.raises(InputError):
        WorldModel.from_export(tmp_path)

    checkpoint = torch.load(scored_run.directory / "last.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["conditioner"] = str(plugin_path)
    torch.save(checkpoint, tmp_path / "untrusted.ckpt")
    with pytest.raises(InputError):
        WorldModel.load_from_checkpoint(tmp_path / "untrusted.ckpt")
    assert not marker_path.exists()


@pytest.mark.slow
def test_tensorboard_logs_scalars_hparams_and_an_animated_video(scored_run):
    events = EventAccumulator(str(scored_run.directory)).Reload()
    expected_tags = {"train/loss", "train/lr", "validation/loss", "validation/psnr", "test/psnr"}
    assert expected_tags <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Scalars("validation/psnr")] == [5, 11]
    assert events.Images("test/video")[0].encoded_image_string.startswith(b"GIF89a")
    assert b"model.lr" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.slow
def test_commands_fit_validate_test_and_predict(scored_run, run_cli, run_cli_expect_error, tmp_path):
    flags = ["--metrics.test=[psnr, action_gain]", "--metrics.validation=[psnr]", "--trainer.precision=32-true"]
    run_cli("fit", "--preset", "smoke", "--scheme", "mkai", "--conditioner.every=2", "--out", tmp_path, *flags)
    for command in ("validate", "test", "predict"):
        run_cli(command, "--out", tmp_path)
    assert read_metrics(tmp_path / "test") == read_metrics(scored_run.directory)
    assert len(list(tmp_path.glob("predict/prediction/*.mp4"))) == 8

    assert "other settings" in run_cli_expect_error("fit", "--out", tmp_path, "--model.lr=0.5")
    run_cli("test", "--out", tmp_path, "--model.sample_steps=1")
    assert len(list(tmp_path.glob("test*/result.json"))) == 2


def test_config_files_and_callbacks_use_lightning_cli_syntax(run_cli, tmp_path):
    (tmp_path / "a.yaml").write_text("preset: smoke\ntrainer: {max_steps: 3}\nmodel: {lr: 0.5}\n")
    (tmp_path / "b.yaml").write_text("trainer: {checkpoint_every: 9}\n")
    file_flags = ["--config", tmp_path / "a.yaml", "-c", tmp_path / "b.yaml"]
    callback_flags = ["--callbacks+=EarlyStopping", "--callbacks.monitor=validation/psnr"]
    output = run_cli("fit", *file_flags, *callback_flags, "--model.lr", 0.25, "--data.size=48", "--print_config")
    config = yaml.safe_load(output)
    assert config["trainer"]["max_steps"] == 3
    assert config["trainer"]["checkpoint_every"] == 9
    assert config["trainer"]["callbacks"][0]["init_args"]["monitor"] == "validation/psnr"
    assert config["model"]["lr"] == 0.25
    assert config["data"]["size"] == [48, 48]
    assert config["data"]["batch_size"] == 4

    help_text = run_cli("fit", "--help")
    assert all(flag in help_text for flag in ("--test-data", "--model.lr", "--config"))
