"""The kernel and Fréchet distances, and the Winograd convolution."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn
from torchmetrics.image.kid import poly_kernel

from ioi_lightning.evaluation.distances import compute_frechet_distance, compute_kernel_distance
from ioi_lightning.evaluation.winograd import WinogradConv2d


@pytest.mark.parametrize("seed", range(5))
def test_kernel_distance_is_the_mean_over_pairs_of_different_episodes(seed, monkeypatch):
    monkeypatch.setattr("ioi_lightning.evaluation.distances._KERNEL_BLOCK_SIZE", 5)
    rng = np.random.default_rng(seed)
    truth, prediction = rng.normal(size=(2, 12, 7))
    episodes = rng.integers(5, size=12)

    def evaluate_kernel(x, y):
        return float(poly_kernel(torch.tensor(x)[None], torch.tensor(y)[None]))

    terms = [
        evaluate_kernel(truth[i], truth[j])
        + evaluate_kernel(prediction[i], prediction[j])
        - 2 * evaluate_kernel(truth[i], prediction[j])
        for i in range(12)
        for j in range(12)
        if episodes[i] != episodes[j]
    ]
    assert compute_kernel_distance(truth, prediction, episodes) == pytest.approx(np.mean(terms))


def test_kernel_distance_is_unbiased_for_correlated_clips_and_frechet_distance_is_not():
    rng = np.random.default_rng(0)
    episodes = np.arange(8).repeat(3)
    kernel_distances = []
    frechet_distances = []
    for _ in range(400):
        scene_features = rng.normal(size=(8, 20))[episodes]
        truth, prediction = scene_features + rng.normal(size=(2, 24, 20))
        kernel_distances.append(compute_kernel_distance(truth, prediction, episodes))
        frechet_distances.append(compute_frechet_distance(truth, prediction))
    assert abs(np.mean(kernel_distances)) < 3 * np.std(kernel_distances) / 20
    assert np.mean(frechet_distances) > 3 * np.std(frechet_distances)


@pytest.mark.parametrize(("clip_count", "feature_count"), [(200, 8), (40, 30), (6, 20)])
def test_frechet_distance_matches_the_matrix_square_root_formula(clip_count, feature_count):
    rng = np.random.default_rng(clip_count)
    truth = rng.normal(size=(clip_count, feature_count))
    prediction = rng.normal(0.3, 2, truth.shape) @ rng.normal(size=(feature_count, feature_count))
    true_covariance = np.cov(truth.T)
    predicted_covariance = np.cov(prediction.T)
    root_trace = np.sqrt(scipy.linalg.eigvals(true_covariance @ predicted_covariance).real.clip(0)).sum()
    mean_term = np.sum((truth.mean(0) - prediction.mean(0)) ** 2)
    expected = mean_term + np.trace(true_covariance + predicted_covariance) - 2 * root_trace
    assert compute_frechet_distance(truth, prediction) == pytest.approx(expected, rel=1e-6)
    assert compute_frechet_distance(truth, truth) < 1e-9


@pytest.mark.parametrize("seed", range(8))
def test_winograd_convolution_matches_conv2d_at_any_size(seed):
    torch.manual_seed(seed)
    batch_size, height, width = np.random.default_rng(seed).integers(1, (6, 40, 40)).tolist()
    convolution = nn.Conv2d(5, 7, 3, padding=1).requires_grad_(False)
    images = torch.randn(batch_size, 5, height, width)
    torch.testing.assert_close(WinogradConv2d(convolution)(images), convolution(images), atol=2e-5, rtol=0)
