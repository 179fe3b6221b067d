"""Repeating the command that trained a run repairs its export, without losing data."""

import json
import shutil

import pytest

from tests.storage.test_data_loss import read_contents, truncate_file
from tests.tiny_dataset import ABLATE, FIT

pytestmark = pytest.mark.usefixtures("trained_directories")
TRANSFORMER_WEIGHTS = "backbone/transformer/diffusion_pytorch_model.safetensors"


def read_export(directory):
    """Return the content of each file, except for NumPy archives, which hold timestamps."""
    files = {file: content for file, content in read_contents(directory).items() if file.suffix != ".npz"}
    return files | {directory / "model.json": json.loads(files[directory / "model.json"])}


@pytest.mark.slow
def test_repeating_ioi_fit_repairs_each_damaged_file(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    expected = read_export(workspace_directory / "run/model")
    backbone_files = (TRANSFORMER_WEIGHTS, "backbone/seen_episodes.json")
    for name in ("trained.safetensors", "model.json", "rig/mesh.npz", "split.json", *backbone_files):
        truncate_file(workspace_directory / "run/model" / name)
        run_cli_expect_error("rollout", "run/model")
        assert "exported again" in run_cli(*FIT)
        assert read_export(workspace_directory / "run/model") == expected
    assert "exported again" not in run_cli(*FIT)


@pytest.mark.slow
def test_repeating_a_study_repairs_its_exports_without_the_cache(
    workspace_directory, run_cli, run_cli_expect_error, trained_directories, monkeypatch
):
    run_cli(*ABLATE)
    (run,) = workspace_directory.glob("out/runs/adaln-*")
    (untrained_run,) = workspace_directory.glob("out/runs/none-*")
    expected = [read_export(run / "model"), read_export(untrained_run / "model")]
    results = {file: file.read_bytes() for file in workspace_directory.glob("out/runs/*/result.json")}
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "empty_cache"))

    truncate_file(run / "model/trained.safetensors")
    truncate_file(untrained_run / "model/trained.safetensors")
    assert "repeat the 'ioi fit' or 'ioi ablate' command" in run_cli_expect_error("rollout", run)
    run_cli(*ABLATE)
    assert [read_export(run / "model"), read_export(untrained_run / "model")] == expected

    shutil.rmtree(run / "model")
    run_cli(*ABLATE)
    assert read_export(run / "model") == expected[0]
    assert len(trained_directories) == 1
    assert all(file.read_bytes() == content for file, content in results.items())


@pytest.mark.slow
def test_unrepairable_export_is_reported_and_left_unchanged(
    workspace_directory, run_cli, run_cli_expect_error, monkeypatch
):
    run_cli(*FIT)
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "empty_cache"))
    truncate_file(workspace_directory / "run/model" / TRANSFORMER_WEIGHTS)
    expected_contents = read_contents(workspace_directory / "run/model")
    assert "neither the cache nor another run" in run_cli_expect_error(*FIT)
    (workspace_directory / "run/last.ckpt").unlink()
    assert "cannot be repaired" in run_cli_expect_error(*FIT)
    assert read_contents(workspace_directory / "run/model") == expected_contents

    (workspace_directory / "run/model/model.json").write_text('{"format_version": 99}')
    assert "format version 99" in run_cli_expect_error(*FIT)
