"""Confidence intervals and tests for scores that vary with both the seed and the test episodes.

All runs are scored on the same clips, so seeds and episodes are crossed random effects. A leave-one-episode-out
jackknife accounts for the correlation between the clips of an episode. A two-way ANOVA of its pseudo-values gives one
variance component for the seeds and one for the episodes. Each is scaled by Student's t for its own degrees of freedom
(Banerjee's method), which is slightly conservative, but keeps its coverage with as few as two seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ioi_lightning.evaluation.distances import FeatureSets

ALPHA = 0.05
"""The significance level."""
JACKKNIFE_GROUPS = 16
"""The maximum number of episode groups in the jackknife of a distribution distance."""
_MIN_P_VALUE = 1e-12


class _VarianceComponent(NamedTuple):
    degrees_of_freedom: int
    variance: float


@dataclass(frozen=True, eq=False)
class JackknifeSample:
    """The estimates of one metric for one arm, with their jackknife replicates."""

    estimates: np.ndarray
    """(seeds,) The value over all clips."""
    leave_one_out: np.ndarray
    """(seeds, groups) The value with each episode, or group of episodes, left out."""

    @classmethod
    def from_clips(cls, values: np.ndarray, episodes: Sequence[str]) -> JackknifeSample:
        """Build the sample for the mean over clips.

        Args:
            values: (seeds, clips) The metric's values. A clip that is NaN for any seed is excluded.
            episodes: The episode of each clip.
        """
        is_valid = ~np.isnan(values).any(0)
        no_replicates = values[:, :0]
        if not is_valid.any():
            return cls(np.full(len(values), math.nan), no_replicates)
        values = values[:, is_valid]
        _, group_indices = np.unique(np.asarray(episodes)[is_valid], return_inverse=True)
        group_sizes = np.bincount(group_indices)
        if len(group_sizes) < 2:
            return cls(values.mean(1), no_replicates)
        group_sums = np.stack([np.bincount(group_indices, weights=seed_values) for seed_values in values])
        leave_one_out = (group_sums.sum(1, keepdims=True) - group_sums) / (group_sizes.sum() - group_sizes)
        return cls(values.mean(1), leave_one_out)

    @property
    def mean(self) -> float:
        """The mean over seeds."""
        return float(self.estimates.mean())

    def subtract(self, other: JackknifeSample) -> JackknifeSample:
        """Return ``self - other``, paired by seed and by episode."""
        return JackknifeSample(self.estimates - other.estimates, self.leave_one_out - other.leave_one_out)

    def negate(self) -> JackknifeSample:
        """Return ``-self``."""
        return JackknifeSample(-self.estimates, -self.leave_one_out)

    def compute_half_width(self, comparison_count: int = 1) -> float:
        """Return the half-width of the 95% interval with a Bonferroni correction, or NaN for a single episode."""
        return self._compute_half_width_at(ALPHA / comparison_count)

    def excludes_zero(self, comparison_count: int = 1) -> bool:
        """Return whether the mean is significantly different from zero, with a Bonferroni correction."""
        return self.compute_half_width(comparison_count) < abs(self.mean)

    def compute_p_value(self, comparison_count: int = 1) -> float:
        """Return the significance level at which the corrected interval reaches zero, clipped to [1e-12, 1]."""
        from scipy.optimize import brentq  # takes 0.15 s to import, and only paired differences need it

        if not self._variance_components or not math.isfinite(self.mean):
            return math.nan

        def compute_excess_width(alpha: float) -> float:
            return self._compute_half_width_at(alpha / comparison_count) - abs(self.mean)

        if not compute_excess_width(1.0) < 0:
            return 1.0
        if compute_excess_width(_MIN_P_VALUE) <= 0:
            return _MIN_P_VALUE
        return brentq(compute_excess_width, _MIN_P_VALUE, 1.0, xtol=1e-6 * _MIN_P_VALUE)

    def _compute_half_width_at(self, alpha: float) -> float:
        if not self._variance_components:
            return math.nan
        return math.sqrt(sum(stdtrit(dof, alpha / 2) ** 2 * variance for dof, variance in self._variance_components))

    @cached_property
    def _variance_components(self) -> list[_VarianceComponent]:
        """The components of the variance of ``mean``. The list is empty for a single episode."""
        seed_count, group_count = self.leave_one_out.shape
        if group_count < 2:
            return []
        pseudo_values = -(group_count - 1) * self.leave_one_out  # up to a constant for each seed
        group_means = pseudo_values.mean(0)
        episode_variance = group_means.var(ddof=1) / group_count
        if seed_count == 1:
            return [_VarianceComponent(group_count - 1, episode_variance)]

        # Both marginal variances include the seed-by-episode interaction, so subtract it from one of them.
        residuals = pseudo_values - group_means - pseudo_values.mean(1, keepdims=True) + pseudo_values.mean()
        interaction = np.sum(residuals**2) / ((seed_count - 1) * (group_count - 1) * seed_count * group_count)
        return [
            _VarianceComponent(group_count - 1, max(0.0, episode_variance - interaction)),
            _VarianceComponent(seed_count - 1, self.estimates.var(ddof=1) / seed_count),
        ]


def compute_jackknife_distances(feature_sets: FeatureSets) -> list[float]:
    """Return the distance with each group of episodes left out, or an empty list if any subset is too small."""
    group_indices = feature_sets.episodes % JACKKNIFE_GROUPS
    subsets = [feature_sets.select(group_indices != group) for group in np.unique(group_indices)]
    if not all(subset.has_enough_samples for subset in subsets):
        return []
    return [subset.compute_distance() for subset in subsets]
