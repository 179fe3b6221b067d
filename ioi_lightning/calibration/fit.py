"""Fits one camera pose to observations: global search, joint hypotheses, refinement and validation.

Example:
    fit = fit_camera(Body(embodiment, joints.mean(0)), gather([Clip(frames, joints)]))
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.candidates import CalibrationProblem, Candidate, rank_candidates
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.identifiability import Undecided, decide_joints
from ioi_lightning.calibration.joint_hypotheses import (
    JointHypothesis,
    compute_displacement,
    estimate_lag,
    list_joint_hypotheses,
)
from ioi_lightning.calibration.parameters import Estimate, Prior
from ioi_lightning.calibration.priors import build_camera_prior
from ioi_lightning.calibration.refinement import detect_focal_mismatch, finalize_candidate, select_distortion_model
from ioi_lightning.calibration.validation import (
    MOTION_HINT,
    SEARCH_HINT,
    ValidationReport,
    explain_insufficient_tracks,
    validate_fit,
)
from ioi_lightning.errors import InputError
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.runtime.progress import track_progress

_REPLACEMENT_RATIO = 1.04
"""A hypothesis replaces the best candidate if its score is higher by this factor."""
_SHORTLIST_RATIO = 0.85
"""A candidate is still considered if it has this fraction of the best score."""
_MIN_SCORE = 0.05
_LOCAL_SEARCH_SCORE = 0.2
"""From this score on, the camera is accurate enough to test signs locally. A root joint's sign mirrors the scene."""
_MIN_SEARCH_DISPLACEMENT = 0.03
_MAX_ROUNDS = 4
_MAX_INITIAL_REFINEMENTS = 3
_MAX_REFINEMENTS_PER_ROUND = 7


class RefusedError(InputError):
    """No camera is consistent with the video. The message gives the cause.

    Args:
        hint: What to try next.
        estimate: The best fit, if the search found one.
    """

    def __init__(self, message: str, hint: str = "", estimate: Estimate | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.estimate = estimate


class Fit(NamedTuple):
    """An estimate that passed validation."""

    estimate: Estimate
    """Its camera has the working size, ``Observations.size``."""
    prior: Prior
    report: ValidationReport
    undecided: Undecided
    """The joint parameters that keep their initial values."""


def fit_camera(body: Body, observations: Observations, prior: Prior | None = None, search_signs: bool = True) -> Fit:
    """Estimate a fixed camera, and the robot parameters that ``prior`` leaves free.

    Args:
        body: The robot.
        observations: The result of ``gather``.
        prior: By default only the camera is free, and the recorded joint values are taken as true.
        search_signs: Whether joints with a free offset may also be reversed, or rotated by multiples of 90 degrees.

    Raises:
        RefusedError: If no estimate passes validation.
    """
    if reason := explain_insufficient_tracks(observations):
        raise RefusedError(reason, MOTION_HINT)
    problem = CalibrationProblem(body, observations)
    prior = prior or build_camera_prior(body, observations.size)
    initial_correction = prior.correction
    hypotheses: list[JointHypothesis] = []
    if search_signs:
        for joint in np.flatnonzero(prior.offset_std > 0).tolist():
            joint_hypotheses = list_joint_hypotheses(body, observations, prior, joint)
            prior = joint_hypotheses[0].apply_to_prior(prior)
            hypotheses += joint_hypotheses

    candidates = _search_signs(problem, _find_initial_candidates(problem, prior), hypotheses)
    if not candidates:
        raise RefusedError(
            "the joints hardly move, or the keypoints coincide" if observations.keypoints else "the joints hardly move",
            MOTION_HINT,
        )
    if candidates[0].score < _MIN_SCORE:
        reason = "no camera pose makes the robot's motion match the motion in the video"
        raise RefusedError(reason, SEARCH_HINT, candidates[0].estimate)
    min_score = _SHORTLIST_RATIO * candidates[0].score
    shortlist = [candidate for candidate in candidates[:_MAX_INITIAL_REFINEMENTS] if candidate.score >= min_score]
    best, *alternatives = rank_candidates(problem.refine_all(shortlist))
    best, *joint_alternatives = _search_hypotheses_locally(problem, select_distortion_model(problem, best), hypotheses)
    if not prior.focal_std and (ratio := detect_focal_mismatch(problem, best)):
        reason = f"the estimated focal length is about {ratio:.1f} times that of the given intrinsics"
        raise RefusedError(reason, "Scale --intrinsics to the recorded frame size, or omit them.", best.estimate)
    alternatives += joint_alternatives
    decided, undecided = decide_joints(problem, best, alternatives, initial_correction, hypotheses)
    return _build_validated_fit(problem, finalize_candidate(problem, decided), best, alternatives, undecided)


def refit_camera(body: Body, observations: Observations, estimate: Estimate, prior: Prior) -> Fit:
    """Refine the camera of ``estimate``, starting with the robot at the prior mean. Raises as ``fit_camera`` does."""
    problem = CalibrationProblem(body, observations)
    refined = problem.refine(replace(estimate, correction=prior.correction), prior)
    undecided = Undecided.for_all_joints(len(body.pivot))
    return _build_validated_fit(problem, finalize_candidate(problem, refined), refined, [], undecided)


def _build_validated_fit(
    problem: CalibrationProblem, final: Candidate, best: Candidate, alternatives: list[Candidate], undecided: Undecided
) -> Fit:
    report = validate_fit(problem, final, best, alternatives)
    if report.rejection_reason:
        raise RefusedError(report.rejection_reason, report.hint, final.estimate)
    return Fit(final.estimate, final.prior, report, undecided)


def _map_with_progress[T, R](function: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """Apply ``function`` in parallel. Fits without hypotheses run on worker threads, and must report no progress."""
    return list(track_progress(parallel_map(function, items), label, len(items))) if items else []


def _find_initial_candidates(problem: CalibrationProblem, prior: Prior) -> list[Candidate]:
    candidates = problem.search(prior, 5)
    if prior.lag_std:
        lag = estimate_lag(problem.body, problem.observations, prior.correction)
        if abs(lag - prior.correction.lag) > 1:
            lagged_prior = replace(prior, correction=prior.correction._replace(lag=lag))
            candidates = rank_candidates(candidates + problem.search(lagged_prior, 5))
    if candidates and prior.base_std.any():
        min_score = _REPLACEMENT_RATIO * candidates[0].score
        per_arm = problem.search_per_arm(candidates[0].prior)
        candidates = [candidate for candidate in per_arm if candidate.score > min_score] + candidates
    return candidates


def _search_signs(
    problem: CalibrationProblem, candidates: list[Candidate], hypotheses: list[JointHypothesis]
) -> list[Candidate]:
    """Greedily reverse the signs that move much of the robot. Each implies another camera, so needs a global search."""
    if not candidates:
        return []
    hypotheses = [hypothesis for hypothesis in hypotheses if not hypothesis.is_rotated]
    for _ in range(_MAX_ROUNDS):
        best = candidates[0]
        reversals = [hypothesis for hypothesis in hypotheses if _needs_global_search(problem, best, hypothesis)]
        priors = [hypothesis.apply_to_prior(best.prior) for hypothesis in reversals]
        results = _map_with_progress(partial(problem.search, max_count=1), priors, "testing reversed joints")
        tested = {hypothesis: result[0] for hypothesis, result in zip(reversals, results) if result}
        improvements = [candidate for candidate in tested.values() if candidate.score > _REPLACEMENT_RATIO * best.score]
        if not improvements:
            # The reversals remain as penalized alternatives, so that the edge score can still select one.
            penalized = [
                candidate._replace(motion_score=candidate.motion_score / _REPLACEMENT_RATIO)
                for candidate in tested.values()
            ]
            return rank_candidates(candidates + penalized)
        improved = rank_candidates(improvements)[0]
        candidates = rank_candidates([improved, *problem.search(improved.prior, 3)])
        hypotheses = [
            hypothesis
            for hypothesis in hypotheses
            if hypothesis not in tested or tested[hypothesis].score > _SHORTLIST_RATIO * best.score
        ]
    return candidates


def _needs_global_search(problem: CalibrationProblem, best: Candidate, hypothesis: JointHypothesis) -> bool:
    correction = best.prior.correction
    if hypothesis.gain * correction.gain[hypothesis.joint] > 0:
        return False
    if best.score >= _LOCAL_SEARCH_SCORE and not problem.body.is_root_joint[hypothesis.joint]:
        return False
    return compute_displacement(problem.body, problem.observations, correction, hypothesis) > _MIN_SEARCH_DISPLACEMENT


def _search_hypotheses_locally(
    problem: CalibrationProblem, best: Candidate, hypotheses: list[JointHypothesis]
) -> list[Candidate]:
    """Greedily apply ``hypotheses``, starting from the camera of ``best``. Return the best, then its alternatives.

    Hypotheses for distal joints hardly affect the tracks, so the shortlist is compared after refinement on edges.
    """
    replaced: list[Candidate] = []
    for _ in range(_MAX_ROUNDS):
        hypotheses = [hypothesis for hypothesis in hypotheses if not hypothesis.is_applied(best.prior.correction)]
        fits = _map_with_progress(partial(_fit_hypothesis, problem, best), hypotheses, "testing joint offsets")
        coarse = dict(zip(hypotheses, fits))
        min_score = _SHORTLIST_RATIO * best.motion_score
        shortlist = [hypothesis for hypothesis in hypotheses if coarse[hypothesis].score > min_score]
        shortlist.sort(key=lambda hypothesis: -coarse[hypothesis].score)
        to_refine = [coarse[hypothesis] for hypothesis in shortlist[:_MAX_REFINEMENTS_PER_ROUND]]
        refined = dict(zip(shortlist, problem.refine_all(to_refine)))
        ranked = rank_candidates(refined.values())
        if not ranked or ranked[0].score < _REPLACEMENT_RATIO * best.score:
            return [best, *ranked, *replaced]
        # Other joints' hypotheses may combine with the winner. Those of its own joint that were refined are settled.
        winner = next(hypothesis for hypothesis in refined if refined[hypothesis] is ranked[0])
        settled = [hypothesis for hypothesis in refined if hypothesis.joint == winner.joint]
        hypotheses = [hypothesis for hypothesis in shortlist if hypothesis not in settled]
        replaced += [best, *(refined[hypothesis] for hypothesis in settled if hypothesis != winner)]
        best = ranked[0]
    return [best, *replaced]


def _fit_hypothesis(problem: CalibrationProblem, best: Candidate, hypothesis: JointHypothesis) -> Candidate:
    estimate = replace(best.estimate, correction=hypothesis.apply(best.estimate.correction))
    return problem.fit_tracks(estimate, hypothesis.apply_to_prior(best.prior), step_count=6)
