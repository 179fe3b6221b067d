"""A paired test of whether one estimate explains the video better than another."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.bundle_adjustment import TrackBundle
from ioi_lightning.calibration.candidates import CalibrationProblem
from ioi_lightning.calibration.contour import Contour
from ioi_lightning.calibration.gauss_newton import FINE_TOLERANCE
from ioi_lightning.calibration.parameters import Estimate

MIN_Z_SCORE = 3.0
_MAX_TRACKS = 1500
_NOISE_FLOOR = 0.002
"""Added to each standard error, as a fraction of the mean score, so that a negligible difference is not significant."""


class BlockScores(NamedTuple):
    """An estimate's scores in each block of frames. Errors are correlated within a block, so a block is one sample."""

    edges: np.ndarray
    """(blocks,) length of contour on edges in excess of chance, in pixels."""
    tracks: np.ndarray
    """(blocks,) summed support of the tracks."""

    @property
    def total(self) -> float:
        """The product of the summed edge scores and the summed track scores."""
        return max(float(self.edges.sum()), 0.0) * float(self.tracks.sum())


def compute_block_scores(problem: CalibrationProblem, estimate: Estimate) -> BlockScores:
    """Score ``estimate`` in one block around each of ``problem.observations.keyframes``."""
    body = problem.body
    observations = problem.observations
    keyframes = observations.dense_keyframes or observations.keyframes
    contour = Contour(body, replace(observations, keyframes=keyframes), estimate)
    agreement = contour.compute_agreement_by_frame(estimate, body.is_moving_link)
    tracks = observations.tracks.subsample(_MAX_TRACKS)
    support = TrackBundle(body, observations, tracks, estimate, FINE_TOLERANCE).support
    centers = observations.keyframes.frames
    edge_scores = _sum_by_block(agreement, keyframes.frames, centers)
    return BlockScores(edge_scores, _sum_by_block(support, tracks.frames.mean(1), centers))


def _sum_by_block(values: np.ndarray, frames: np.ndarray, centers: np.ndarray) -> np.ndarray:
    block_indices = np.abs(frames[:, None] - centers).argmin(1)
    return np.bincount(block_indices, values, len(centers))


def compute_z_score(scores: BlockScores, baseline: BlockScores) -> float:
    """Combine the paired z-scores of edges and tracks by Stouffer's method. It is positive if ``scores`` is better."""
    z_scores = []
    for values, baseline_values in zip(scores, baseline):
        differences = values - baseline_values
        standard_error = differences.std() / np.sqrt(max(len(differences) - 1, 1))
        noise_floor = _NOISE_FLOOR * np.abs(values).mean() + 1e-12
        z_scores.append(differences.mean() / np.hypot(standard_error, noise_floor))
    return float(np.sum(z_scores) / np.sqrt(len(z_scores)))


def is_significantly_better(scores: BlockScores, baseline: BlockScores) -> bool:
    """Return whether ``scores`` exceeds ``baseline`` with a z-score of at least ``MIN_Z_SCORE``."""
    return compute_z_score(scores, baseline) >= MIN_Z_SCORE
