"""Fréchet and kernel distances between the features of true and predicted clips."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

_KERNEL_SUFFIX = "/kernel"
_KERNEL_BLOCK_SIZE = 1024


def pack_distance_features(frechet_column: str, kernel_column: str, truth: Any, prediction: Any) -> dict[str, Any]:
    """Return a metric's output for one clip, so that its feature vectors feed a Fréchet and a kernel distance."""
    return {
        f"{frechet_column}/truth": truth,
        f"{frechet_column}/prediction": prediction,
        f"{kernel_column}{_KERNEL_SUFFIX}/truth": truth,
        f"{kernel_column}{_KERNEL_SUFFIX}/prediction": prediction,
    }


class FeatureSets(NamedTuple):
    """The features from which one distance is computed."""

    truth: np.ndarray
    """(clips, features)."""
    prediction: np.ndarray
    """(clips, features)."""
    episodes: np.ndarray
    """(clips,) integer labels, equal for the clips of one episode."""
    use_kernel: bool = False
    """Selects the kernel distance instead of the Fréchet distance."""

    def select(self, indices: np.ndarray) -> Self:
        """Return the subset of clips at ``indices``, which may be a boolean mask."""
        return self._replace(
            truth=self.truth[indices], prediction=self.prediction[indices], episodes=self.episodes[indices]
        )

    @property
    def has_enough_samples(self) -> bool:
        """Whether there are at least two clips, or two episodes for the kernel distance."""
        sample_count = len(np.unique(self.episodes)) if self.use_kernel else len(self.episodes)
        return sample_count > 1

    def compute_distance(self) -> float:
        """Return the distance, or NaN if any feature is NaN or infinite."""
        if not (np.isfinite(self.truth).all() and np.isfinite(self.prediction).all()):
            return math.nan
        if self.use_kernel:
            return compute_kernel_distance(self.truth, self.prediction, self.episodes)
        return compute_frechet_distance(self.truth, self.prediction)


def collect_feature_sets(
    clip_metrics: Sequence[Mapping[str, np.ndarray]], episodes: Sequence[str] = ()
) -> dict[str, FeatureSets]:
    """Stack the features in ``clip_metrics``, by column name.

    Args:
        episodes: The episode of each clip. By default, each clip is a separate episode.
    """
    episode_labels = np.unique(episodes, return_inverse=True)[1] if episodes else np.arange(len(clip_metrics))
    prefixes = [key.removesuffix("/truth") for key in clip_metrics[0] if key.endswith("/truth")]
    feature_sets = {}
    for prefix in prefixes:
        truth = np.stack([values[f"{prefix}/truth"] for values in clip_metrics])
        prediction = np.stack([values[f"{prefix}/prediction"] for values in clip_metrics])
        use_kernel = prefix.endswith(_KERNEL_SUFFIX)
        feature_sets[prefix.removesuffix(_KERNEL_SUFFIX)] = FeatureSets(truth, prediction, episode_labels, use_kernel)
    return feature_sets


def compute_kernel_distance(truth: np.ndarray, prediction: np.ndarray, episodes: np.ndarray) -> float:
    """Return the squared maximum mean discrepancy under KID's kernel, k(x, y) = (x . y / features + 1)^3.

    It is the mean of k(t_i, t_j) + k(p_i, p_j) - 2 k(t_i, p_j) over clips i and j of different episodes. Pairs within
    an episode are correlated, so excluding them makes the estimate unbiased.

    Args:
        truth: (clips, features).
        prediction: (clips, features).
        episodes: (clips,) labels, with at least two distinct values.
    """
    truth = np.asarray(truth, np.float64)
    prediction = np.asarray(prediction, np.float64)
    total = 0.0
    pair_count = 0
    for start in range(0, len(truth), _KERNEL_BLOCK_SIZE):
        block = slice(start, start + _KERNEL_BLOCK_SIZE)
        within_terms = _evaluate_kernel(truth[block], truth) + _evaluate_kernel(prediction[block], prediction)
        cross_terms = _evaluate_kernel(truth[block], prediction)
        is_different_episode = episodes[block, None] != episodes
        total += (within_terms - 2 * cross_terms)[is_different_episode].sum()
        pair_count += is_different_episode.sum()
    return float(total / pair_count)


def _evaluate_kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x @ y.T / x.shape[1] + 1) ** 3


def compute_frechet_distance(truth: np.ndarray, prediction: np.ndarray) -> float:
    """Return |m1 - m2|^2 + tr(C1 + C2 - 2 sqrt(C1 C2)) for two arrays (clips, features), with sample covariances.

    With C = A^T A, the trace of the square root is the sum of the singular values of A1 A2^T. Unlike a matrix square
    root, that stays real and accurate when there are fewer clips than features.
    """
    true_mean, true_factor = _fit_gaussian(truth)
    predicted_mean, predicted_factor = _fit_gaussian(prediction)
    mean_term = np.sum((true_mean - predicted_mean) ** 2)
    covariance_trace = np.sum(true_factor**2) + np.sum(predicted_factor**2)
    root_trace = np.linalg.svd(true_factor @ predicted_factor.T, compute_uv=False).sum()
    return max(0.0, float(mean_term + covariance_trace - 2 * root_trace))


def _fit_gaussian(features: np.ndarray) -> tuple[np.ndarray, Any]:
    """Return the mean, and a factor A of the covariance A^T A with no more rows than columns."""
    features = np.asarray(features, np.float64)
    mean = features.mean(0)
    factor = (features - mean) / np.sqrt(len(features) - 1)
    if len(factor) > factor.shape[1]:
        return mean, np.linalg.qr(factor, mode="r")
    return mean, factor
