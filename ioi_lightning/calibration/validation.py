"""Acceptance tests for a fit. Each detects a different failure mode, and a fit must pass all of them."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.bundle_adjustment import TrackBundle
from ioi_lightning.calibration.candidates import CalibrationProblem, Candidate
from ioi_lightning.calibration.contour import CHANCE_INLIER_RATIO, Contour
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.gauss_newton import FINE_TOLERANCE, compute_covariance
from ioi_lightning.calibration.keypoints import compute_keypoint_error
from ioi_lightning.calibration.motion_consistency import compute_static_ratio
from ioi_lightning.calibration.parameters import TRANSLATION, Estimate
from ioi_lightning.render.camera import Camera

MIN_TRACKS = 20
MIN_TRACK_INLIER_RATIO = 0.2
MAX_STATIC_RATIO = 0.2
MIN_EDGE_INLIER_RATIO = ((1.75, 3.5), (0.58, 2 * CHANCE_INLIER_RATIO))
"""Values of ``Contour.tolerance``, and their thresholds. A robot that is small in the image passes more easily."""
MIN_CLIP_SUPPORT_RATIO = 0.35
MAX_ROTATION_STD_DEGREES = 2.0
MAX_TRANSLATION_STD = 0.06
"""As a fraction of ``Body.size``."""
_AMBIGUOUS_SCORE_RATIO = 0.9
_MIN_VISIBLE_CONTOUR_FRACTION = 0.05
_MIN_FRACTION_IN_VIEW = 0.5
"""A rejection mentions each robot arm of which less is in view."""
_MAX_KEYPOINT_ERROR = 0.1
"""As a fraction of the frame's longer side."""

MOTION_HINT = "Add episodes in which several joints move through a wide range in view."
SEARCH_HINT = (
    "Check the robot, the units and the joint order. If they are right, give the end effector's pixel positions in a "
    "few frames with --keypoints."
)
_OUTLINE_HINT = (
    "If the outline is far from the robot, give --keypoints. Otherwise check the mapping and the URDF for the links on "
    "which it is red."
)
_PARTIAL_VIEW_HINT = (
    "Calibrate it together with a camera that shows more, add episodes in which the robot reaches further "
    "into the view, or give --intrinsics."
)


@dataclass(frozen=True)
class ValidationReport:
    """The quality of a fit."""

    held_out_track_count: int
    median_error: float
    """The median reprojection error of the held-out tracks, in recorded pixels."""
    track_inlier_ratio: float
    """The fraction of held-out tracks that the robot explains. Others drifted, or lie on objects and shadows."""
    static_ratio: float
    """The fraction of the moving robot that lies on static texture."""
    edge_inlier_ratio: float
    """The fraction of the contour that lies on image edges, for the worst visible robot arm."""
    rotation_std_degrees: float
    translation_std: float
    """In metres. Neither standard error accounts for errors in the URDF."""
    is_arm_hidden: np.ndarray
    """(arms,) mask of the robot arms that are hardly in view."""
    rejection_reason: str | None
    hint: str = ""
    """What to try after a rejection."""


def explain_insufficient_tracks(observations: Observations) -> str | None:
    """Return why ``observations`` has too few tracks for a fit, or None if it has enough."""
    if len(observations.held_out_tracks) >= MIN_TRACKS and len(observations.training_tracks) >= MIN_TRACKS:
        return None
    return f"too little motion is in view: {len(observations.tracks)} feature tracks, of about {4 * MIN_TRACKS} needed"


def validate_fit(
    problem: CalibrationProblem, final: Candidate, best: Candidate, alternatives: list[Candidate]
) -> ValidationReport:
    """Run the acceptance tests on ``final``.

    Args:
        best: The candidate from which ``final`` was derived. Its score is comparable with those of ``alternatives``.
    """
    body = problem.body
    observations = problem.observations
    estimate = final.estimate
    bundle = TrackBundle(body, observations, observations.held_out_tracks.subsample(1000), estimate, FINE_TOLERANCE)
    track_inlier_ratio = float((bundle.support > 0.3).mean())
    static_ratio = compute_static_ratio(body, observations, estimate)

    contour = Contour(body, observations, estimate)
    point_counts = np.array([arm.is_moving_link[contour.links].sum() for arm in body.arms])
    is_arm_hidden = point_counts / max(len(contour), 1) < _MIN_VISIBLE_CONTOUR_FRACTION
    visible_arms = [arm for arm, is_hidden in zip(body.arms, is_arm_hidden) if not is_hidden]
    agreements = [contour.compute_agreement(estimate, arm.is_moving_link) for arm in visible_arms]
    edge_inlier_ratio = min((agreement.inlier_ratio for agreement in agreements), default=0.0)

    # The prior of ``best`` is used, since joints that were later fixed as undecided still add uncertainty.
    variance = np.diag(compute_covariance(body, observations, estimate, best.prior))
    rotation_std = float(np.degrees(np.sqrt(variance[:3].sum())))
    translation_std = float(np.sqrt(variance[TRANSLATION].sum()))
    min_score = _AMBIGUOUS_SCORE_RATIO * best.score
    competing_cameras = [candidate.estimate.camera for candidate in alternatives if candidate.score > min_score]

    scale = max(observations.recorded_size) / max(observations.size)
    keypoint_error = compute_keypoint_error(body, observations.keypoints, estimate) if observations.keypoints else 0.0
    reason = None
    hint = SEARCH_HINT
    if track_inlier_ratio < MIN_TRACK_INLIER_RATIO:
        reason = f"the robot explains only {track_inlier_ratio:.0%} of the feature tracks"
    elif static_ratio > MAX_STATIC_RATIO:
        reason = f"{static_ratio:.0%} of the moving robot projects onto static image regions"
    elif keypoint_error > _MAX_KEYPOINT_ERROR * max(observations.size):
        reason = f"the fit is {scale * keypoint_error:.0f} pixels from the keypoints"
        hint = "Check that each keypoint has the right episode, frame and link, and that x precedes y."
    elif edge_inlier_ratio < (min_ratio := np.interp(contour.tolerance, *MIN_EDGE_INLIER_RATIO)):
        worst_arm = (
            visible_arms[np.argmin([agreement.inlier_ratio for agreement in agreements])] if agreements else body
        )
        reason = (
            f"only {edge_inlier_ratio:.0%} of the outline of {_get_arm_name(worst_arm)} lies on edges "
            f"(required: {min_ratio:.0%}, chance: {CHANCE_INLIER_RATIO:.0%})"
        )
        hint = _OUTLINE_HINT
    elif _compute_clip_support_ratio(problem, estimate) < MIN_CLIP_SUPPORT_RATIO:
        reason = "no single camera pose fits all episodes, so the robot may have been moved or re-zeroed between them"
        hint = "Calibrate the episodes before and after the change separately."
    elif rotation_std > MAX_ROTATION_STD_DEGREES or translation_std > MAX_TRANSLATION_STD * body.size:
        reason = (
            f"the robot's motion constrains the camera pose only to {rotation_std:.1f} degrees and "
            f"{100 * translation_std:.0f} cm"
        )
        hint = f"{MOTION_HINT} Known --intrinsics also constrain the pose."
    elif any(_is_distant(camera, best.estimate.camera, body.size) for camera in competing_cameras):
        reason = "two distant camera poses fit the video about equally well"
        hint = "Choose between them with --keypoints."
    if reason and (arms_out_of_view := _list_arms_out_of_view(problem, estimate)):
        hint += f"\nIn this fit, the camera shows only {' and '.join(arms_out_of_view)}. {_PARTIAL_VIEW_HINT}"
    errors = bundle.reprojection_errors
    return ValidationReport(
        held_out_track_count=len(errors),
        median_error=float(np.median(errors)) * scale,
        track_inlier_ratio=track_inlier_ratio,
        static_ratio=static_ratio,
        edge_inlier_ratio=edge_inlier_ratio,
        rotation_std_degrees=rotation_std,
        translation_std=translation_std,
        is_arm_hidden=is_arm_hidden,
        rejection_reason=reason,
        hint=hint if reason else "",
    )


def _list_arms_out_of_view(problem: CalibrationProblem, estimate: Estimate) -> list[str]:
    """Describe the visible fraction of each robot arm that is mostly outside the image."""
    observations = problem.observations
    descriptions = []
    for arm in problem.body.arms:
        posed = PosedBody.from_frames(arm, observations, observations.keyframes.frames, estimate.correction)
        _, is_visible = posed.compute_visibility(estimate)
        if is_visible.mean() < _MIN_FRACTION_IN_VIEW:
            descriptions.append(f"{is_visible.mean():.0%} of {_get_arm_name(arm)}")
    return descriptions


def _get_arm_name(arm: Body) -> str:
    if not arm.base_links:
        return "the robot"
    return f"the robot arm with {arm.embodiment.robot.link_names[arm.is_moving_link.argmax()]}"


def _compute_clip_support_ratio(problem: CalibrationProblem, estimate: Estimate) -> float:
    """Return the ratio of the lowest to the highest mean track support, over the clips with enough tracks."""
    tracks = problem.observations.tracks.subsample(2000)
    support = TrackBundle(problem.body, problem.observations, tracks, estimate, FINE_TOLERANCE).support
    clip_starts = problem.observations.clip_bounds[tracks.frames[:, 0], 0]
    support_by_clip = [support[clip_starts == start] for start in np.unique(clip_starts)]
    means = [values.mean() for values in support_by_clip if len(values) >= 2 * MIN_TRACKS]
    return min(means) / max(means) if means else 1.0


def _is_distant(camera: Camera, other: Camera, robot_size: float) -> bool:
    angle = Rotation.from_matrix(camera.rotation @ other.rotation.T).magnitude()
    return bool(angle > np.radians(15) or np.linalg.norm(camera.position - other.position) > 0.3 * robot_size)
