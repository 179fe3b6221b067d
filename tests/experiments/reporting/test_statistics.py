"""The coverage of the confidence intervals, and their agreement with SciPy's t-test."""

import numpy as np
import pytest
from scipy import stats

from experiments.reporting.statistics import JackknifeSample, compute_jackknife_distances
from experiments.reporting.tables import format_difference_cell
from ioi_lightning.evaluation.distances import FeatureSets, compute_frechet_distance


def simulate_sample(rng, seed_count, episode_count, stds):
    """Sample scores with a true mean of zero from a crossed random-effects model, with episodes of unequal size."""
    seed_std, episode_std, interaction_std, clip_std = stds
    episode_indices = np.repeat(np.arange(episode_count), rng.integers(1, 6, episode_count))
    seed_effects = rng.normal(0, seed_std, (seed_count, 1))
    episode_effects = rng.normal(0, episode_std, episode_count)
    interactions = rng.normal(0, interaction_std, (seed_count, episode_count))
    values = seed_effects + (episode_effects + interactions)[:, episode_indices]
    values += rng.normal(0, clip_std, len(episode_indices))
    values += rng.normal(0, clip_std, values.shape)
    return JackknifeSample.from_clips(values, episode_indices)


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "episode_count"), [(2, 30), (3, 48), (5, 8)])
@pytest.mark.parametrize("stds", [(1, 0.1, 0.1, 0.1), (0, 1, 0.1, 0.3), (0.2, 1, 0.5, 1), (0, 0, 0, 1)])
def test_intervals_have_nominal_coverage(seed_count, episode_count, stds):
    rng = np.random.default_rng(0)
    samples = [simulate_sample(rng, seed_count, episode_count, stds) for _ in range(1000)]
    means = np.array([sample.mean for sample in samples])
    half_widths = np.array([sample.compute_half_width() for sample in samples])
    assert np.mean(np.abs(means) <= half_widths) >= 0.93
    # The intervals must not be wider than Student's t requires for this number of seeds.
    assert np.median(half_widths) / means.std() < stats.t.ppf(0.975, seed_count - 1)


def test_one_seed_and_one_clip_per_episode_matches_the_t_test():
    values = np.random.default_rng(1).normal(0.5, 1, 12)
    sample = JackknifeSample.from_clips(values[None], range(12))
    expected = stats.ttest_1samp(values, 0)
    assert sample.mean + sample.compute_half_width() == pytest.approx(expected.confidence_interval().high)
    assert sample.mean + sample.compute_half_width(5) == pytest.approx(expected.confidence_interval(0.99).high)
    assert sample.compute_p_value() == pytest.approx(expected.pvalue, rel=1e-4)
    assert sample.compute_p_value(5) == pytest.approx(5 * expected.pvalue, rel=1e-4)


def test_duplicating_clips_does_not_narrow_the_interval():
    values = np.random.default_rng(2).normal(size=(3, 10))
    original = JackknifeSample.from_clips(values, range(10))
    duplicated = JackknifeSample.from_clips(values.repeat(4, 1), np.arange(10).repeat(4))
    assert duplicated.compute_half_width() == pytest.approx(original.compute_half_width())


def test_pairing_removes_shared_variance():
    rng = np.random.default_rng(3)
    shared_effects = rng.normal(0, 5, (3, 20))
    improved = JackknifeSample.from_clips(shared_effects + 1 + rng.normal(0, 0.1, (3, 20)), range(20))
    baseline = JackknifeSample.from_clips(shared_effects + rng.normal(0, 0.1, (3, 20)), range(20))
    difference = improved.subtract(baseline)
    assert improved.compute_half_width() > 1
    assert difference.compute_half_width() < 0.2
    assert difference.compute_p_value() < 0.01
    assert improved.subtract(improved).compute_p_value() == pytest.approx(1, abs=1e-4)


def test_printed_interval_excludes_zero_if_and_only_if_printed_p_value_is_significant():
    rng = np.random.default_rng(4)
    significant_count = 0
    for _ in range(400):
        comparison_count = int(rng.integers(1, 30))
        noise = simulate_sample(rng, rng.integers(1, 5), 12, 10 ** rng.uniform(-3, 0) * np.ones(4))
        # Place the mean near the significance boundary, where rounding could change the conclusion.
        boundary = rng.choice([-1, 1]) * noise.compute_half_width(comparison_count)
        mean = boundary * (1 + rng.normal(0, 10 ** rng.uniform(-3, 0)))
        sample = JackknifeSample(noise.estimates - noise.mean + mean, noise.leave_one_out)

        cell = format_difference_cell(sample, 2, comparison_count)
        interval_text, p_value_text = cell.details
        is_significant = float(p_value_text.strip("(p<=)")) < 0.05
        assert (abs(float(cell.text)) > float(interval_text.removeprefix("± "))) == is_significant, cell
        significant_count += is_significant
    assert 150 < significant_count < 250


def test_frechet_distance_interval_covers_its_expectation():
    rng = np.random.default_rng(0)
    episode_indices = np.arange(24).repeat(2)
    samples = []
    for _ in range(200):
        truth = rng.normal(size=(24, 6))[episode_indices] + rng.normal(0, 0.5, (48, 6))
        prediction = 0.6 * truth + 0.3 + rng.normal(0, 0.5, (24, 6))[episode_indices]
        distance = compute_frechet_distance(truth, prediction)
        replicates = compute_jackknife_distances(FeatureSets(truth, prediction, episode_indices))
        samples.append(JackknifeSample(np.array([distance]), np.array([replicates])))
    expected = np.mean([sample.mean for sample in samples])
    assert np.mean([abs(sample.mean - expected) <= sample.compute_half_width() for sample in samples]) >= 0.91
