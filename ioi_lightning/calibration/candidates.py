"""Scored estimates, and the operations that produce them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.bundle_adjustment import TrackBundle
from ioi_lightning.calibration.contour import Contour
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.gauss_newton import (
    COARSE_SEARCH_RADII,
    FINE_TOLERANCE,
    optimize_tracks,
    optimize_tracks_and_edges,
)
from ioi_lightning.calibration.motion_consistency import compute_static_ratio
from ioi_lightning.calibration.parameters import Estimate, Prior
from ioi_lightning.calibration.pose_search import search_cameras
from ioi_lightning.runtime.parallel import parallel_map

_TRACK_STEPS = 14
_MAX_SCORED_TRACKS = 600


class Candidate(NamedTuple):
    """An estimate, the prior under which it was optimized, and its scores."""

    estimate: Estimate
    prior: Prior
    motion_score: float
    """The tracks' mean support, times the fraction of the moving robot that is not on static texture."""
    edge_score: float = 1.0
    """``EdgeAgreement.inlier_length``. Only refined candidates have it, so they are not comparable with others."""

    @property
    def score(self) -> float:
        """The product of both scores. Higher is better."""
        return self.motion_score * self.edge_score


def rank_candidates(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sort ``candidates`` by descending score."""
    return sorted(candidates, key=lambda candidate: -candidate.score)


@dataclass(frozen=True)
class CalibrationProblem:
    """A robot model and the observations of one camera pose."""

    body: Body
    observations: Observations

    def fit_tracks(self, estimate: Estimate, prior: Prior, step_count: int = _TRACK_STEPS) -> Candidate:
        """Optimize ``estimate`` on the tracks, and score it."""
        estimate = optimize_tracks(self.body, self.observations, estimate, prior, step_count)
        return Candidate(estimate, prior, self._score_motion(estimate))

    def refine(
        self, estimate: Estimate, prior: Prior, search_radii: Sequence[float] = COARSE_SEARCH_RADII
    ) -> Candidate:
        """Optimize ``estimate`` on tracks and edges, and score it on both."""
        estimate = optimize_tracks_and_edges(self.body, self.observations, estimate, prior, search_radii)
        contour = Contour(self.body, self.observations, estimate)
        agreement = contour.compute_agreement(estimate, self.body.is_moving_link)
        return Candidate(estimate, prior, self._score_motion(estimate), agreement.inlier_length)

    def refine_all(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Refine ``candidates`` in parallel, keeping their order."""
        return list(parallel_map(lambda candidate: self.refine(candidate.estimate, candidate.prior), candidates))

    def search(self, prior: Prior, max_count: int) -> list[Candidate]:
        """Return up to ``max_count`` candidates from a global camera search, the best first."""
        estimates = search_cameras(self.body, self.observations, prior, max_count)
        return rank_candidates(parallel_map(lambda estimate: self.fit_tracks(estimate, prior), estimates))

    def search_per_arm(self, prior: Prior) -> list[Candidate]:
        """Search for the camera relative to each robot arm, and derive the base poses from the differences.

        Returns one candidate, or none if an arm's search fails.
        """
        problems = [CalibrationProblem(arm, self.observations) for arm in self.body.arms]
        arm_prior = replace(prior, base_std=0 * prior.base_std)
        candidates_by_arm = [problem.search(arm_prior, 3) for problem in problems]
        if not all(candidates_by_arm):
            return []
        best_arm = int(np.argmax([candidates[0].score for candidates in candidates_by_arm]))
        intrinsics = candidates_by_arm[best_arm][0].estimate.camera.parameters
        arm_prior = replace(arm_prior, intrinsics=intrinsics, focal_std=0, aspect_std=0)
        for index, problem in enumerate(problems):
            if index != best_arm:
                candidates_by_arm[index] = problem.search(arm_prior, 3) or candidates_by_arm[index]

        estimates = [candidates[0].estimate for candidates in candidates_by_arm]
        mean = prior.correction._replace(bases=self._compute_base_poses(estimates, prior))
        # Each arm's offsets differ from the mean in its own estimate only, so the differences can be summed.
        offset = mean.offset + sum(estimate.correction.offset - mean.offset for estimate in estimates)
        merged = replace(estimates[0], correction=mean._replace(offset=offset))
        return [self.fit_tracks(merged, replace(prior, correction=mean))]

    def _compute_base_poses(self, estimates: Sequence[Estimate], prior: Prior) -> np.ndarray:
        """Return the ``RobotCorrection.bases`` under which each arm's camera in ``estimates`` equals the first."""
        body = self.body
        origins = body.forward_kinematics(body.pivot[None], prior.correction)[0, body.base_links, :3, 3]
        world_from_camera = np.linalg.inv(estimates[0].camera.camera_from_world)
        bases = []
        for estimate, origin, pose_vector in zip(estimates[1:], origins, prior.correction.bases):
            transform = world_from_camera @ estimate.camera.camera_from_world
            rotation = Rotation.from_matrix(transform[:3, :3]) * Rotation.from_rotvec(pose_vector[:3])
            translation = pose_vector[3:] + transform[:3, :3] @ origin + transform[:3, 3] - origin
            bases.append([*rotation.as_rotvec(), *translation])
        return np.array(bases)

    def _score_motion(self, estimate: Estimate) -> float:
        tracks = self.observations.training_tracks.subsample(_MAX_SCORED_TRACKS)
        bundle = TrackBundle(self.body, self.observations, tracks, estimate, FINE_TOLERANCE)
        return float(bundle.support.mean()) * (1 - compute_static_ratio(self.body, self.observations, estimate))
