"""End-to-end studies with real worker processes."""

import math
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments.runs.directory import RunDirectory
from ioi_lightning.evaluation.preview_clips import select_preview_indices
from tests.helpers import make_set_flags, read_results, read_rows, start_cli_process, wait_until

pytestmark = pytest.mark.slow

ARMS = ["none", "additive", "concat", "cross_attention", "adaln", "mkai", "perspective"]
FILM_SCHEME = Path(__file__).parents[2] / "docs/examples/film.py"


@pytest.fixture(scope="module")
def smoke_directory(tmp_path_factory):
    """Run the smoke study from a working directory whose packages have the same names as ours."""
    working_directory = tmp_path_factory.mktemp("home")
    for name in ("experiments", "conditioners", "ablations"):
        (working_directory / name).mkdir()
        (working_directory / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    process = start_cli_process("ablate", "smoke", "--out", "out", cwd=working_directory)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return working_directory / "out"


def test_smoke_study_evaluates_every_arm_and_reference_row(smoke_directory):
    rows = read_rows(smoke_directory / "results.csv")
    assert [row["arm"] for row in rows] == [*ARMS, "repeat_last_frame", "kinematic_warp", "codec"]
    for name in ("psnr", "ssim", "lpips", "fvd_dinov2", "action_gain", "train_seconds"):
        assert all(math.isfinite(float(row[name])) for row in rows), name
    events = EventAccumulator(str(smoke_directory / "runs/comparison")).Reload()
    assert b"cross_attention" in events.Tensors("1-smoke/table")[0].tensor_proto.string_val[0]
    assert events.Images("1-smoke/video")[0].encoded_image_string.startswith(b"GIF")


def test_smoke_psnr_matches_the_stored_videos(smoke_directory):
    for row in read_rows(smoke_directory / "results.csv"):
        run = RunDirectory(smoke_directory / "runs" / row["run"])
        frame_psnr = np.array(run.clips.metrics["psnr"])  # (clips, predicted frames)
        assert float(row["psnr"]) == pytest.approx(frame_psnr.mean(), abs=1e-3)
        videos = run.load_videos()
        errors = videos["prediction"].astype(float) - videos["truth"]
        mean_squared_errors = np.square(errors[:, -frame_psnr.shape[1] :]).mean(axis=(2, 3, 4))
        expected = 10 * np.log10(255**2 / mean_squared_errors.clip(min=255**2 * 1e-10))
        assert frame_psnr[select_preview_indices(len(frame_psnr))] == pytest.approx(expected, abs=0.02)


def test_only_trained_arms_and_the_warp_respond_to_actions(smoke_directory):
    for row in read_rows(smoke_directory / "results.csv"):
        gains = np.array(RunDirectory(smoke_directory / "runs" / row["run"]).clips.metrics["action_gain"])
        assert float(row["action_gain"]) == pytest.approx(gains.mean(), abs=1e-6)
        assert (int(row["trainable_params"]) > 0) == (row["arm"] in ARMS[1:])
        is_conditioned = row["arm"] in (*ARMS[1:], "kinematic_warp")
        # Swapping the actions changes every clip of a conditioned arm, and no clip of any other row.
        assert gains.any(axis=1).tolist() == [is_conditioned] * len(gains), row["arm"]


def test_other_studies_reuse_finished_runs(smoke_directory, run_cli, tmp_path, monkeypatch):
    output_directory = shutil.copytree(smoke_directory, tmp_path / "out")
    monkeypatch.setattr("ablations.grid.open_worker_pool", lambda *_: pytest.fail("a job was started"))
    run_cli(
        "ablate", "table5", "table6", "--preset", "smoke", "--out", output_directory, "--set", "conditioner.every=2"
    )
    rows = read_rows(output_directory / "results.csv")
    assert len(rows) == 10
    assert rows[5]["study"] == "smoke table5 table6"


def test_dry_run_lists_finished_runs_and_writes_nothing(smoke_directory, invoke_cli):
    original_files = sorted(smoke_directory.rglob("*"))
    output = invoke_cli("ablate", "smoke", "--out", smoke_directory, "--seeds", "0,1", "--dry-run")[1]
    assert "14 runs, 7 done" in output
    assert sorted(smoke_directory.rglob("*")) == original_files
    for row in read_rows(smoke_directory / "results.csv")[1:7]:
        assert f"{int(row['trainable_params']):,}" in output


def test_study_interrupted_twice_matches_an_uninterrupted_one(smoke_directory, tmp_path):
    settings = {"trainer.max_steps": 60, "trainer.checkpoint_every": 10, "trainer.val_check_interval": 30}
    arguments = ["ablate", "smoke", "--arms", "adaln,mkai", "--seeds", "0,1", "--workers", 1, *make_set_flags(settings)]

    def start_study(name):
        return start_cli_process(*arguments, "--out", tmp_path / name)

    def get_checkpoint_versions():
        return {(file, file.stat().st_mtime_ns) for file in tmp_path.glob("killed/runs/*/last.ckpt")}

    def has_new_checkpoint(previous_versions, min_count):
        versions = get_checkpoint_versions()
        return len(versions) >= min_count and versions != previous_versions

    # Two concurrent commands share this output directory.
    uninterrupted_processes = [start_study("uninterrupted"), start_study("uninterrupted")]
    for attempt, signal_number in enumerate((signal.SIGKILL, signal.SIGINT), 1):
        condition = partial(has_new_checkpoint, get_checkpoint_versions(), attempt)
        process = start_study("killed")
        wait_until(condition, process)
        process.send_signal(signal_number)
        process.communicate()  # Returns when the orphaned worker has also exited.
        assert process.returncode == (130 if signal_number == signal.SIGINT else -9)
        assert len(list(tmp_path.glob("killed/runs/*/result.json"))) < len(get_checkpoint_versions())
    for process in [start_study("killed"), *uninterrupted_processes]:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    expected = read_results(tmp_path / "uninterrupted")
    assert read_results(tmp_path / "killed") == expected
    assert len({row["psnr"] for row in expected}) == 7


def test_diverged_run_and_crashed_worker_do_not_stop_other_arms(smoke_directory, invoke_cli, tmp_path):
    crashing_source = FILM_SCHEME.read_text().replace(
        "        return self.encoder(", "        __import__('os')._exit(9)\n        return self.encoder("
    )
    (tmp_path / "crashing.py").write_text(crashing_source)
    (tmp_path / "study.yaml").write_text(
        "preset: smoke\narms: [crashing.py, {name: diverging, scheme: additive, set: {model.lr: 1e30}}]"
    )
    status, output = invoke_cli(
        "ablate", tmp_path / "study.yaml", "--plugin", FILM_SCHEME, "--out", tmp_path / "out", *make_set_flags()
    )
    assert status == 1
    assert "diverged" in output
    assert "status 9" in output
    statuses = {row["arm"]: row["status"] for row in read_rows(tmp_path / "out/results.csv")}
    assert statuses == {
        "crashing": "failed",
        "diverging": "failed",
        "film": "done",
        "repeat_last_frame": "done",
        "kinematic_warp": "done",
        "codec": "done",
    }
    assert "1 failed" in (tmp_path / "out/report.md").read_text()


@pytest.mark.parametrize("backbone_fixture", ["wan21", "wan22"])
def test_every_arm_runs_on_a_pretrained_backbone(backbone_fixture, request, invoke_cli, trained_directories, tmp_path):
    settings = {
        "backbone.instructions": True,
        "trainer.max_steps": 3,
        "trainer.precision": "auto",
        "model.lora_rank": 2 if backbone_fixture == "wan22" else 0,
    }
    status, output = invoke_cli(
        "ablate",
        "smoke",
        "--backbone",
        request.getfixturevalue(backbone_fixture),
        "--out",
        tmp_path,
        *make_set_flags(settings),
    )
    assert status == 0, output
    assert ("all zeros" in (tmp_path / "report.md").read_text()) == (backbone_fixture == "wan22")
    assert len({row["psnr"] for row in read_rows(tmp_path / "results.csv")}) == 10
