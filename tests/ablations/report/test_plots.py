"""The coordinates of the lines and error bars that a report draws."""

import numpy as np
import pytest
from scipy import stats

from ablations.records import BUDGET_AXIS
from ablations.report.plots import draw_plots
from tests.ablations.report.synthetic_results import SyntheticRun, load_leaderboards, write_study

EPISODES = list("abcdefgh")


def load_panels(directory, name):
    (leaderboard,) = load_leaderboards(directory)
    return next(plot.figure.axes for plot_name, plot, _ in draw_plots(leaderboard) if plot_name == name)


def get_error_bars(axes):
    """Return the lower and upper end of each vertical bar."""
    return np.array([segment[:, 1] for bars in axes.collections for segment in bars.get_segments() if len(segment)])


def compute_paired_intervals(values, other_values):
    return np.transpose(stats.ttest_rel(values, other_values).confidence_interval())


def make_paired_values(point_count):
    """Return two arms' values (clips, points), whose variance between clips is far larger than their difference."""
    generator = np.random.default_rng(0)
    clip_effects = generator.normal(20, 10, (len(EPISODES), 1))
    return clip_effects + generator.normal(size=(2, len(EPISODES), point_count))


@pytest.mark.parametrize(("value_count", "expected_xs"), [(6, [1, 2, 3, 4, 5, 6]), (3, [2, 4, 6])])
def test_rollout_plot_has_paired_intervals_by_frame_or_by_chunk(tmp_path, value_count, expected_xs):
    base, other = make_paired_values(value_count)
    base[0] = other[0] = np.nan
    config = {"metrics": {"rollout_chunks": 3}, "data": {"future": 2}}
    runs = [
        SyntheticRun(arm, {"psnr": 1, "rollout_psnr": values}, config=config)
        for arm, values in {"base": base, "other": other}.items()
    ]
    write_study(tmp_path, runs, episodes=EPISODES)
    means, differences = load_panels(tmp_path, "horizon-rollout_psnr")
    np.testing.assert_allclose(means.lines[0].get_xydata().T, [expected_xs, base[1:].mean(0)])
    np.testing.assert_allclose(get_error_bars(differences), compute_paired_intervals(other[1:], base[1:]))


def test_compute_plot_uses_each_arms_flops_and_pairs_equal_budgets(tmp_path):
    base, other = make_paired_values(2)
    runs = [
        SyntheticRun(arm, {"psnr": values[:, index]}, axes={BUDGET_AXIS: budget}, result={"train_flops": budget * cost})
        for arm, values, cost in [("base", base, 1e10), ("other", other, 2e10)]
        for index, budget in enumerate([100, 200])
    ]
    write_study(tmp_path, runs, episodes=EPISODES)
    means, differences = load_panels(tmp_path, "compute-psnr")
    lines = sorted(line.get_xydata().T.tolist() for line in means.lines)
    np.testing.assert_allclose(lines, [[[1, 2], base.mean(0)], [[2, 4], other.mean(0)]])
    expected = compute_paired_intervals(other, base)
    np.testing.assert_allclose(get_error_bars(differences), expected)
    np.testing.assert_allclose(get_error_bars(means), expected + base.mean(0)[:, None])


def test_grid_plot_has_intervals_of_the_difference_from_the_best_row(tmp_path):
    worse, best = make_paired_values(1)[..., 0] + [[0], [5]]
    runs = [SyntheticRun("a", {"psnr": values}, axes={"lr": lr}) for lr, values in [(1, worse), (2, best)]]
    write_study(tmp_path, runs, episodes=EPISODES)
    (axes,) = load_panels(tmp_path, "lr")
    np.testing.assert_allclose(get_error_bars(axes), [compute_paired_intervals(worse, best) + best.mean()])


def test_validation_curve_averages_the_steps_that_all_seeds_reached(tmp_path):
    curves = [
        {"steps": [10, 20, 30], "metrics": {"psnr": [None, 20, 21], "loss": [5, 3, 1]}},
        {"steps": [10, 20], "metrics": {"psnr": [None, 22], "loss": [7, 4]}},
    ]
    write_study(tmp_path, [SyntheticRun("a", {"psnr": 1}, seed, validation=curve) for seed, curve in enumerate(curves)])
    loss, psnr = load_panels(tmp_path, "validation")
    assert loss.lines[0].get_xydata().tolist() == [[10, 6], [20, 3.5]]
    assert psnr.lines[0].get_xydata().tolist() == [[20, 21]]
