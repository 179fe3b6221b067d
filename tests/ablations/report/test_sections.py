"""The sections of a report: the overview, the notes, and the tables of many metrics."""

import numpy as np
import pytest

from tests.ablations.report.synthetic_results import SyntheticRun, get_table_text, load_sections, write_study

MOTION_METRICS = ["psnr_robot", "psnr_scene", "psnr_objects", "object_iou", "track_error", "track_error_scene"]


def make_runs(scores, **fields):
    return [SyntheticRun(arm, {"psnr": psnr}, **fields) for arm, psnr in scores.items()]


def test_overview_ranks_the_arms_of_all_studies_on_one_test_set(tmp_path):
    write_study(tmp_path, make_runs({"a": 22, "shared": 21}), name="first")
    write_study(tmp_path, make_runs({"shared": 21, "b": 25}), name="second")
    write_study(tmp_path, make_runs({"c": 99}, test_set="other"), name="third")
    write_study(tmp_path, make_runs({"d": 99}, result={"backbone_fingerprint": "other"}), name="fourth")
    overview, *sections = load_sections(tmp_path)
    assert [section.tag for section in sections] == ["1-first", "2-second", "3-third", "4-fourth"]
    assert overview.name == "All arms: first and second"
    assert overview.finding[0].startswith("“b” is best")
    (table,) = overview.tables
    differences = {arm: cells["minus best"][:5] for arm, cells in get_table_text(table).items()}
    assert list(differences.items()) == [("b", ""), ("a", "-3.00"), ("shared", "-4.00")]


def test_overview_labels_rows_with_the_settings_in_which_their_studies_differ(tmp_path):
    write_study(tmp_path, make_runs({"a": 20}), name="first")
    write_study(tmp_path, make_runs({"a": 21}, config={"rank": 1}), name="second")
    write_study(tmp_path, make_runs({"b": 22}, config={"steps": 9}), name="third", changes={"trainer.max_steps": 9})
    overview, *_ = load_sections(tmp_path)
    assert list(get_table_text(overview.tables[0])) == ["b max_steps=9", "a study=second", "a study=first"]


def test_overview_merges_rows_that_differ_only_in_their_metrics(tmp_path):
    for name, guidance in [("first", 1), ("second", 1), ("third", 3)]:
        config = {"metrics": {"validation": [name]}, "model": {"guidance": guidance}}
        runs = make_runs({"shared": 20 + guidance}, config=config, weights="w") + make_runs({name: len(name)})
        runs += make_runs({"codec": 30}, config=config, is_reference=True)
        write_study(tmp_path, runs, name=name, changes={"metrics.test": [name]})
    labels = list(get_table_text(load_sections(tmp_path)[0].tables[0]))
    assert labels == ["shared study=third", "shared study=first", "second", "first", "third", "codec"]


def test_no_table_is_repeated(tmp_path):
    for name in ("first", "second"):
        write_study(tmp_path, make_runs({"a": 22, "b": 21, "c": 20}), name=name)
    first, second = load_sections(tmp_path)
    assert [table.title for table in first.tables[:2]] == ["Scores", "Difference from a"]
    assert second.tables == []
    assert "“first” also has" in second.notes[-1]


def test_each_note_is_printed_once(tmp_path):
    write_study(tmp_path, make_runs({"a": 20}), name="first", notes=["x: A camera: missing.", "y: A camera: missing."])
    write_study(tmp_path, make_runs({"a": 20}, test_set="u"), name="second", notes=["z: A camera: missing.", "New."])
    first, second = load_sections(tmp_path)
    assert first.notes[0] == "Note 1: x, y: A camera: missing."
    assert second.notes == ("Note 3: New.", "See also the earlier note(s) 1 (here for z) and 2.")


def test_overview_has_only_the_notes_that_hold_for_it(tmp_path):
    write_study(tmp_path, make_runs({"a": 20}), name="first", notes=["a: Not tuned.", "All arms are matched."])
    write_study(tmp_path, make_runs({"b": 21}), name="second", notes=["b: Not tuned."])
    overview, first, _ = load_sections(tmp_path)
    assert overview.notes[0] == "Note 1: a, b: Not tuned."
    assert first.notes[0] == "Note 3: All arms are matched."


@pytest.mark.parametrize(
    ("data", "is_suggested"),
    [
        ({"path": "mine"}, True),
        ({"path": None}, False),
        ({"path": "mine", "test_path": "other"}, False),
        ({"path": "mine", "split": {"folds": 3}}, False),
    ],
)
def test_folds_are_suggested_for_few_recorded_episodes(tmp_path, data, is_suggested):
    write_study(tmp_path, make_runs({"a": 20}, config={"data": data}))
    assert ("data.split.folds=5" in " ".join(load_sections(tmp_path)[0].notes)) == is_suggested


@pytest.mark.parametrize(("changes", "has_warning"), [({}, True), ({"preset": "cpu"}, False)])
def test_preset_smoke_says_that_its_scores_mean_nothing(tmp_path, changes, has_warning):
    write_study(tmp_path, make_runs({"a": 20}), format_version=3, file_settings={"preset": "smoke"}, changes=changes)
    assert ("mean nothing" in load_sections(tmp_path)[0].finding[0]) == has_warning


def test_many_metrics_are_divided_into_narrow_tables_with_short_captions(tmp_path):
    metrics = dict.fromkeys(["psnr", "ssim", "lpips", "mine", *MOTION_METRICS], 1)
    too_short = np.array([np.nan, np.nan, 0, 0, 0, 0, 0, 0])[:, None]
    metrics |= {f"rollout_{name}": too_short + np.arange(6) for name in metrics}
    config = {"metrics": {"rollout_chunks": 3}}
    runs = [
        SyntheticRun(arm, {key: value + len(arm) for key, value in metrics.items()}, config=config)
        for arm in ("a", "bb")
    ]
    write_study(tmp_path, runs)
    (section,) = load_sections(tmp_path)
    tables = {table.title: table for table in section.tables}
    assert len(tables) == len(section.tables)
    assert max(len(table.header) for table in section.tables) <= 12
    assert max(len(table.note.split()) for table in section.tables) < 50
    columns = [header.name for table in section.tables[: section.leading_table_count] for header in table.header]
    assert sorted(name for name in columns if name in metrics) == sorted(metrics)
    assert [header.name for header in tables["Scores, robot and scene"].header[1:]] == MOTION_METRICS
    assert tables["Scores, rollouts"].header[1].title == "Rollout PSNR"
    assert "clip count is 6 for every metric. A rollout has 3 autoregressive" in tables["Scores, rollouts"].note
    assert get_table_text(tables["Scores, rollouts"])["bb"]["rollout_psnr"] == "* 4.50 ± 0.00"
    assert get_table_text(tables["Difference from a, rollouts"])["bb"]["rollout_psnr"].startswith("+1.00 ± 0.00")


def test_rollouts_of_different_lengths_are_not_compared(tmp_path):
    runs = [
        SyntheticRun(arm, {"psnr": 1, "rollout_psnr": 1}, config={"metrics": {"rollout_chunks": count}})
        for arm, count in {"a": 2, "b": 3}.items()
    ]
    write_study(tmp_path, runs)
    assert [list(get_table_text(section.tables[0])) for section in load_sections(tmp_path)] == [["a"], ["b"]]
