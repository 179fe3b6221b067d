"""The ranking and the summary claim only what the paired tests support."""

from itertools import count

import numpy as np
import pytest
from scipy import stats

from ablations.report.summary import summarize_results
from ablations.report.tables import build_detail_tables, build_score_tables
from tests.ablations.report.synthetic_results import CLIP_OFFSETS, SyntheticRun, load_leaderboards, write_study

DISTINCT_EPISODES = list("abcdefgh")
NOISE = np.array([1, -1, 1, -1, -1, 1, -1, 1])


@pytest.fixture
def make_leaderboard(tmp_path):
    indices = count()

    def make(runs, **options):
        directory = tmp_path / str(next(indices))
        write_study(directory, runs, **options)
        (leaderboard,) = load_leaderboards(directory)
        return leaderboard

    return make


def build_tables(leaderboard):
    return [*build_score_tables(leaderboard), *build_detail_tables(leaderboard)]


def get_highlights(scores_table):
    """Return each row's highlight in the column of the primary metric."""
    return {row[0].text: row[2].highlight for row in scores_table.cells}


def test_significance_matches_a_paired_t_test_corrected_for_all_pairs(make_leaderboard):
    generator = np.random.default_rng(0)
    p_value_bins = set()
    for _ in range(25):
        values = {arm: 5 * CLIP_OFFSETS + generator.normal(generator.uniform(0, 3), 1, 8) for arm in "wxyz"}
        runs = [SyntheticRun(arm, {"psnr": arm_values}) for arm, arm_values in values.items()]
        best_arm, *other_arms = sorted(values, key=lambda arm: -values[arm].mean())
        leaderboard = make_leaderboard(runs, episodes=DISTINCT_EPISODES, baseline=other_arms[0])
        p_values = {arm: stats.ttest_rel(values[arm], values[best_arm]).pvalue for arm in other_arms}
        expected = {best_arm: "best"} | {arm: "" if 6 * p < 0.05 else "near" for arm, p in p_values.items()}
        scores, differences, *_ = build_tables(leaderboard)
        assert list(get_highlights(scores).items()) == list(expected.items())
        assert [row[2].text for row in differences.cells] == ["no" if expected[arm] else "yes" for arm in other_arms]
        assert ("not significantly different" in summarize_results(leaderboard)[0]) == ("near" in expected.values())
        p_value_bins |= {int(np.digitize(p, [0.05 / 6, 0.05 / 3])) for p in p_values.values()}
    assert p_value_bins == {0, 1, 2}, "some cases must distinguish a correction for 6 pairs from one for 3"


@pytest.mark.parametrize("metric", ["psnr", "lpips", "mine"])
@pytest.mark.parametrize(("is_lower_better", "best", "worst"), [(True, "small", "large"), (False, "large", "small")])
def test_ranking_uses_the_stored_direction_of_any_metric(make_leaderboard, metric, is_lower_better, best, worst):
    runs = [SyntheticRun("large", {metric: 7}, seed) for seed in (0, 1)]
    runs += [SyntheticRun("small", {metric: 3}, seed) for seed in (0, 1)]
    runs.append(SyntheticRun("codec", {metric: 99}, is_reference=True))
    runs.append(SyntheticRun("other", {metric: -99}, is_reference=True))
    leaderboard = make_leaderboard(runs, lower_is_better=[metric] if is_lower_better else [])
    scores, *_, task_table = build_tables(leaderboard)
    assert get_highlights(scores) == {best: "best", worst: "", "codec": "", "other": ""}
    assert [row[0].text for row in scores.rows] == [best, worst]
    assert len(scores.reference_rows) == 2
    assert scores.column_headers[2].text == f"{metric} {'↓' if is_lower_better else '↑'}"
    headline = summarize_results(leaderboard)[0]
    assert headline.startswith(f"“{best}” is best")
    assert f"“{worst}” by 4.00" in headline
    assert task_table.title.lower() == f"{metric} by task"


def test_summary_ranks_by_the_first_metric_and_lists_caveats(make_leaderboard):
    runs = [
        SyntheticRun("a", {"mine": 2, "psnr": 20}),
        SyntheticRun("b", {"mine": 1, "psnr": 25}),
        SyntheticRun("repeat_last_frame", {"mine": 3, "psnr": 0}, is_reference=True),
    ]
    headline, *caveats = summarize_results(make_leaderboard(runs))
    assert headline.startswith("“a” is best on mine with one seed")
    assert caveats == [
        "A comparison from one seed holds for these trained models, and another seed may change it.",
        "On PSNR, “b” is significantly better than “a”.",
        "No arm has a better mine than “repeat_last_frame”, the copy-last-frame baseline.",
    ]


def test_difference_from_one_shared_seed_is_qualified(make_leaderboard):
    runs = [SyntheticRun("a", {"psnr": 20}, seed) for seed in range(3)]
    leaderboard = make_leaderboard([*runs, SyntheticRun("b", {"psnr": 19 + NOISE})])
    assert "one seed" in " ".join(summarize_results(leaderboard))
    caption = build_tables(leaderboard)[1].note
    assert "from one seed" in caption
    assert "seeds that both arms have" in caption


def test_arms_without_a_shared_seed_are_not_significantly_different(make_leaderboard):
    leaderboard = make_leaderboard([SyntheticRun("a", {"psnr": 30}, seed=0), SyntheticRun("b", {"psnr": 10}, seed=1)])
    headline, *_, last_caveat = summarize_results(leaderboard)
    assert "not significantly different from “b”" in headline
    assert "no paired test is possible" in last_caveat


def test_single_episode_gives_no_interval_in_cells_or_captions(make_leaderboard):
    runs = [SyntheticRun("a", {"psnr": 30}), SyntheticRun("b", {"psnr": 10}), SyntheticRun("c", {"psnr": 5})]
    leaderboard = make_leaderboard(runs, episodes=["e"] * 8)
    assert "not significantly different from any other arm" in summarize_results(leaderboard)[0]
    for table in build_tables(leaderboard):
        assert not any(word in table.note for word in ("95%", "±", "Bonferroni"))
        assert not any(cell.details for row in table.cells for cell in row)


def test_difference_is_paired_on_the_clips_that_both_arms_have(make_leaderboard):
    first = SyntheticRun("a", {"mine": np.array([np.nan, 1, 2, 3, 4, 5, 6, 100])})
    second = SyntheticRun("b", {"mine": np.array([-100, 0, 1, 2, 3, 4, 5, np.nan])})
    _, differences, *_ = build_tables(make_leaderboard([first, second], episodes=DISTINCT_EPISODES))
    assert differences.cells[0][1].full_text == "-1.00 ± 0.00 (p<0.001)"


def test_tied_arms_are_not_highlighted(make_leaderboard):
    leaderboard = make_leaderboard([SyntheticRun("a", {"psnr": 20}), SyntheticRun("b", {"psnr": 20})])
    assert summarize_results(leaderboard)[0].startswith("All arms have the same PSNR")
    assert get_highlights(build_tables(leaderboard)[0]) == {"a": "", "b": ""}


@pytest.mark.parametrize("sign", [1, -1])
def test_margin_is_given_when_it_is_not_significant(make_leaderboard, sign):
    runs = [SyntheticRun("a", {"mine": sign * (0.25 + NOISE)}), SyntheticRun("b", {"mine": 0 * NOISE})]
    leaderboard = make_leaderboard(runs, episodes=DISTINCT_EPISODES, lower_is_better=["mine"] if sign < 0 else [])
    half_width = stats.ttest_1samp(NOISE, 0).confidence_interval().high
    expected = f"It leads “b” by 0.25 ± {half_width:.2f}, but is not significantly different from “b”."
    assert summarize_results(leaderboard)[0].endswith(expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("warp_score", "subject", "margin"),
    [
        (10, "“a” and “b” are", "“a” leads by 10.00"),
        (17, "“a” is", "it leads by 3.00"),
        (19.5, "No arm is", "“a” leads by 0.50"),
        (24, "No arm is", "“a” trails by 4.00"),
    ],
)
def test_summary_says_which_arms_beat_the_kinematic_warp(make_leaderboard, sign, warp_score, subject, margin):
    scores = {"a": 20 + NOISE, "b": 17.5 + NOISE, "kinematic_warp": warp_score + 0 * NOISE}
    runs = [SyntheticRun(arm, {"mine": sign * score}, is_reference=len(arm) > 1) for arm, score in scores.items()]
    leaderboard = make_leaderboard(runs, episodes=DISTINCT_EPISODES, lower_is_better=["mine"] if sign < 0 else [])
    half_width = stats.ttest_1samp(NOISE, 0).confidence_interval(1 - 0.05 / 2).high
    assert summarize_results(leaderboard)[-1] == (
        f"{subject} significantly better on mine than “kinematic_warp”, which needs no training: "
        f"{margin} ± {half_width:.2f}."
    )
    tables = {table.title: table for table in build_tables(leaderboard)}
    assert "kinematic_warp moves" in tables["Scores"].note
    assert float(tables["Difference from kinematic_warp"].cells[1][1].text) == sign * (17.5 - warp_score)


def test_grid_names_the_best_setting_of_each_arm(make_leaderboard):
    points = [("a", 1, 20), ("a", 2, 23), ("b", 1, 22), ("b", 2, 21)]
    leaderboard = make_leaderboard([SyntheticRun(arm, {"psnr": y}, axes={"model.lr": x}) for arm, x, y in points])
    assert summarize_results(leaderboard)[-1].endswith("is “a lr=2” and “b lr=1”.")
    assert [leaderboard.comparison.get_label(row) for row in leaderboard.select_top_rows(2)] == ["a lr=2", "b lr=1"]
