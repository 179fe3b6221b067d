"""A report opens with the tables of the current study file, and marks the earlier ones as superseded."""

import json
import shutil

import pytest

from ablations.grid import plan_studies
from ablations.output_directory import OutputDirectory
from ablations.study import StudyOverrides
from experiments.config import load_preset
from tests.ablations.report.synthetic_results import load_comparisons
from tests.helpers import read_rows
from tests.tiny_dataset import write_episodes

STUDY = "preset: tiny.yaml\narms: [adaln]\n"


@pytest.fixture
def register_study(workspace_directory):
    """Return a function that registers a study file's runs without training, and returns the comparisons."""

    def register(text, path="mine.yaml", changes=None, **options):
        (workspace_directory / path).write_text(text)
        settings = {"data.path": str(workspace_directory / "data")} | (changes or {})
        overrides = StudyOverrides(changes=settings, **options)
        output_directory = OutputDirectory(workspace_directory / "out")
        output_directory.path.mkdir(exist_ok=True)
        output_directory.register_study(*plan_studies([path], overrides)[0])
        return load_comparisons(workspace_directory / "out")

    return register


def get_titles(comparisons):
    return [
        comparison.title.replace("data.path=data, ", "").replace(" (data.path=data)", "") for comparison in comparisons
    ]


@pytest.mark.slow
def test_report_opens_with_the_edited_study_and_reverting_restores_the_first(
    workspace_directory, run_cli, trained_directories
):
    def run_study(step_count):
        (workspace_directory / "mine.yaml").write_text(f"{STUDY}set: {{model.sample_steps: {step_count}}}")
        run_cli("ablate", "mine.yaml", "--data", "data", "--out", "out")
        return (workspace_directory / "out/report.md").read_text().replace("\\", "").split("\n## ")[1:]

    run_study(1)
    current, superseded = run_study(3)
    assert current.startswith("mine (data.path=data, model.sample_steps=3)")
    assert superseded.startswith("Superseded: mine (data.path=data, model.sample_steps=1)")
    assert "This table is superseded" in superseded
    assert "superseded" not in current
    rows = [row for row in read_rows(workspace_directory / "out/results.csv") if row["arm"] == "adaln"]
    assert {row["model.sample_steps"]: row["status"] for row in rows} == {"3": "done", "1": "outdated"}
    current, superseded = run_study(1)
    assert current.startswith("mine (data.path=data, model.sample_steps=1)")
    assert superseded.startswith("Superseded: mine (data.path=data, model.sample_steps=3)")
    rows = [row for row in read_rows(workspace_directory / "out/results.csv") if row["arm"] == "adaln"]
    assert {row["model.sample_steps"]: row["status"] for row in rows} == {"1": "done", "3": "outdated"}
    assert len(trained_directories) == 1


def test_edited_preset_supersedes_and_the_title_shows_the_setting(workspace_directory, register_study):
    register_study(STUDY)
    preset_file = workspace_directory / "tiny.yaml"
    preset_file.write_text(preset_file.read_text().replace("max_steps: 4", "max_steps: 6"))
    assert get_titles(register_study(STUDY)) == ["mine (trainer.max_steps=6)", "Superseded: mine (trainer.max_steps=4)"]


def test_edited_axis_supersedes(register_study):
    register_study(STUDY + "axes: {model.lr: [0.1, 0.2]}")
    comparisons = register_study(STUDY + "axes: {model.lr: [0.1, 0.3]}")
    assert get_titles(comparisons) == ["mine (model.lr=0.1,0.3)", "Superseded: mine (model.lr=0.1,0.2)"]


def test_data_changed_in_place_supersedes(workspace_directory, register_study):
    register_study(STUDY)
    write_episodes(workspace_directory / "data", [20])
    assert get_titles(register_study(STUDY)) == ["mine (input version 2)", "Superseded: mine (input version 1)"]


def test_other_command_lines_stay_current_until_the_file_changes(register_study):
    register_study(STUDY, changes={"model.lr": 0.1})
    register_study(STUDY, changes={"trainer.max_steps": 5})
    assert [comparison.is_superseded for comparison in register_study(STUDY)] == [False] * 3
    preset_lr = load_preset("tiny.yaml").model.lr
    assert get_titles(register_study(STUDY + "set: {model.lr: 0.5}")) == [
        "mine (model.lr=0.1)",  # The command line overrides the edited key.
        "mine (model.lr=0.5)",
        "Superseded: mine (trainer.max_steps=5, model.lr=unset)",
        f"Superseded: mine (model.lr={preset_lr:g})",
    ]


def test_file_of_the_same_name_supersedes_only_if_the_first_has_moved(workspace_directory, register_study):
    (workspace_directory / "other").mkdir()
    shutil.copy(workspace_directory / "tiny.yaml", workspace_directory / "other")
    register_study(STUDY)
    edited = STUDY + "set: {model.lr: 0.5}"
    assert [comparison.is_superseded for comparison in register_study(edited, "other/mine.yaml")] == [False, False]
    (workspace_directory / "mine.yaml").unlink()
    assert [comparison.is_superseded for comparison in register_study(edited, "other/mine.yaml")] == [False, True]


def test_arms_and_seeds_removed_from_the_file_leave_the_table(register_study):
    def get_seeds_by_arm(comparisons):
        (comparison,) = comparisons
        return {row.arm: sorted(row.runs) for row in comparison.rows if not row.is_reference}

    original = "preset: tiny.yaml\narms: [adaln, additive]\nseeds: [0, 1]"
    register_study(original)
    comparisons = register_study(original, arms=["concat"], seeds=[0])
    assert get_seeds_by_arm(comparisons) == {"adaln": [0, 1], "additive": [0, 1], "concat": [0]}
    assert get_seeds_by_arm(register_study(STUDY)) == {"adaln": [0], "concat": [0]}
    assert get_seeds_by_arm(register_study(original)) == {"adaln": [0, 1], "additive": [0, 1], "concat": [0]}


def test_format_2_records_are_distinguished_by_their_runs_configs(workspace_directory, register_study):
    register_study(STUDY + "set: {model.lr: 0.1}")
    register_study(STUDY + "set: {model.lr: 0.2}")
    for file in workspace_directory.glob("out/studies/*.json"):
        content = json.loads(file.read_text())
        fields = {key: content[key] for key in ("name", "title", "baseline", "order", "changes", "tuned", "cells")}
        file.write_text(json.dumps(fields | {"format_version": 2}))
    assert get_titles(load_comparisons(workspace_directory / "out")) == [
        "mine (model.lr=0.2)",
        "Superseded: mine (model.lr=0.1)",
    ]
    comparisons = register_study(STUDY + "set: {model.lr: 0.1}")
    assert get_titles(comparisons) == ["mine (model.lr=0.1)", "Superseded: mine (model.lr=0.2)"]
