"""Agreement statistics between success in a world model and in the simulator, as in the paper's Table 4.

Outcome arrays have shape (tasks, policies, initial states). An entry is 1 for a success, 0 for a failure, and NaN if
the episode has no label.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

_BOOTSTRAP_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval. Undefined values are NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


class Agreement(NamedTuple):
    """Statistics of predicted against true outcomes. The field names are the columns of ``*_agreement.csv``."""

    pearson: Estimate
    """Correlation of the success rates over all (task, policy) pairs, with Fisher's z interval."""
    gap: Estimate
    """Mean of the predicted minus the true success rate, with a bootstrap interval over each task's initial states."""
    absolute_gap: float
    """Mean absolute difference of the success rates."""
    violations: int
    """Number of ``pairs`` whose predicted success rates are tied or in the reverse order."""
    pairs: int
    """Number of policy pairs whose true success rates differ, summed over the tasks."""
    mmrv: float
    """SIMPLER's mean maximum rank violation, averaged over the tasks."""
    episodes: float
    """Accuracy: the fraction of episodes whose predicted outcome equals the true one."""
    kappa: float
    """Cohen's kappa of the per-episode outcomes."""
    false_successes: int
    """Number of false positives."""
    failures: int
    """Number of episodes that fail in the simulator."""
    false_failures: int
    """Number of false negatives."""
    successes: int
    """Number of episodes that succeed in the simulator."""


def estimate_success_rate(outcomes: np.ndarray) -> Estimate:
    """Return the mean of the labelled ``outcomes``, with Wilson's score interval."""
    labels = outcomes[~np.isnan(outcomes)]
    if not labels.size:
        return Estimate(math.nan)
    interval = stats.binomtest(int(labels.sum()), labels.size).proportion_ci(method="wilson")
    return Estimate(labels.mean(), interval.low, interval.high)


def compute_agreement(true_outcomes: np.ndarray, predicted_outcomes: np.ndarray) -> Agreement:
    """Compare two outcome arrays. Episodes that are NaN in ``predicted_outcomes`` are excluded from both."""
    is_labelled = ~np.isnan(predicted_outcomes)
    true_outcomes = np.where(is_labelled, true_outcomes, np.nan)
    true_rates = _compute_nanmean(true_outcomes, -1)  # (tasks, policies)
    predicted_rates = _compute_nanmean(predicted_outcomes, -1)
    has_rate = is_labelled.any(-1)

    true_margins = true_rates[:, :, None] - true_rates[:, None]  # (tasks, policies, policies)
    predicted_margins = predicted_rates[:, :, None] - predicted_rates[:, None]
    rank_violations = np.abs(true_margins) * ((true_margins > 0) != (predicted_margins > 0))

    true_labels = true_outcomes[is_labelled]
    predicted_labels = predicted_outcomes[is_labelled]
    accuracy = np.mean(true_labels == predicted_labels)
    true_mean, predicted_mean = true_labels.mean(), predicted_labels.mean()
    chance_accuracy = true_mean * predicted_mean + (1 - true_mean) * (1 - predicted_mean)
    return Agreement(
        pearson=_estimate_correlation(true_rates[has_rate], predicted_rates[has_rate]),
        gap=_estimate_gap(predicted_outcomes - true_outcomes),
        absolute_gap=np.abs(predicted_rates - true_rates)[has_rate].mean(),
        violations=int(np.sum((true_margins > 0) & (predicted_margins <= 0))),
        pairs=int(np.sum(true_margins > 0)),
        mmrv=float(_compute_nanmean(np.fmax.reduce(rank_violations, -1), (0, 1))),
        episodes=float(accuracy),
        kappa=(accuracy - chance_accuracy) / (1 - chance_accuracy) if chance_accuracy < 1 else math.nan,
        false_successes=int(np.sum((true_labels == 0) & (predicted_labels == 1))),
        failures=int(np.sum(true_labels == 0)),
        false_failures=int(np.sum((true_labels == 1) & (predicted_labels == 0))),
        successes=int(np.sum(true_labels == 1)),
    )


def _compute_nanmean(values: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Return ``np.nanmean(values, axis)`` without its warning about all-NaN slices."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def _estimate_correlation(true_rates: np.ndarray, predicted_rates: np.ndarray) -> Estimate:
    if len(true_rates) < 3 or not np.ptp(true_rates) or not np.ptp(predicted_rates):
        return Estimate(math.nan)
    result = stats.pearsonr(true_rates, predicted_rates)
    if len(true_rates) == 3:  # Fisher's standard error is 1 / sqrt(n - 3).
        return Estimate(result.statistic)
    return Estimate(result.statistic, *result.confidence_interval())


def _estimate_gap(differences: np.ndarray) -> Estimate:
    """Return the mean difference with a percentile bootstrap interval, stratified by task and paired over policies."""

    def compute_gap(sample: np.ndarray) -> float:
        return float(_compute_nanmean(_compute_nanmean(sample, -1), (0, 1)))

    task_count, _, state_count = differences.shape
    if state_count < 2:
        return Estimate(compute_gap(differences))
    rng = np.random.default_rng(0)
    resampled_gaps = []
    for _ in range(_BOOTSTRAP_RESAMPLES):
        indices = rng.integers(state_count, size=(task_count, 1, state_count))
        resampled_gaps.append(compute_gap(np.take_along_axis(differences, indices, 2)))
    return Estimate(compute_gap(differences), *np.nanquantile(resampled_gaps, (0.025, 0.975)))
