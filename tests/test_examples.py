"""The manual's examples, run in a directory outside the checkout. own_reader.py is tested with the readers."""

import json
import math
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from ablations.execution.trial_storage import open_storage
from ablations.tuned_settings import load_tuned_settings
from ioi_lightning import InputError, WorldModel
from ioi_lightning.controls.rig import Rig
from ioi_lightning.env.loading import open_model
from ioi_lightning.evaluation.metric import MetricPlugin, Pair, Setup
from ioi_lightning.evaluation.preview_clips import select_preview_indices
from ioi_lightning.predictor import predict
from tests.helpers import make_set_flags, make_smoke_plan, read_rows

EXAMPLES = Path(__file__).parents[1] / "docs/examples"


@pytest.fixture
def examples_directory(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_test_clip(index):
    """Return the frames, joints and calibration of a test clip of the smoke preset."""
    clip_index = make_smoke_plan().clip_index
    episode, clip_start = clip_index.get_clips("test").table[index]
    clip = clip_index.source.read_episode(episode).slice_frames(clip_start, clip_start + 9)
    return clip._replace(frames=np.stack(list(clip.frames)))


def read_clip_metric(run_directory, name):
    return json.loads((run_directory / "clips.json").read_text())["metrics"][name]


def compute_frame_psnrs(truth, prediction):
    return np.array([peak_signal_noise_ratio(*frames) for frames in zip(truth, prediction, strict=True)])


def compute_end_effector_rmse(truth, prediction, centers):
    """Return the RMSE of 32 x 32 frames over the pixels that are within 4 pixels of each frame's center (x, y)."""
    errors = [
        prediction[index, row, column] - truth[index, row, column].astype(float)
        for index, row, column in np.ndindex(truth.shape[:3])
        if math.dist((column + 0.5, row + 0.5), centers[index]) < 4
    ]
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.parametrize(
    "name", ["own_autoencoder", "own_control", "own_dataloader", "own_head", "own_metric", "own_reader", "own_trainer"]
)
def test_example_is_under_40_lines(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 40


@pytest.mark.slow
def test_own_control_is_checked_trained_and_rolled_out(
    examples_directory, run_cli, run_cli_expect_error, trained_directories
):
    run_cli("check", "own_control.py")
    run_cli("ablate", "smoke", "--arms", "own_control", "--plugin", "own_control.py", "--out", "out", *make_set_flags())
    (run,) = examples_directory.glob("out/runs/own_control-*")

    model = open_model(run, plugin="own_control.py", device="cpu")
    table, first_id = make_smoke_plan().clip_index.get_clips("test")
    gains = read_clip_metric(run, "action_gain")
    # The gains of a briefly trained model are small, so check the clip with the largest one.
    index = int(np.abs(gains).max(1).argmax())
    clip = read_test_clip(index)
    donor = read_test_clip((index + len(table) // 2) % len(table))
    psnrs = []
    for joints in (clip.joints, donor.joints):
        prediction = predict(model, clip.frames[:1], joints, clip.calibration, seed=first_id + index)
        psnrs.append(compute_frame_psnrs(clip.frames[1:], prediction))
    expected_gain = psnrs[0] - psnrs[1]
    assert np.abs(expected_gain).max() > 0.01
    assert gains[index] == pytest.approx(expected_gain, abs=0.003)

    assert "--plugin" in run_cli_expect_error("rollout", run)
    run_cli("rollout", run, "--plugin", "own_control.py", "--frames", 8)


@pytest.mark.slow
def test_own_head_is_checked_trained_and_rolled_out(examples_directory, run_cli, trained_directories):
    run_cli("check", "own_head.py")
    run_cli("ablate", "smoke", "--arms", "own_head.py", "--out", "out", *make_set_flags())
    (run,) = examples_directory.glob("out/runs/own_head-*")
    model = open_model(run, plugin="own_head.py", device="cpu")
    clip = read_test_clip(0)
    model.head.gate[-1].bias.data.fill_(100)
    prediction = predict(model, clip.frames[:1], clip.joints, clip.calibration)
    np.testing.assert_array_equal(prediction, clip.frames[[0] * 8])


def test_own_metric_ranks_a_static_frame_behind_a_delay():
    clip = read_test_clip(0)
    frames = torch.from_numpy(clip.frames) / 255
    rig = Rig(make_smoke_plan().clip_index.source.embodiment, np.zeros((2, 3)))
    metric = MetricPlugin(str(EXAMPLES / "own_metric.py")).build(Setup())
    exact, delayed, static = (
        metric(Pair(frames[1:], prediction, joints=clip.joints[1:], camera=clip.calibration.rows(slice(1, 9)), rig=rig))
        for prediction in (frames[1:], frames[:-1], frames[[0] * 8])
    )
    assert 0 == exact < delayed < static


@pytest.mark.slow
def test_own_metric_is_a_results_column_and_a_search_objective(examples_directory, run_cli, trained_directories):
    flags = make_set_flags({"metrics.test": ["psnr", "own_metric.py"], "metrics.validation": ["own_metric.py"]})
    run_cli("ablate", "smoke", "--arms", "none", "--out", "out", *flags)
    (run,) = examples_directory.glob("out/runs/none-*")
    preview_index = select_preview_indices(len(read_clip_metric(run, "psnr")))[0]
    clip = read_test_clip(preview_index)
    embodiment = make_smoke_plan().clip_index.source.embodiment
    pixels = clip.calibration.project(embodiment.pose_of(embodiment.hands[0], clip.joints)[:, :3, 3])
    prediction = np.load(run / "videos.npz")["prediction"][0]
    expected_error = compute_end_effector_rmse(clip.frames[1:], prediction[1:], pixels[1:])
    assert read_clip_metric(run, "own_metric")[preview_index] == pytest.approx(expected_error, abs=1e-3)
    assert all(row["own_metric"] for row in read_rows(examples_directory / "out/results.csv"))
    assert "| own_metric ↓" in (examples_directory / "out/report.md").read_text()

    (examples_directory / "study.yaml").write_text(
        "preset: smoke\narms: [adaln]\nsearch: {trials: 2, objectives: own_metric}"
    )
    run_cli("search", "study.yaml", "--out", "search", *flags)
    errors = [float(row["value"]) for row in read_rows(examples_directory / "search/trials.csv")]
    tuned = load_tuned_settings(examples_directory / "search").arms["adaln"]
    assert tuned.validation["own_metric"] == pytest.approx(min(errors), abs=1e-3)
    (study,) = open_storage(str(examples_directory / "search/search.journal")).get_all_studies()
    assert study.direction.name == "MINIMIZE"


@pytest.mark.slow
def test_own_trainer_logs_tests_and_exports(examples_directory, capsys):
    runpy.run_path("own_trainer.py", run_name="__main__")
    assert "'test/psnr': " in capsys.readouterr().out
    assert "validation/loss" in (examples_directory / "logs/lightning_logs/version_0/metrics.csv").read_text()
    assert WorldModel.from_export("model").trainable_parameter_count


@pytest.mark.slow
def test_own_dataloader_trains_validates_and_tests(examples_directory):
    namespace = runpy.run_path("own_dataloader.py", run_name="__main__")
    model, trainer, loader = namespace["model"], namespace["trainer"], namespace["val_loader"]
    assert trainer.global_step == 2 * len(namespace["train_loader"])
    (with_truth,) = trainer.validate(model, loader)
    assert with_truth.keys() >= {"validation/loss", "validation/psnr", "validation/ssim"}
    assert len(model.scores.tallies["validation"].values) == len(loader.dataset)
    with torch.no_grad():
        expected_loss = torch.cat([model.compute_loss(batch) for batch in loader]).mean().item()
    assert with_truth["validation/loss"] == pytest.approx(expected_loss, rel=1e-3)

    batches = [batch._replace(truth=None) for batch in loader]
    loader = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    assert trainer.validate(model, loader) == [{"validation/loss": pytest.approx(expected_loss, rel=1e-3)}]
    model.scores.metrics = model.scores.metrics.replace(test=["psnr"])
    with pytest.raises(InputError, match="for_evaluation=True"):
        trainer.test(model, loader)
