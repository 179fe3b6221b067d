"""What release 0.2.0 stored opens whole. ``write_format_1.py`` made the archive with that release's code."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ioi_lightning import WorldModel
from ioi_lightning.predictor import predict
from tests.helpers import read_rows
from tests.tiny_dataset import SEARCH, write_episodes

ORIGINAL_DIRECTORY = "/tmp/v1"


@pytest.fixture
def archive_directory(tmp_path, monkeypatch):
    """Extract the archive into the working directory, and point the absolute paths in it there."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        file.write_text(file.read_text().replace(ORIGINAL_DIRECTORY, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_metrics(directory):
    return json.loads((directory / "result.json").read_text())["metrics"]


def test_a_study_keeps_its_results(archive_directory, run_cli):
    before = read_rows(archive_directory / "study/results.csv")
    run_cli("report", "study")
    after = read_rows(archive_directory / "study/results.csv")
    assert len(before) == 8 and len(after) == 6  # format 1 repeated each reference for each seed
    for old_row in before:
        seed = old_row["seed"] if old_row["arm"] in ("none", "mkai") else ""
        assert any((old_row | {"seed": seed}).items() <= new_row.items() for new_row in after)


@pytest.mark.slow
def test_new_runs_join_an_old_study_directory_and_leave_its_runs(archive_directory, run_cli, trained_directories):
    before = {file: file.read_bytes() for file in archive_directory.glob("study/runs/*-*/*.json")}
    scores = {row["psnr"] for row in read_rows(archive_directory / "study/results.csv")}
    command = ("ablate", "smoke", "--arms", "adaln", "--preset", "tiny.yaml", "--data", "data", "--out", "study")
    run_cli(*command)
    assert all(file.read_bytes() == content for file, content in before.items())
    assert scores < {row["psnr"] for row in read_rows(archive_directory / "study/results.csv")}


@pytest.mark.slow
def test_a_searchs_settings_are_taken_and_a_new_search_keeps_its_files(archive_directory, run_cli, trained_directories):
    trials = (archive_directory / "search/trials.csv").read_text()
    tuned = ("--arms", "mkai", "--tuned", "search", "--dry-run")
    assert "tuned by release 0.2.0" in run_cli("ablate", "smoke", "--preset", "tiny.yaml", "--data", "data", *tuned)
    run_cli(*SEARCH, "--arms", "mkai")
    assert [file.read_text() for file in archive_directory.glob("search/earlier/*/trials.csv")] == [trials]


@pytest.mark.parametrize("name", ["fit", "simulated"])
def test_an_export_and_a_checkpoint_predict_what_they_did(archive_directory, name):
    stored = np.load(archive_directory / f"{name}.npz")
    exported = WorldModel.from_export(archive_directory / name / "model")
    restored = WorldModel.load_from_checkpoint(
        archive_directory / name / "last.ckpt", backbone=str(archive_directory / name / "model/backbone")
    )
    for model in (exported, restored.eval()):
        assert np.abs(predict(model, stored["history"], stored["joints"]).astype(int) - stored["future"]).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit", "simulated"])
def test_a_run_is_scored_on_the_clips_that_it_held_out(archive_directory, run_cli, name):
    run_cli("test", "--out", name)
    (new,) = archive_directory.glob(f"{name}/test-*")
    assert read_metrics(new)["psnr"] == pytest.approx(read_metrics(archive_directory / name / "test")["psnr"], abs=0.01)


def test_a_run_whose_data_has_grown_is_refused_and_not_leaked(archive_directory, run_cli_expect_error):
    write_episodes(archive_directory / "data", range(3), name="a{}")
    for command in (("test", "--out", "fit"), ("rollout", "fit")):
        assert "has changed since" in run_cli_expect_error(*command)


@pytest.mark.slow
def test_a_stopped_run_ends_where_an_uninterrupted_one_did(archive_directory, run_cli):
    checkpoint = torch.load(archive_directory / "stopped/last.ckpt", weights_only=True)
    model_config = checkpoint["hyper_parameters"]
    for name in ("backbone", "rig"):
        model_config[name] = model_config[name].replace(ORIGINAL_DIRECTORY, str(archive_directory))
    torch.save(checkpoint, archive_directory / "stopped/last.ckpt")
    run_cli("fit", "--out", "stopped")
    uninterrupted, resumed = (
        load_file(archive_directory / name / "model/trained.safetensors") for name in ("fit", "stopped")
    )
    assert (
        np.concatenate([np.abs(resumed[name] - value).ravel() for name, value in uninterrupted.items()]).mean() < 1e-5
    )
