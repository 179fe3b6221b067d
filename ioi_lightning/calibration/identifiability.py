"""Tests which of each joint's sign, range and offset the video determines, and resets the others to initial values.

The search keeps the hypothesis with the highest score, even if the margin is noise. Here it must beat its alternatives
significantly. They are built around the fitted joint angle, so that they do not depend on the initial mapping.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.candidates import CalibrationProblem, Candidate
from ioi_lightning.calibration.gauss_newton import FINE_SEARCH_RADII, compute_covariance, optimize_tracks_and_edges
from ioi_lightning.calibration.joint_hypotheses import JointHypothesis
from ioi_lightning.calibration.parameters import Estimate, Prior, RobotCorrection, split_robot_parameters
from ioi_lightning.calibration.significance import BlockScores, compute_block_scores, is_significantly_better
from ioi_lightning.robot.grippers import is_gripper_joint
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.runtime.progress import track_progress

_GRIPPER_RANGE_FACTORS = (1.0, 2.0, 4.0)
"""Initial values for a gripper's range. One local fit does not converge to a factor of more than about 1.5."""
_REFIT_SEARCH_RADII = (2.8, 1.7, 1.2)
_MIN_SCORE_RATIO = 0.6
"""A reversed joint with less than this fraction of the best score is rejected without a refit."""
_COMPETING_SCORE_RATIO = 0.9
_MAX_STD_RATIO = 0.3
"""A value is undecided if its posterior standard deviation exceeds this fraction of the prior's."""


class Undecided(NamedTuple):
    """(J,) masks of the values that a fit did not determine, including those that it was not allowed to change."""

    sign: np.ndarray
    range: np.ndarray
    offset: np.ndarray

    @classmethod
    def for_all_joints(cls, joint_count: int) -> Undecided:
        """Return masks in which every value is undecided."""
        return cls(*np.ones((3, joint_count), bool))

    def intersect(self, other: Undecided) -> Undecided:
        """Return the values that are undecided in both ``self`` and ``other``."""
        return Undecided(self.sign & other.sign, self.range & other.range, self.offset & other.offset)


class _ScoredEstimate(NamedTuple):
    estimate: Estimate
    scores: BlockScores


def decide_joints(
    problem: CalibrationProblem,
    best: Candidate,
    alternatives: Sequence[Candidate],
    initial: RobotCorrection,
    hypotheses: Sequence[JointHypothesis],
) -> tuple[Candidate, Undecided]:
    """Return ``best`` with its undecided values reset and fixed, and the masks of those values.

    Args:
        alternatives: The other refined candidates of the search.
        initial: The correction from which the fit started.
        hypotheses: From ``list_joint_hypotheses``. They replace an initial offset that violates the joint limits.
    """
    body = problem.body
    undecided = Undecided.for_all_joints(len(initial.gain))
    joints = np.flatnonzero(best.prior.offset_std > 0).tolist()
    if not joints:
        return best, undecided
    min_score = _COMPETING_SCORE_RATIO * best.score
    competitors = [candidate.estimate for candidate in alternatives if candidate.score > min_score]
    prior = best.prior
    estimate = optimize_tracks_and_edges(body, problem.observations, best.estimate, prior, FINE_SEARCH_RADII)
    current = _score_estimate(problem, estimate)
    # Distal joints come first: a wrong gripper adds noise to the tests of the joints that carry it.
    joints.sort(key=lambda joint: body.is_driven_by[:, joint].sum())
    for joint in track_progress(joints, "deciding joints", len(joints)):
        current, is_sign_decided = _test_sign(problem, current, prior, joint)
        sign = _get_sign(current.estimate, joint)
        reversed_competitors = [estimate for estimate in competitors if _get_sign(estimate, joint) != sign]
        undecided.sign[joint] = not (is_sign_decided and _is_better_than_all(problem, current, reversed_competitors))
        other_offsets = _list_other_offsets(current.estimate, alternatives, prior, joint)
        undecided.offset[joint] = not _is_better_than_all(problem, current, other_offsets)
        undecided.range[joint] = undecided.sign[joint] or not _is_range_decided(problem, current, prior, joint, initial)
    prior = replace(prior, correction=prior.correction._replace(gain=current.estimate.correction.gain))
    variance = np.diag(compute_covariance(body, problem.observations, current.estimate, prior))
    offset_std, gain_std, _ = split_robot_parameters(np.sqrt(variance), len(initial.gain))
    undecided.offset[:] |= offset_std > _MAX_STD_RATIO * prior.offset_std
    # The camera pose absorbs a root joint's offset, which ``finalize_candidate`` tests if the sign is known.
    undecided.offset[:] = np.where(body.is_root_joint, undecided.sign, undecided.offset)
    undecided.range[:] |= gain_std > np.maximum(_MAX_STD_RATIO * prior.gain_std, 0.1)
    estimate, prior = _reset_undecided(current.estimate, prior, undecided, initial, hypotheses)
    return problem.refine(estimate, prior, _REFIT_SEARCH_RADII), undecided


def _score_estimate(problem: CalibrationProblem, estimate: Estimate) -> _ScoredEstimate:
    return _ScoredEstimate(estimate, compute_block_scores(problem, estimate))


def _get_sign(estimate: Estimate, joint: int) -> float:
    return float(np.sign(estimate.correction.gain[joint]))


def _is_better_than_all(problem: CalibrationProblem, best: _ScoredEstimate, others: Sequence[Estimate]) -> bool:
    return all(is_significantly_better(best.scores, compute_block_scores(problem, other)) for other in others)


def _replace_joint(estimate: Estimate, joint: int, gain: float, offset: float | None = None) -> Estimate:
    correction = estimate.correction
    offset = correction.offset[joint] if offset is None else offset
    return replace(estimate, correction=JointHypothesis(joint, gain, offset).apply(correction))


def _refit_joint(
    problem: CalibrationProblem, start: Estimate, prior: Prior, joint: int, fit_range: bool = True
) -> _ScoredEstimate:
    """Fit ``joint`` and the camera pose from ``start``, with all other values fixed."""
    is_fixed = np.ones(len(prior.std), bool)
    is_offset_fixed, is_gain_fixed, _ = split_robot_parameters(is_fixed, len(prior.offset_std))
    is_offset_fixed[joint] = False
    is_gain_fixed[joint] = not fit_range
    joint_prior = replace(prior, correction=start.correction).fix_parameters(is_fixed)
    estimate = optimize_tracks_and_edges(problem.body, problem.observations, start, joint_prior, _REFIT_SEARCH_RADII)
    return _score_estimate(problem, estimate)


def _list_initial_ranges(problem: CalibrationProblem, estimate: Estimate, prior: Prior, joint: int) -> list[float]:
    """Return the fitted range factor and, for a gripper, the others that fit between its limits."""
    fitted_factor = abs(float(estimate.correction.gain[joint]))
    embodiment = problem.body.embodiment
    name = embodiment.joint_names[joint]
    if not (prior.gain_std[joint] and is_gripper_joint(name)):
        return [fitted_factor]
    limits = embodiment.robot.joints[name]
    recorded_range = np.ptp(problem.observations.joints[:, joint])
    factors = [factor for factor in _GRIPPER_RANGE_FACTORS if factor * recorded_range <= limits.upper - limits.lower]
    return [fitted_factor, *(factor for factor in factors if abs(np.log(factor / fitted_factor)) > 0.2)]


def _test_sign(
    problem: CalibrationProblem, current: _ScoredEstimate, prior: Prior, joint: int
) -> tuple[_ScoredEstimate, bool]:
    """Fit ``joint`` with both signs. Return the better fit, and whether the difference is significant."""
    estimate = current.estimate
    factors = _list_initial_ranges(problem, estimate, prior, joint)
    mirrored = _score_estimate(problem, _replace_joint(estimate, joint, -estimate.correction.gain[joint]))
    if len(factors) == 1 and mirrored.scores.total < _MIN_SCORE_RATIO * current.scores.total:
        return current, True
    fits = []
    for sign in (1, -1):
        starts = [_replace_joint(estimate, joint, sign * factor) for factor in factors]
        refits = parallel_map(lambda start: _refit_joint(problem, start, prior, joint), starts)
        fits.append(max(refits, key=lambda fit: fit.scores.total))
    worse, better = sorted(fits, key=lambda fit: fit.scores.total)
    return better, is_significantly_better(better.scores, worse.scores)


def _list_other_offsets(
    estimate: Estimate, alternatives: Sequence[Candidate], prior: Prior, joint: int
) -> list[Estimate]:
    """Return ``estimate`` with each offset of ``joint`` in ``alternatives`` that is a standard deviation away."""
    offsets = [estimate.correction.offset[joint]]
    for candidate in alternatives:
        offset = candidate.estimate.correction.offset[joint]
        if np.abs(offset - np.array(offsets)).min() > prior.offset_std[joint]:
            offsets.append(offset)
    return [_replace_joint(estimate, joint, estimate.correction.gain[joint], offset) for offset in offsets[1:]]


def _is_range_decided(
    problem: CalibrationProblem, current: _ScoredEstimate, prior: Prior, joint: int, initial: RobotCorrection
) -> bool:
    """Return whether the fitted range equals the initial one within tolerance, or is significantly better."""
    initial_gain = _get_sign(current.estimate, joint) * abs(initial.gain[joint])
    log_ratio = np.log(current.estimate.correction.gain[joint] / initial_gain)
    if abs(log_ratio) <= _MAX_STD_RATIO * prior.gain_std[joint]:
        return True
    start = _replace_joint(current.estimate, joint, initial_gain)
    return is_significantly_better(current.scores, _refit_joint(problem, start, prior, joint, fit_range=False).scores)


def _reset_undecided(
    estimate: Estimate,
    prior: Prior,
    undecided: Undecided,
    initial: RobotCorrection,
    hypotheses: Sequence[JointHypothesis],
) -> tuple[Estimate, Prior]:
    fitted = estimate.correction
    signs = np.sign(np.where(undecided.sign, initial.gain, fitted.gain))
    gain = signs * np.abs(np.where(undecided.range, initial.gain, fitted.gain))
    is_near_initial = np.abs(np.log(np.abs(gain / initial.gain))) <= _MAX_STD_RATIO * prior.gain_std
    gain = np.where(is_near_initial, signs * np.abs(initial.gain), gain)
    default_offset = initial.offset.copy()
    for hypothesis in reversed(hypotheses):  # the most likely one is assigned last
        if hypothesis.gain == signs[hypothesis.joint]:
            default_offset[hypothesis.joint] = hypothesis.offset

    def reset(correction: RobotCorrection) -> RobotCorrection:
        return correction._replace(gain=gain, offset=np.where(undecided.offset, default_offset, correction.offset))

    prior = replace(
        prior,
        correction=reset(prior.correction),
        offset_std=prior.offset_std * ~undecided.offset,
        gain_std=prior.gain_std * ~(undecided.range | is_near_initial),
    )
    return replace(estimate, correction=reset(fitted)), prior
