"""A report names missing runs, failed metrics and early stops."""

import json
import shutil

import numpy as np
import pytest

from ablations.records import FOLD_AXIS
from ablations.report.summary import summarize_results
from ablations.report.tables import build_score_tables
from tests.ablations.report.synthetic_results import SyntheticRun, load_leaderboards, load_sections, write_study
from tests.helpers import read_rows


def get_column(leaderboard, index):
    return {row[0].text: row[index].text for row in build_score_tables(leaderboard)[0].cells}


def update_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def write_folds(directory):
    runs = [
        SyntheticRun(arm, {"psnr": psnr}, axes={FOLD_AXIS: fold}, test_set=str(fold))
        for fold in range(2)
        for arm, psnr in {"a": 30, "b": 20}.items()
    ]
    write_study(directory, runs)
    for file in directory.glob("runs/*/run.json"):
        update_json(file, config={"data": {"split": {"folds": 2}}, "trainer": {"max_steps": 100}})


def test_deleted_best_arm_is_named_before_any_ranking_in_every_format(tmp_path, run_cli):
    write_study(
        tmp_path, [SyntheticRun("a", {"psnr": 30}), SyntheticRun("b", {"psnr": 20}), SyntheticRun("c", {"psnr": 10})]
    )
    shutil.rmtree(tmp_path / "runs/run-0")
    outputs = [run_cli("report", tmp_path), *(file.read_text() for file in tmp_path.glob("report.*"))]
    assert len(outputs) == 4
    for output in outputs:
        text = " ".join(output.split())
        assert text.index("1 run(s) are missing (a seed 0)") < text.index("Among the remaining runs only")
    assert get_column(load_leaderboards(tmp_path)[0], 1) == {"b": "1", "c": "1", "a": "1 missing"}


def test_deleted_seed_is_named(tmp_path):
    write_study(tmp_path, [SyntheticRun(arm, {"psnr": 20 + seed}, seed) for arm in "ab" for seed in range(2)])
    shutil.rmtree(tmp_path / "runs/run-3")
    (leaderboard,) = load_leaderboards(tmp_path)
    assert "missing (b seed 1)" in summarize_results(leaderboard)[0]
    assert get_column(leaderboard, 1) == {"a": "2", "b": "1, 1 missing"}


@pytest.mark.parametrize("deleted_indices", [[2], [0, 2], [2, 3], [0, 1, 2, 3]])
def test_every_fold_table_names_the_missing_runs(tmp_path, deleted_indices):
    write_folds(tmp_path)
    for index in deleted_indices:
        shutil.rmtree(tmp_path / f"runs/run-{index}")
    first_sentences = {summarize_results(leaderboard)[0] for leaderboard in load_leaderboards(tmp_path)}
    (sentence,) = first_sentences
    assert f"{len(deleted_indices)} run(s) are missing" in sentence
    assert "a fold=1 seed 0" in sentence


def test_results_csv_has_a_row_for_a_missing_run(tmp_path, run_cli):
    write_study(tmp_path, [SyntheticRun("a", {"psnr": 30}), SyntheticRun("b", {"psnr": 20})])
    shutil.rmtree(tmp_path / "runs/run-1")
    run_cli("report", tmp_path)
    rows = read_rows(tmp_path / "results.csv")
    assert [(row["arm"], row["status"]) for row in rows] == [("a", "done"), ("b", "missing")]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_arm_with_a_non_finite_value_is_not_ranked(tmp_path, run_cli, value):
    write_study(tmp_path, [SyntheticRun("a", {"psnr": 30, "ssim": 1}), SyntheticRun("b", {"psnr": 20, "ssim": 2})])
    clips = json.loads((tmp_path / "runs/run-0/clips.json").read_text())
    clips["metrics"]["psnr"][0] = [value, 1]
    update_json(tmp_path / "runs/run-0/clips.json", metrics=clips["metrics"])
    update_json(tmp_path / "runs/run-0/result.json", metrics={"psnr": value, "ssim": 1})
    (leaderboard,) = load_leaderboards(tmp_path)
    assert get_column(leaderboard, 2) == {"b": "20.00", "a": "failed"}
    assert get_column(leaderboard, 3) == {"b": "2.00", "a": "1.00"}
    assert "PSNR failed with NaN or infinity for “a”" in " ".join(run_cli("report", tmp_path).split())


def test_arm_cannot_rank_first_by_returning_none_for_its_worst_clips(tmp_path):
    selective = np.array([np.nan] * 4 + [9] * 4)
    complete = np.array([0] * 4 + [10] * 4)
    write_study(
        tmp_path, [SyntheticRun("selective", {"mine": selective}), SyntheticRun("complete", {"mine": complete})]
    )
    (leaderboard,) = load_leaderboards(tmp_path)
    assert list(get_column(leaderboard, 2).items()) == [("complete", "10.00"), ("selective", "9.00")]
    assert "the 4 of 8 clips that they share" in summarize_results(leaderboard)[1]


def test_arms_without_a_shared_clip_are_not_ranked(tmp_path, run_cli):
    values = np.array([np.nan] * 4 + [9] * 4)
    write_study(tmp_path, [SyntheticRun("a", {"mine": values}), SyntheticRun("b", {"mine": values[::-1]})])
    assert "No arm has a score" in run_cli("report", tmp_path)


def test_report_states_the_scored_weights_and_early_stops(tmp_path):
    write_study(tmp_path, [SyntheticRun(arm, {"psnr": 20}) for arm in "abc"])
    for index, (decay, step_count) in enumerate([(0, 100), (0.99, 40), (0, None)]):
        config = {"model": {"ema_decay": decay}, "trainer": {"max_steps": 100}}
        update_json(tmp_path / f"runs/run-{index}/run.json", config=config)
        update_json(tmp_path / f"runs/run-{index}/result.json", train_steps=step_count)
    (section,) = load_sections(tmp_path)
    assert section.notes == (
        "Note 1: Each run is scored with its last weights, not with those of its best validation score.",
        "Note 2: b: The scored weights are the exponential moving average at the last step (model.ema_decay=0.99).",
    )
    assert "Training stopped early for b seed 0 at step 40 of 100." in section.tables[0].note


def test_pooled_table_names_the_fold_that_stopped_early(tmp_path):
    write_folds(tmp_path)
    update_json(tmp_path / "runs/run-3/result.json", train_steps=40)
    (leaderboard,) = load_leaderboards(tmp_path)
    assert "Training stopped early for b seed 0 fold 1 at step 40 of 100." in build_score_tables(leaderboard)[0].note
