"""A report compares arms at equal budgets and on equal backbones only, and says where their order changes."""

import numpy as np
import pytest

from ablations.records import BUDGET_AXIS
from tests.ablations.report.synthetic_results import SyntheticRun, get_table_text, load_sections, write_study

BUDGETS = (100, 200, 400)
NOISE = np.array([1, -1, 1, -1, -1, 1, -1, 1])


def make_budget_runs(curves):
    return [
        SyntheticRun(arm, {"psnr": psnr}, axes={BUDGET_AXIS: budget})
        for arm, scores in curves.items()
        for budget, psnr in zip(BUDGETS, scores)
    ]


def test_significant_reversal_is_named_with_both_margins(tmp_path):
    write_study(tmp_path, make_budget_runs({"early": [20, 21, 22], "late": [18, 20.5, 25], "worst": [1, 2, 3]}))
    (section,) = load_sections(tmp_path)
    assert section.settings == "budget=400"
    assert section.finding[0].startswith("“late” is best")
    assert section.finding[-1] == (
        "The order of the arms on PSNR changes. From 200 steps to 400 steps, “late” overtakes “early”. "
        "The first arm is “early” with 100 steps and 200 steps; “late” with 400 steps. "
        "“late” trails “early” by 0.50 ± 0.00 with 200 steps, and leads it by 3.00 ± 0.00 with 400 steps."
    )
    scores, by_budget = section.tables[: section.leading_table_count]
    assert list(get_table_text(scores)) == ["late", "early", "worst"]
    assert [cell.highlight for cell in by_budget.cells[0][1:]] == ["", "", "best"]
    assert [(cell.text, cell.highlight) for cell in by_budget.cells[1][1:3]] == [("20.00", "best"), ("21.00", "best")]


def test_reversal_within_the_noise_is_not_called_significant(tmp_path):
    write_study(tmp_path, make_budget_runs({"a": [20, 21], "b": [19.9 + NOISE, 30]}))
    assert load_sections(tmp_path)[0].finding[-1].endswith("No significant lead turns into a significant deficit.")


def test_arm_with_a_larger_budget_is_not_compared_with_the_others(tmp_path):
    write_study(tmp_path, make_budget_runs({"a": [20, 22], "b": [19, 21, 30]}))
    (section,) = load_sections(tmp_path)
    assert section.settings == "budget=200"
    assert section.finding[0].startswith("“a” is best")
    assert (
        section.finding[-1] == "The order of the arms on PSNR is the same at every budget, as far as they have results."
    )
    assert [cell.text for cell in section.tables[1].cells[0]] == ["a", "20.00", "22.00", ""]


def test_overview_merges_studies_budget_by_budget(tmp_path):
    write_study(tmp_path, make_budget_runs({"a": [20, 22, 30]}), name="first")
    write_study(tmp_path, make_budget_runs({"b": [19, 23]}), name="second")
    write_study(tmp_path, [SyntheticRun("unbudgeted", {"psnr": 99})], name="third")
    overview, *sections = load_sections(tmp_path)
    assert len(sections) == 3
    assert overview.settings == "budget=200"
    assert list(get_table_text(overview.tables[0])) == ["b", "a"]
    assert "From 100 steps to 200 steps, “b” overtakes “a”." in overview.finding[-1]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (9, "is the same on every backbone."),
        (11, "changes. From the backbone wan to the backbone cosmos, “b” overtakes “a”."),
    ],
)
def test_summary_says_whether_the_order_depends_on_the_backbone(tmp_path, score, expected):
    points = [("wan", "a", 21), ("wan", "b", 20), ("cosmos", "a", 10), ("cosmos", "b", score)]
    runs = [
        SyntheticRun(arm, {"psnr": psnr}, axes={"backbone.pretrained": name}, result={"backbone_fingerprint": name})
        for name, arm, psnr in points
    ]
    write_study(tmp_path, runs)
    sections = load_sections(tmp_path)
    assert [f"The order of the arms on PSNR {expected}" in section.finding[-1] for section in sections] == [True, True]
