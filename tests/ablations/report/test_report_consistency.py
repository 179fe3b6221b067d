"""A report reflects the current contents of the output directory, including notes and tuned settings."""

import json
import shutil

import numpy as np
import pytest

from tests.helpers import read_rows
from tests.tiny_dataset import ABLATE, SEARCH, write_episodes

pytestmark = pytest.mark.usefixtures("trained_directories")


def read_report(workspace_directory):
    """Return report.md with normalized whitespace."""
    return " ".join((workspace_directory / "out/report.md").read_text().split())


def read_adaln_psnr(workspace_directory):
    (row,) = [row for row in read_rows(workspace_directory / "out/results.csv") if row["arm"] == "adaln"]
    return float(row["psnr"])


@pytest.mark.slow
def test_retrained_run_updates_the_report(workspace_directory, run_cli):
    run_cli(*ABLATE)
    (run_directory,) = workspace_directory.glob("out/runs/adaln-*")
    original_result = json.loads((run_directory / "result.json").read_text())
    (run_directory / "result.json").write_text(json.dumps(original_result | {"metrics": {"psnr": 77.0}}))
    run_cli("report", "out")
    assert read_adaln_psnr(workspace_directory) == 77
    shutil.rmtree(run_directory)
    run_cli(*ABLATE)
    assert read_adaln_psnr(workspace_directory) == pytest.approx(original_result["metrics"]["psnr"], abs=1e-4)


@pytest.mark.slow
def test_report_has_notes_and_data_summary_without_the_dataset(workspace_directory, run_cli):
    write_episodes(workspace_directory / "data", [3], name="again{}")
    for csv_file in workspace_directory.glob("data/*.csv"):
        np.savetxt(csv_file, np.zeros(13), header="turn", comments="")
    run_cli(*ABLATE)
    shutil.rmtree(workspace_directory / "data")
    (workspace_directory / "out/report.md").unlink()
    output = " ".join(run_cli("report", "out").split())
    for text in ("1 episode(s) repeat others", "turn never moves", "The data is data", "which last 0.40 s"):
        assert text in output
        assert text in read_report(workspace_directory)


@pytest.mark.slow
def test_tuned_settings_are_reported_and_rejected_for_other_inputs(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*SEARCH)
    command = (*ABLATE, "--arms", "adaln", "--tuned", "search")
    run_cli(*command)
    (run_directory,) = workspace_directory.glob("out/runs/adaln-*")
    lr = json.loads((run_directory / "run.json").read_text())["config"]["model"]["lr"]
    assert f"adaln has the tuned settings model.lr={lr:g}." in read_report(workspace_directory)

    preset_text = (workspace_directory / "tiny.yaml").read_text()
    (workspace_directory / "longer.yaml").write_text(preset_text.replace("max_steps: 4", "max_steps: 6"))
    assert "tuned on the preset tiny" in run_cli_expect_error(*command, "--preset", "longer.yaml")
    shutil.move(workspace_directory / "data", workspace_directory / "moved")
    run_cli(*["moved" if argument == "data" else argument for argument in command])
    write_episodes(workspace_directory / "data", range(40, 52))
    assert "tuned on the data" in run_cli_expect_error(*command)
