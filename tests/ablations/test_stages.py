"""A weights id depends only on what affects the weights. Any other change repeats at most the evaluation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import conditioners
from experiments.config import load_preset
from experiments.runs.directory import RunDirectory
from experiments.runs.planner import Planner
from ioi_lightning.data.caches import encoder
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.imports import find_local_files
from tests.ablations.report.synthetic_results import load_comparisons
from tests.helpers import make_smoke_plan, read_rows
from tests.tiny_dataset import ABLATE, FIT, write_episodes

pytestmark = pytest.mark.slow

SCHEME_SOURCE = """
from helper import SCALE
from conditioners.additive import Additive


class Scaled(Additive):
    def encode(self, controls):
        return SCALE * super().encode(controls)
"""


def read_finished_rows(workspace_directory, arm="adaln"):
    all_rows = read_rows(workspace_directory / "out/results.csv")
    return [row for row in all_rows if row["arm"] == arm and row["status"] == "done"]


def test_changed_metrics_sampler_or_test_data_only_repeat_the_evaluation(
    workspace_directory, run_cli, trained_directories
):
    run_cli(*ABLATE)
    assert len(trained_directories) == 1
    write_episodes(workspace_directory / "later", range(30, 34))
    run_cli(*ABLATE, "--set", "metrics.test=psnr,ssim")
    run_cli(*ABLATE, "--set", "model.sample_steps=1")
    run_cli(*ABLATE, "--set", "data.test_clips=3")
    run_cli(*ABLATE, "--test-data", "later")
    assert len(trained_directories) == 1
    original, more_metrics, other_sampler, fewer_clips, other_data = read_finished_rows(workspace_directory)
    assert original["psnr"] == more_metrics["psnr"]
    assert original["ssim"] == ""
    frame_ssim = RunDirectory(workspace_directory / "out/runs" / more_metrics["run"]).clips.metrics["ssim"]
    assert float(more_metrics["ssim"]) == pytest.approx(np.mean(frame_ssim), abs=1e-4)
    assert len({row["psnr"] for row in (original, other_sampler, fewer_clips, other_data)}) == 4
    sections = (workspace_directory / "out/report.md").read_text().split("\n## ")[1:]
    assert sum("| adaln" in section and "±" in section for section in sections) >= 4


def test_sweep_over_sampler_settings_trains_once(workspace_directory, run_cli, trained_directories):
    (workspace_directory / "sweep.yaml").write_text(
        "preset: tiny.yaml\narms: [adaln]\nset: {model.action_dropout: 0.1}\n"
        "axes: {model.guidance: [1, 3], model.sample_steps: [1, 2]}"
    )
    run_cli("ablate", "sweep.yaml", "--data", "data", "--out", "out")
    assert len(trained_directories) == 1
    assert len({row["psnr"] for row in read_finished_rows(workspace_directory)}) == 4


def test_result_invariant_settings_start_no_job(workspace_directory, run_cli, trained_directories, monkeypatch):
    run_cli(*ABLATE)
    monkeypatch.setattr("ablations.grid.open_worker_pool", lambda *_: pytest.fail("a job was started"))
    settings = ["trainer.val_check_interval=3", "trainer.devices=2", "model.compile=true", "trainer.checkpoint_every=1"]
    run_cli(*ABLATE, "--set", *settings, "model.gradient_checkpointing=true")
    assert len(read_finished_rows(workspace_directory)) == 1


def test_changed_test_clips_or_split_reuse_cached_latents(
    workspace_directory, run_cli, trained_directories, wan22, monkeypatch
):
    encoded_clips = []

    def encode(self, clips, original=encoder.TrackEncoder._encode):
        encoded_clips.extend(clip.tobytes() for clip in clips)
        return original(self, clips)

    monkeypatch.setattr(encoder.TrackEncoder, "_encode", encode)
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "empty"))
    command = (*ABLATE, "--backbone", wan22, "--set", "data.size=32")
    run_cli(*command, "data.test_clips=3")
    initial_count = len(encoded_clips)
    run_cli(*command, "data.test_clips=5")
    run_cli(*command, "data.split.test=0.5")
    assert len(trained_directories) == 2
    assert 0 < initial_count < len(encoded_clips) == len(set(encoded_clips))


def test_evaluation_uses_the_stored_backbone_without_the_cache(workspace_directory, run_cli, monkeypatch):
    run_cli(*FIT)
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "empty"))
    monkeypatch.setattr("experiments.runs.preparation.build_backbone", lambda *_: pytest.fail("pretrained again"))
    run_cli("test", "--out", "run")


def test_added_arm_reuses_the_backbone_of_existing_runs(workspace_directory, run_cli, trained_directories, monkeypatch):
    run_cli(*ABLATE)
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "empty"))
    monkeypatch.setattr("experiments.runs.preparation.build_backbone", lambda *_: pytest.fail("pretrained again"))
    run_cli(*ABLATE, "--arms", "none,adaln,additive")
    results = [json.loads(file.read_text()) for file in workspace_directory.glob("out/runs/*seed0*/result.json")]
    assert len(results) == 3
    assert len({result["backbone_fingerprint"] for result in results}) == 1


def test_runs_with_different_backbone_weights_get_separate_tables(workspace_directory, run_cli, trained_directories):
    run_cli(*ABLATE)
    (file,) = workspace_directory.glob("out/runs/adaln-*/result.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"backbone_fingerprint": "another"}))
    comparisons = load_comparisons(workspace_directory / "out")
    assert [[row.arm for row in comparison.arm_rows] for comparison in comparisons] == [["none"], ["adaln"]]
    assert "backbone anothe" in run_cli("report", "out")


def test_weights_id_depends_on_backbone_weights_but_not_on_path_or_model_card(wan22, tmp_path):
    def get_weights_id(directory):
        return make_smoke_plan("adaln", {"backbone.pretrained": str(directory)}).weights_id

    later_commit = shutil.copytree(wan22, tmp_path / "later_commit")
    (later_commit / "README.md").write_text("A better model card.")
    retrained = shutil.copytree(wan22, tmp_path / "retrained")
    (file,) = retrained.glob("transformer/*.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4 * [1]))
    assert get_weights_id(wan22) == get_weights_id(later_commit) != get_weights_id(retrained)


def test_code_change_retrains_but_comment_change_does_not(workspace_directory, run_cli, trained_directories):
    (workspace_directory / "mine.py").write_text(SCHEME_SOURCE)
    (workspace_directory / "helper.py").write_text("SCALE = 1\n")
    command = (*ABLATE, "--arms", "mine.py")
    run_cli(*command)
    (before,) = read_finished_rows(workspace_directory, "mine")
    (workspace_directory / "mine.py").write_text(f'"""Now with a docstring."""\n{SCHEME_SOURCE}\n\n# And a comment.\n')
    (workspace_directory / "helper.py").write_text("SCALE   = 1  # no change\n")
    run_cli(*command)
    assert len(trained_directories) == 1
    (workspace_directory / "helper.py").write_text("SCALE = 50\n")
    run_cli(*command)
    (after,) = read_finished_rows(workspace_directory, "mine")
    assert len(trained_directories) == 2
    assert after["psnr"] != before["psnr"]


def test_editing_a_bundled_scheme_changes_its_id_and_those_of_dependent_schemes(monkeypatch):
    def get_weights_ids():
        plans = {name: Planner()(load_preset("smoke").apply_overrides({"scheme": name})) for name in schemes}
        return {name: plan.weights_id for name, plan in plans.items()}

    def read_edited_bytes(path, original=Path.read_bytes):
        return original(path) + (b"\nEDIT = 1\n" if path == mkai_file else b"")

    schemes = ("mkai", "mkai_anchored", "adaln")
    mkai_file = Path(conditioners.__file__).with_name("mkai.py").resolve()
    before = get_weights_ids()
    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    after = get_weights_ids()
    assert [before[name] != after[name] for name in schemes] == [True, True, False]


def test_imports_are_followed_through_packages_but_not_into_libraries(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "top.py").write_text("import torch, json\ndef f():\n    from parts.a import X\n")
    (tmp_path / "parts/a.py").write_text("from .b import X\n")
    (tmp_path / "parts/b.py").write_text("X = 1\n")
    (tmp_path / "parts/unused.py").write_text("X = 1\n")
    assert [file.name for file in find_local_files(tmp_path / "top.py")] == ["top.py", "a.py", "b.py"]
    before = compute_identity(tmp_path / "top.py")
    (tmp_path / "parts/b.py").write_text("X = 2\n")
    assert compute_identity(tmp_path / "top.py") != before


def test_new_simulator_task_changes_no_default_episode_or_run_id(monkeypatch):
    from ioi_lightning.sim import tasks

    before = Planner()(load_preset("smoke"))
    monkeypatch.setitem(tasks.TASKS, "new_task", tasks.push_cube)
    after = Planner()(load_preset("smoke"))
    assert after.clip_index.source.episodes == before.clip_index.source.episodes
    assert after.id == before.id
    selected = Planner()(load_preset("smoke").apply_overrides({"data.sim.tasks": ["new_task"]}))
    assert {episode.task for episode in selected.clip_index.source.episodes} == {"new_task"}
