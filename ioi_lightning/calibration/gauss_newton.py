"""Maximum a posteriori estimation by damped Gauss-Newton, on feature tracks and on image edges."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.bundle_adjustment import NormalEquations, TrackBundle
from ioi_lightning.calibration.contour import Contour
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.matching import Tolerance
from ioi_lightning.calibration.parameters import DISTORTION, LAG, Estimate, Prior

COARSE_TOLERANCE = Tolerance(0.04, 0.08)
FINE_TOLERANCE = Tolerance(0.01, 0.025)
COARSE_SEARCH_RADII = (4.5, 2.8, 1.7)
FINE_SEARCH_RADII = (1.7, 1.2, 1.2)
_MAX_TRACKS = 300
_STEPS_PER_RADIUS = 4
_DAMPING = 30.0


def optimize_tracks(
    body: Body, observations: Observations, estimate: Estimate, prior: Prior, step_count: int
) -> Estimate:
    """Minimize the tracks' reprojection error, annealing from ``COARSE_TOLERANCE`` to ``FINE_TOLERANCE``."""
    tracks = observations.training_tracks.subsample(_MAX_TRACKS)
    for tolerance in np.geomspace(COARSE_TOLERANCE, FINE_TOLERANCE, step_count):
        bundle = TrackBundle(body, observations, tracks, estimate, Tolerance(*tolerance))
        estimate = _take_step(body, estimate, prior, bundle.build_normal_equations())
    return estimate


def optimize_tracks_and_edges(
    body: Body, observations: Observations, estimate: Estimate, prior: Prior, search_radii: Sequence[float]
) -> Estimate:
    """Minimize the tracks' reprojection error and the distance from the robot's contour to image edges.

    Args:
        search_radii: The edge search radius of each round, in units of ``Contour.tolerance``. Each round renders the
            contour again.
    """
    tracks = observations.training_tracks.subsample(_MAX_TRACKS)
    for radius in search_radii:
        contour = Contour(body, observations, estimate)
        for _ in range(_STEPS_PER_RADIUS):
            track_term = TrackBundle(body, observations, tracks, estimate, FINE_TOLERANCE).build_normal_equations()
            edge_term = contour.build_normal_equations(estimate, radius * contour.tolerance)
            estimate = _take_step(body, estimate, prior, track_term, edge_term)
    return estimate


def compute_covariance(body: Body, observations: Observations, estimate: Estimate, prior: Prior) -> np.ndarray:
    """Return the posterior covariance of the parameter vector (Laplace approximation). It is 0 for fixed values."""
    contour = Contour(body, observations, estimate)
    tracks = observations.training_tracks.subsample(_MAX_TRACKS)
    track_term = TrackBundle(body, observations, tracks, estimate, FINE_TOLERANCE).build_normal_equations()
    edge_term = contour.build_normal_equations(estimate, FINE_SEARCH_RADII[-1] * contour.tolerance)
    hessian = track_term.hessian + edge_term.hessian
    is_free = _get_free_mask(body, prior)
    free_block = np.ix_(is_free, is_free)
    prior_precision = np.diag(prior.std[is_free] ** -2.0 + 1e-3)
    covariance = np.zeros_like(hessian)
    covariance[free_block] = np.linalg.inv(hessian[free_block] + prior_precision)
    return covariance


def _get_free_mask(body: Body, prior: Prior) -> np.ndarray:
    is_offset_free = prior.fit_root_offsets | ~body.is_root_joint
    return replace(prior, offset_std=prior.offset_std * is_offset_free).std > 0


def _take_step(body: Body, estimate: Estimate, prior: Prior, *terms: NormalEquations) -> Estimate:
    is_free = _get_free_mask(body, prior)
    precision = prior.std[is_free] ** -2.0
    hessian = np.sum([term.hessian for term in terms], 0)[np.ix_(is_free, is_free)]
    gradient = np.sum([term.gradient for term in terms], 0)[is_free]
    gradient += precision * prior.compute_residual(estimate)[is_free]
    damping = np.full(len(is_free), _DAMPING)
    damping[[DISTORTION, LAG]] = 1
    step = np.zeros(len(is_free))
    step[is_free] = -np.linalg.solve(hessian + np.diag(precision + damping[is_free]), gradient)
    return estimate.apply_step(step)
