"""What release 0.3.0 stored opens whole and is not trained again. ``write_format_2.py`` wrote it with that release."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from experiments.config import load_preset
from experiments.runs.planner import Planner
from ioi_lightning import WorldModel
from ioi_lightning.env.loading import open_model
from ioi_lightning.predictor import predict
from tests.helpers import read_rows

pytestmark = pytest.mark.slow

ORIGINAL_DIRECTORY = "/tmp/v2"
DATA = ("--preset", "tiny.yaml", "--data", "data")
STUDY = ("smoke", *DATA, "--set", "conditioner.size=4")
ARMS = "none,additive,concat,cross_attention,adaln,mkai,perspective,channels,side_joints,shift.py"


@pytest.fixture
def archive_directory(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and point the absolute paths in it there."""
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in [*tmp_path.rglob("*.json"), *tmp_path.rglob("config.yaml")]:
        path.write_text(path.read_text().replace(ORIGINAL_DIRECTORY, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_psnr(study_directory):
    return {row["arm"]: float(row["psnr"]) for row in read_rows(study_directory / "results.csv") if row["psnr"]}


def read_weights(run_directory):
    """Return the exported weights as one sorted vector, which does not depend on their names."""
    weights = load_file(run_directory / "model/trained.safetensors")
    return np.sort(np.concatenate([value.ravel() for value in weights.values()]))


def test_every_scheme_and_control_keeps_its_run_id(archive_directory):
    expected = json.loads(Path("weights_ids.json").read_text())
    planner = Planner()
    actual = {}
    for key in expected:
        scheme, *controls = key.split()
        changes = {"data.path": "data", "scheme": scheme} | ({"conditioner.controls": controls} if controls else {})
        actual[key] = planner(load_preset("tiny.yaml").apply_overrides(changes)).weights_id
    assert actual == expected


def test_a_finished_study_trains_only_an_added_arm_and_its_models_score_as_before(
    archive_directory, run_cli, trained_directories
):
    expected = read_psnr(archive_directory / "study")
    run_cli("ablate", *STUDY, "--arms", ARMS, "--out", "study")
    assert trained_directories == [] and read_psnr(archive_directory / "study").items() >= expected.items()

    for path in archive_directory.glob("study/runs/*/result.json"):
        path.unlink()
    Path("added.py").write_text(Path("shift.py").read_text().replace(", 4", ", 6").replace("(4", "(6"))
    run_cli("ablate", *STUDY, "--arms", f"{ARMS},added.py", "--out", "study")
    actual = read_psnr(archive_directory / "study")
    assert [directory.name.partition("-")[0] for directory in trained_directories] == ["added"]
    assert {arm: actual[arm] for arm in expected} == pytest.approx(expected, abs=0.01)


def test_a_finished_search_runs_no_trial_again_and_its_settings_apply(archive_directory, run_cli, trained_directories):
    run_cli("search", *STUDY, "--arms", "adaln", "--trials", 2, "--out", "search")
    assert trained_directories == []
    run_cli("ablate", *STUDY, "--arms", "adaln", "--tuned", "search", "--dry-run")


def test_a_stopped_study_resumes_and_ends_with_the_weights_of_an_uninterrupted_one(
    archive_directory, run_cli, trained_directories
):
    run_cli("ablate", *STUDY, "--arms", "adaln,mkai", "--out", "stopped_study")
    for directory in trained_directories:
        expected = read_weights(archive_directory / "study/runs" / directory.name)
        assert np.abs(read_weights(directory) - expected).mean() < 1e-5
    assert len(trained_directories) == 2


def test_a_stopped_run_resumes_with_its_lora_and_its_moving_average(archive_directory, run_cli, monkeypatch):
    steps = []

    def record_step(self, *args, training_step=WorldModel.training_step):
        steps.append(self.global_step)
        return training_step(self, *args)

    assert torch.load("stopped/last.ckpt", weights_only=True)["global_step"] == 2
    monkeypatch.setattr(WorldModel, "training_step", record_step)
    run_cli("fit", "--out", "stopped")
    assert steps == [2, 3]
    assert np.abs(read_weights(Path("stopped")) - read_weights(Path("adapted"))).mean() < 1e-6


@pytest.mark.parametrize("name", ["adapted", "simulated", "demo"])
def test_a_model_predicts_what_it_did(archive_directory, name):
    stored = np.load(f"{name}.npz")
    actual = predict(open_model(name, device="cpu"), stored["history"], stored["joints"])
    assert np.abs(actual.astype(int) - stored["future"]).max() <= 1
