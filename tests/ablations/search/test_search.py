"""Hyperparameter searches: trial counts, resuming, pruning, storage and validation."""

import json
from itertools import product

import optuna
import pytest
import yaml

from ablations.execution.job import TrialReference, run_job
from ablations.execution.trial_storage import open_storage
from ablations.grid import plan_studies
from ablations.study import StudyOverrides
from ablations.tuned_settings import load_tuned_settings
from ioi_lightning import InputError
from tests.helpers import (
    FAST_SETTINGS,
    make_job,
    make_set_flags,
    make_smoke_plan,
    read_rows,
    start_cli_process,
    wait_until,
)

LONG_TRAINING_SETTINGS = {"trainer.max_steps": 120, "trainer.val_check_interval": 60, "trainer.checkpoint_every": 20}
STUDY_TEMPLATE = """
preset: smoke
arms: [none, adaln, mkai]
search:
  objectives: {objectives}
  space:
    model.lr: {{low: 1e-4, high: 1e-1, log: true}}
    model.warmup_steps: {{low: 0, high: 5}}
  arm_spaces:
    mkai: {{data.render.views: [[front], [front, top]]}}
"""


@pytest.mark.slow
def test_killed_search_resumes_on_two_workers_with_the_exact_trial_count(tmp_path):
    study = tmp_path / "study.yaml"
    study.write_text(STUDY_TEMPLATE.format(objectives="[psnr]"))
    output_directory = tmp_path / "out"
    arguments = ["search", study, "--trials", 5, "--out", output_directory, *make_set_flags(LONG_TRAINING_SETTINGS)]
    process = start_cli_process(*arguments, "--workers", 1)
    wait_until(lambda: list(output_directory.glob("trials/*/last.ckpt")), process)
    process.kill()
    process.communicate()
    (interrupted_directory,) = output_directory.glob("trials/*")
    process = start_cli_process(*arguments, "--workers", 2)
    output = process.communicate()[0]
    assert process.returncode == 0, output

    rows = read_rows(output_directory / "trials.csv")
    assert [(row["arm"], int(row["number"])) for row in rows] == list(product(("adaln", "mkai"), range(5)))
    assert {row["state"] for row in rows} <= {"COMPLETE", "PRUNED"}
    assert len(list(output_directory.glob("trials/*"))) == output.count(" trial ") == 10
    assert (interrupted_directory / "result.json").exists()
    assert len({row["params_model.lr"] for row in rows[:5]}) == 5
    assert {path.name for path in output_directory.glob("plots/mkai*")} == {
        "mkai-psnr-history.png",
        "mkai-psnr-importance.png",
    }
    clip_index = make_smoke_plan().clip_index
    episode_indices = clip_index.get_clips("validation").table[:, 0]
    validation_episodes = [clip_index.source.episodes[index].id for index in episode_indices]
    assert json.loads((interrupted_directory / "clips.json").read_text())["episode"] == validation_episodes

    best = max((row for row in rows[5:] if row["state"] == "COMPLETE"), key=lambda row: float(row["value"]))
    overrides = StudyOverrides(changes=FAST_SETTINGS, tuned=load_tuned_settings(output_directory))
    ((_, cells),) = plan_studies([str(study)], overrides)
    configs = {cell.arm: cell.plan.config for cell in cells}
    assert configs["mkai"].model.lr == float(best["params_model.lr"])
    assert list(configs["mkai"].data.render.views) == json.loads(best["params_data.render.views"])
    with pytest.raises(InputError, match="no settings for additive"):
        plan_studies(
            [str(study)], StudyOverrides(arms=["mkai", "additive"], tuned=load_tuned_settings(output_directory))
        )


@pytest.mark.slow
def test_multi_objective_search_with_database_storage(tmp_path, invoke_cli, trained_directories):
    (tmp_path / "study.yaml").write_text(STUDY_TEMPLATE.format(objectives="[ssim, lpips]"))
    url = f"sqlite:///{tmp_path / 'trials.db'}"
    arguments = ["--arms", "adaln", "--trials", 3, "--workers", 1, "--storage", url, "--out", tmp_path]
    assert invoke_cli("search", tmp_path / "study.yaml", *arguments, *make_set_flags())[0] == 0
    study = optuna.load_study(study_name=None, storage=url)
    assert [direction.name for direction in study.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert len(study.trials) == 3
    best = yaml.safe_load((tmp_path / "best.yaml").read_text())["arms"]["adaln"]["validation"]
    assert best["ssim"] == max(trial.values[0] for trial in study.trials)


def test_trial_below_the_median_is_pruned_at_its_validation_step(tmp_path):
    journal = str(tmp_path / "journal")
    study = optuna.create_study(storage=open_storage(journal), study_name="s", direction="maximize")
    for _ in range(3):
        study.add_trial(optuna.trial.create_trial(value=50, intermediate_values={6: 50}))
    reference = TrialReference(storage=journal, study="s", trial_id=study.ask()._trial_id, prune_on="psnr")
    assert run_job(make_job(make_smoke_plan(), tmp_path / "trial", kind="trial", trial=reference)).status == "pruned"
    assert list(study.trials[-1].intermediate_values) == [6]


def test_journal_recovers_from_a_partial_line(tmp_path):
    journal = str(tmp_path / "journal")
    optuna.create_study(storage=open_storage(journal), study_name="s").ask()
    with (tmp_path / "journal").open("a") as file:
        file.write('{"op_code": 4, "wor')
    for expected_number in (1, 2):
        study = optuna.load_study(storage=open_storage(journal), study_name="s")
        assert study.ask().number == expected_number


def test_incomparable_trials_and_unequal_trial_counts_are_rejected(tmp_path, invoke_cli):
    (tmp_path / "study.yaml").write_text("preset: smoke\narms: [mkai]\nsearch: {space: {data.future: [4, 8]}}")
    status, output = invoke_cli("search", tmp_path / "study.yaml", "--out", tmp_path)
    assert status == 2
    assert "changes the evaluation clips" in output
    (tmp_path / "best.yaml").write_text(
        "format_version: 1\narms: {mkai: {trials: 50, set: {}}, adaln: {trials: 2, set: {}}}"
    )
    with pytest.raises(InputError, match="different numbers of trials"):
        load_tuned_settings(tmp_path)
