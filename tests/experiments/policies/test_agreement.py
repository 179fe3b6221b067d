import math

import numpy as np
import pytest

from experiments.policies.agreement import compute_agreement, estimate_success_rate


def make_outcomes(success_counts, episode_count=10):
    """Return outcomes in which the first ``success_counts`` episodes along the last axis succeed."""
    return (np.arange(episode_count) < np.array(success_counts)[..., None]).astype(float)


def test_wilson_interval_matches_a_published_example():
    # Newcombe 1998, "Two-sided confidence intervals for the single proportion": 81 of 263.
    assert estimate_success_rate(make_outcomes(81, 263)) == pytest.approx((0.308, 0.2553, 0.3662), abs=1e-4)


def test_statistics_match_manually_computed_values():
    agreement = compute_agreement(make_outcomes([[2, 5, 9], [0, 4, 4]]), make_outcomes([[6, 5, 8], [1, 1, 4]]))
    assert agreement.gap.value == pytest.approx((4 + 0 - 1 + 1 - 3 + 0) / 60)
    assert agreement.absolute_gap == pytest.approx(9 / 60)
    assert agreement.episodes == pytest.approx(51 / 60)
    assert agreement.pearson.value == pytest.approx(np.corrcoef([2, 5, 9, 0, 4, 4], [6, 5, 8, 1, 1, 4])[0, 1])
    assert (agreement.violations, agreement.pairs) == (2, 5)  # One pair is reversed, and one is tied.
    assert agreement.mmrv == pytest.approx((0.3 + 0.3 + 0 + 0 + 0.4 + 0) / 6)
    assert (agreement.false_successes, agreement.failures) == (5, 36)
    assert (agreement.false_failures, agreement.successes) == (4, 24)
    chance_accuracy = (24 * 25 + 36 * 35) / 3600
    assert agreement.kappa == pytest.approx((0.85 - chance_accuracy) / (1 - chance_accuracy))


def test_constant_predictions_have_no_agreement():
    agreement = compute_agreement(make_outcomes([[1, 5, 9]]), make_outcomes([[0, 0, 0]]))
    assert math.isnan(agreement.pearson.value)
    assert agreement.violations == agreement.pairs == 3
    assert agreement.kappa == 0


def test_unlabelled_episodes_are_excluded_from_both_arrays():
    true_outcomes = make_outcomes([[2, 5, 9]])
    agreement = compute_agreement(true_outcomes, np.where(np.arange(10) % 3 == 0, true_outcomes, np.nan))
    assert agreement.absolute_gap == agreement.gap.value == 0
    assert agreement.episodes == 1


@pytest.mark.slow
def test_gap_interval_has_nominal_coverage_for_correlated_policies(monkeypatch):
    monkeypatch.setattr("experiments.policies.agreement._BOOTSTRAP_RESAMPLES", 200)
    rng = np.random.default_rng(0)
    success_probabilities = np.reshape([0.5, 0.6], (2, 1, 1, 1))
    covered_count = 0
    for _ in range(100):
        outcomes = rng.uniform(size=(2, 3, 1, 50)) < success_probabilities
        # The three policies are identical, so an interval that treats them as independent would be too narrow.
        true_outcomes, predicted_outcomes = outcomes.repeat(3, 2).astype(float)
        gap = compute_agreement(true_outcomes, predicted_outcomes).gap
        covered_count += gap.low < 0.1 < gap.high
    assert covered_count >= 88
