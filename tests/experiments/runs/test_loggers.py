"""What a user's logger receives from a study."""

import pytest

from ablations.grid import ablate
from experiments.runs.hparams import build_run_hparams
from tests.helpers import make_smoke_plan


def test_only_a_run_that_trains_has_a_learning_rate():
    assert build_run_hparams(make_smoke_plan("adaln"), "adaln")["model.lr"] == 0.015
    assert "model.lr" not in build_run_hparams(make_smoke_plan("none"), "none")


@pytest.mark.slow
def test_mlflow_gets_names_groups_hyperparameters_and_videos(workspace_directory, trained_directories, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr("ablations.grid.write_report", lambda *_, **__: None)
    mlflow = pytest.importorskip("mlflow")
    uri = f"file:{workspace_directory / 'mlruns'}"
    logger = {"class_path": "MLFlowLogger", "init_args": {"tracking_uri": uri, "tags": {"team": "a"}}}
    settings = {"preset": "tiny.yaml", "data.path": "data", "trainer.loggers": [logger]}
    assert ablate("smoke", "out", settings | {"arms": ["adaln"], "seeds": [0, 1], "conditioner.size": 8}) == []

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    runs.sort(key=lambda run: run.info.run_name)
    expected_names = sorted(path.name for path in workspace_directory.glob("out/runs/*-seed*"))
    assert [run.info.run_name for run in runs] == expected_names
    (group,) = {run.data.tags["group"] for run in runs}
    assert group.startswith("adaln-")
    assert [run.data.params["seed"] for run in runs] == ["0", "1"]
    assert runs[0].data.tags["team"] == "a"
    assert runs[0].data.metrics.keys() >= {"train/loss", "validation/psnr", "test/psnr"}
    assert uri not in str(runs[0].data.params)
    videos = client.list_artifacts(runs[0].info.run_id, "validation/video")
    assert [video.path for video in videos] == [f"validation/video/step-000000{step}.gif" for step in (2, 4)]
