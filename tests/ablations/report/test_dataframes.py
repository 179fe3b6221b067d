"""The DataFrames of an output directory agree with its runs and with independent statistics."""

import numpy as np
import pytest
from scipy import stats

import ablations
from ablations.output_directory import OutputDirectory
from ablations.records import BUDGET_AXIS
from ablations.report.results_csv import format_results_csv
from ioi_lightning import InputError
from tests.ablations.report.synthetic_results import SyntheticRun, write_study

EPISODES = list("abcdefgh")
VALUES = dict(zip("abc", np.random.default_rng(0).normal([[20], [23], [21]], 1, (3, len(EPISODES)))))
LEARNING_RATES = {"a": 0.0123456789, "b": 0.02, "c": 0.03}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataframes")
    partial = np.array([np.nan] + [1.0] * 7)
    runs = [
        SyntheticRun(
            arm,
            {"psnr": values + budget, "mine": partial},
            axes={BUDGET_AXIS: budget},
            config={"model": {"lr": LEARNING_RATES[arm]}},
        )
        for arm, values in VALUES.items()
        for budget in (10, 20)
    ]
    runs.append(SyntheticRun("codec", {"psnr": 99}, 0, {BUDGET_AXIS: 20}, is_reference=True, config=runs[0].config))
    write_study(directory, runs, episodes=EPISODES)
    return directory


def test_results_by_run_have_the_columns_of_the_csv_and_no_learning_rate_without_training(directory):
    results = ablations.load_results(directory)
    output_directory = OutputDirectory(directory)
    header, *_, codec = format_results_csv(output_directory.find_runs(), output_directory.read_studies()).splitlines()
    assert list(results) == header.split(",")
    assert dict(zip(results, codec.split(",")))["model.lr"] == ""
    assert results.groupby("arm")["model.lr"].first().dropna().to_dict() == LEARNING_RATES
    assert results.query("arm == 'b' and budget == 20")["psnr"].item() == pytest.approx(VALUES["b"].mean() + 20)


def test_results_by_clip_have_each_clips_value(directory):
    clips = ablations.load_results(directory, per_clip=True)
    assert len(clips) == 7 * len(EPISODES)
    run = clips.query("arm == 'c' and budget == 10")
    assert run["episode"].tolist() == EPISODES
    np.testing.assert_allclose(run["psnr"], VALUES["c"] + 10)
    assert run["mine"].isna().tolist() == [True] + [False] * 7


def test_scores_match_a_t_interval(directory):
    scores = ablations.load_scores(directory).query("metric == 'psnr' and budget == 10").set_index("arm")
    assert scores["rank"].to_dict() == {"b": 1, "c": 2, "a": 3}
    expected = stats.ttest_1samp(VALUES["a"] + 10, 0).confidence_interval()
    assert scores.loc["a", ["ci_low", "ci_high"]].tolist() == pytest.approx(list(expected))


@pytest.mark.parametrize(("versus", "other", "comparison_count"), [("best", "b", 3), ("baseline", "c", 2)])
def test_differences_match_a_corrected_paired_t_test(directory, versus, other, comparison_count):
    differences = ablations.load_differences(directory, baseline="c")
    (row,) = differences.query("arm == 'a' and metric == 'psnr' and budget == 10 and versus == @versus").itertuples()
    test = stats.ttest_rel(VALUES["a"], VALUES[other])
    assert row.other == other
    assert row.p_value == pytest.approx(min(1, comparison_count * test.pvalue))
    assert (row.ci_low, row.ci_high) == pytest.approx(tuple(test.confidence_interval(1 - 0.05 / comparison_count)))


def test_directory_without_runs_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no runs"):
        ablations.load_results(tmp_path)
