"""``ioi test`` on a trained run adds results, and neither replaces nor mislabels the earlier ones."""

import json

import pytest

from tests.helpers import read_rows
from tests.tiny_dataset import ABLATE, FIT

pytestmark = pytest.mark.slow


def list_statuses(workspace_directory):
    return [row["status"] for row in read_rows(workspace_directory / "out/results.csv") if row["arm"] == "adaln"]


def test_rescored_result_becomes_outdated_only_when_its_weights_do(workspace_directory, run_cli, trained_directories):
    study_template = "arms: [{{name: adaln, scheme: adaln, set: {{model.lr: {}}}}}]"
    command = ("ablate", "study.yaml", *ABLATE[2:], "--arms", "adaln")
    (workspace_directory / "study.yaml").write_text(study_template.format(0.01))
    run_cli(*command)
    (run,) = workspace_directory.glob("out/runs/adaln-*")
    run_cli("test", "--out", run, "--model.sample_steps", 1)
    run_cli("report", "out")
    assert list_statuses(workspace_directory) == ["done", "done"]
    (workspace_directory / "study.yaml").write_text(study_template.format(0.02))
    run_cli(*command)
    assert sorted(list_statuses(workspace_directory)) == ["done", "outdated", "outdated"]


def test_scoring_in_another_precision_writes_a_separate_result(workspace_directory, run_cli, monkeypatch):
    monkeypatch.setattr("experiments.config.hardware.has_bfloat16", lambda device: False)
    run_cli(*FIT, "--trainer.precision", "auto")
    run_cli("test", "--out", "run")
    first_result = (workspace_directory / "run/test/result.json").read_text()

    monkeypatch.setattr("experiments.config.hardware.has_bfloat16", lambda device: True)
    for _ in range(2):
        run_cli("test", "--out", "run")
    (second_file,) = workspace_directory.glob("run/test-*/result.json")
    second_result = json.loads(second_file.read_text())
    assert (workspace_directory / "run/test/result.json").read_text() == first_result
    assert json.loads(first_result)["precision"] == "32-true"
    assert (second_result["precision"], second_result["train_precision"]) == ("bf16-mixed", "32-true")
