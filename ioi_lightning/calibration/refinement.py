"""Model selection at the end of a fit: frees the parameters that the video supports, and fixes the others."""

from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from ioi_lightning.calibration.candidates import CalibrationProblem, Candidate
from ioi_lightning.calibration.contour import Contour
from ioi_lightning.calibration.gauss_newton import FINE_SEARCH_RADII, compute_covariance
from ioi_lightning.calibration.parameters import (
    ASPECT,
    LAG,
    POSE,
    Estimate,
    Prior,
    build_transform,
    split_robot_parameters,
)
from ioi_lightning.calibration.priors import ASPECT_STD, FOCAL_STD
from ioi_lightning.render.camera import Camera

_DISTORTION_STD = 0.3
_MIN_ROOT_OFFSET = np.radians(4)
"""A base is nearly rotationally symmetric, so a smaller change of a root joint's offset is not reliable."""


def select_distortion_model(problem: CalibrationProblem, pinhole: Candidate) -> Candidate:
    """Return a fit with radial distortion if it is clearly better than ``pinhole``, which has less variance."""
    prior = replace(pinhole.prior, distortion_std=_DISTORTION_STD)
    distorted = problem.refine(problem.fit_tracks(pinhole.estimate, prior, step_count=10).estimate, prior)
    is_better = distorted.motion_score > 1.03 * pinhole.motion_score and distorted.score > 1.1 * pinhole.score
    return distorted if is_better and distorted.estimate.distortion > 0.1 else pinhole


def detect_focal_mismatch(problem: CalibrationProblem, best: Candidate) -> float | None:
    """Return the ratio of the estimated focal length to the fixed one of ``best``, if the latter is clearly wrong.

    The camera's distance compensates for most of a wrong focal length, so validation alone would accept it.
    """
    prior = replace(best.prior, focal_std=FOCAL_STD, aspect_std=ASPECT_STD)
    freed = problem.refine(problem.fit_tracks(best.estimate, prior).estimate, prior)
    ratio = float(freed.estimate.camera.focal_length[0] / best.estimate.camera.focal_length[0])
    return ratio if abs(np.log(ratio)) > 0.1 and freed.score > 1.1 * best.score else None


def finalize_candidate(problem: CalibrationProblem, best: Candidate) -> Candidate:
    """Refine ``best``, decide the root joints' offsets, and fix the parameters that are close to nominal values."""
    best = _fit_root_offsets(problem, problem.refine(best.estimate, best.prior, FINE_SEARCH_RADII))
    estimate, prior = _snap_to_nominal(problem, best)
    if (prior.std == best.prior.std).all():
        return best
    return problem.refine(estimate, prior, FINE_SEARCH_RADII)


def _fit_root_offsets(problem: CalibrationProblem, best: Candidate) -> Candidate:
    """Fit the root joints' offsets if the base is clearly visible. Otherwise they are confounded with the camera."""
    body = problem.body
    is_free_root = body.is_root_joint & (best.prior.offset_std > 0)
    if not is_free_root.any():
        return best
    freed = problem.refine(best.estimate, replace(best.prior, fit_root_offsets=True), (4.5, 3.5, 2.8, 1.7, 1.2))
    contour = Contour(body, problem.observations, freed.estimate)
    base_inlier_ratio = contour.compute_agreement(freed.estimate, ~body.is_moving_link).inlier_ratio
    offset_change = np.abs(freed.estimate.correction.offset - best.estimate.correction.offset)[is_free_root].max()
    if base_inlier_ratio > 0.6 and offset_change > _MIN_ROOT_OFFSET and freed.score > 0.97 * best.score:
        return problem.refine(freed.estimate, freed.prior, (2.8, 1.7, 1.7, 1.2, 1.2))
    return best._replace(prior=replace(best.prior, offset_std=best.prior.offset_std * ~is_free_root))


def _snap_to_nominal(problem: CalibrationProblem, best: Candidate) -> tuple[Estimate, Prior]:
    """Fix each parameter that is within two standard errors of its nominal value: the prior mean, or an integer lag."""
    estimate = best.estimate
    nominal = best.prior.correction._replace(lag=float(round(estimate.correction.lag)))
    prior = replace(best.prior, correction=nominal)
    covariance = compute_covariance(problem.body, problem.observations, estimate, best.prior)
    residual = prior.compute_residual(estimate)
    negligible = np.zeros(len(residual))
    negligible[ASPECT] = 0.02
    negligible[LAG] = 0.15
    _, negligible_gain, _ = split_robot_parameters(negligible, len(prior.offset_std))
    negligible_gain[:] = 0.3 * prior.gain_std
    variance = np.diag(covariance)
    threshold = np.maximum(2 * np.sqrt(variance), negligible)
    is_eligible = (np.abs(residual) < threshold) & (variance > 0) & (np.arange(len(residual)) >= ASPECT)

    # Condition the Gaussian on one parameter at a time: two joints may each be uncertain while their sum is not.
    step = np.zeros(len(residual))
    is_fixed = np.zeros(len(residual), bool)
    for index in sorted(np.flatnonzero(is_eligible), key=lambda index: abs(residual[index]) / threshold[index]):
        remaining = residual[index] + step[index]
        if abs(residual[index]) < negligible[index] or remaining**2 < 4 * covariance[index, index]:
            kalman_gain = covariance[index] / covariance[index, index]
            step -= remaining * kalman_gain
            covariance = covariance - np.outer(kalman_gain, covariance[index])
            is_fixed[index] = True
    return estimate.apply_step(step), prior.fix_parameters(is_fixed)


def approximate_pinhole(problem: CalibrationProblem, estimate: Estimate) -> tuple[Camera, float]:
    """Return the pinhole camera that best reproduces the robot's distorted contour, and its RMS error in pixels."""
    camera = estimate.camera
    if not estimate.distortion:
        return camera, 0.0
    world_points = Contour(problem.body, problem.observations, estimate).compute_world_points(estimate)
    target_pixels = estimate.project(world_points)

    def build_camera(values: np.ndarray) -> Camera:
        camera_from_world = build_transform(values[POSE]) @ camera.camera_from_world
        return Camera.from_parameters(values[6:], camera_from_world, camera.size, camera.near)

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        return (build_camera(values).project(world_points) - target_pixels).ravel()

    result = least_squares(compute_residuals, [*np.zeros(6), *camera.parameters], x_scale="jac")
    return build_camera(result.x), float(np.sqrt(2 * np.mean(result.fun**2)))
