"""Determines which values of a mapping a calibration may change."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.episodes import MAX_RANGE_RATIO
from ioi_lightning.calibration.evidence import compute_intrinsics_scale, compute_working_size
from ioi_lightning.calibration.parameters import Prior, RobotCorrection
from ioi_lightning.calibration.priors import build_camera_prior, free_bases, free_joints, free_lag
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.recordings.actions import ActionConverter, check_joint_limits
from ioi_lightning.recordings.mapping import Action, Mapping
from ioi_lightning.robot.grippers import is_gripper_joint

PARAMETER_GROUPS = ("joints", "lag", "bases")


class FreeParameters:
    """The robot model of a mapping, and which of its parameters are free.

    Args:
        joints: (T, J) joint values under ``mapping``, from a sample of the episodes.
        keep: What to fix: any of ``PARAMETER_GROUPS``, and glob patterns for joint names.
        intrinsics: fx, fy, cx and cy in recorded pixels, if they are known.

    Raises:
        InputError: If ``keep`` or ``intrinsics`` is invalid, or if the units of ``joints`` are implausible.
    """

    def __init__(
        self,
        mapping: Mapping,
        converter: ActionConverter,
        joints: np.ndarray,
        keep: Sequence[str],
        intrinsics: Sequence[float] | None,
    ) -> None:
        names = converter.embodiment.joint_names
        _check_arguments(names, keep, intrinsics)
        self._keep = keep
        self._intrinsics = intrinsics
        actions = {name: action for action in mapping.actions for name in action.joints}
        is_kept = np.array(["joints" in keep or any(fnmatchcase(name, pattern) for pattern in keep) for name in names])
        self.is_joint_free = np.array([name in actions and _is_correctable(actions[name]) for name in names]) & ~is_kept
        """(J,) mask of the joints whose signs and offsets are fitted."""
        self._is_normalized = np.array([name in actions and _is_normalized(actions[name]) for name in names])
        root_links = _find_movable_arms(mapping, converter)
        self.movable_parts = list(root_links)
        """The indices of the parts of ``mapping.robot`` whose poses are fitted."""
        offsets: dict[str, float] = {}
        for action in mapping.actions:
            offsets.update(zip(action.joints, action.offset * len(action.joints)))  # one offset applies to all joints
        mapping_offsets = np.array([offsets.get(name, 0.0) for name in names])
        self.body = Body(converter.embodiment, joints.mean(0), mapping_offsets, list(root_links.values()))
        self._check_units(joints)

    def _check_units(self, joints: np.ndarray) -> None:
        """Check the limits of the joints that are fixed, or whose values span too much for any offset to correct."""
        embodiment = self.body.embodiment
        joint_ranges = np.ptp(self.body.joint_limits, axis=1)
        is_uncorrectable = ~self.is_joint_free | (np.ptp(joints, axis=0) > MAX_RANGE_RATIO * joint_ranges)
        for index in np.flatnonzero(is_uncorrectable & np.isfinite(joint_ranges)):
            name = embodiment.joint_names[index]
            check_joint_limits(embodiment.robot, [name], joints[:, [index]], "The concatenated episodes")

    def build_prior(self, recorded_size: tuple[int, int], robot_posterior: Prior | None = None) -> Prior:
        """Build the prior for frames of ``recorded_size``. ``robot_posterior`` is the result of earlier cameras."""
        intrinsics = None
        if self._intrinsics is not None:
            intrinsics = np.array(self._intrinsics) * compute_intrinsics_scale(recorded_size)
        prior = build_camera_prior(self.body, compute_working_size(recorded_size), intrinsics)
        if robot_posterior is not None:
            return replace(
                robot_posterior,
                intrinsics=prior.intrinsics,
                focal_std=prior.focal_std,
                aspect_std=prior.aspect_std,
                distortion_std=0.0,
            )
        prior = free_joints(prior, self.body, self.is_joint_free, self._is_normalized)
        if "lag" not in self._keep:
            prior = free_lag(prior)
        if "bases" not in self._keep:
            prior = free_bases(prior, self.body)
        return prior

    def build_robot_prior(self, robot_posterior: Prior | None = None) -> Prior:
        """Build a prior of which only the robot parameters are meaningful."""
        return self.build_prior((1, 1), robot_posterior)

    def clamp_grippers(self, correction: RobotCorrection, joints: np.ndarray) -> RobotCorrection:
        """Adjust ``correction`` so that it maps the grippers' recorded ``joints`` (T, J) to within their limits.

        A fitted range is shortened. Any other range keeps its width and is shifted. Uncorrected grippers are skipped.
        """
        body = self.body
        recorded = np.stack([joints.min(0), joints.max(0)]) - body.pivot  # (min, max) J
        fitted = body.pivot + correction.offset + correction.gain * recorded
        lower, upper = body.joint_limits.T
        # A range that lies entirely beyond a limit would be clipped to a point, so it is shifted back first.
        shift = np.where(fitted.max(0) <= lower, lower - fitted.min(0), 0)
        shift = np.where(fitted.min(0) >= upper, upper - fitted.max(0), shift)
        overshoot = np.maximum(fitted.max(0) - upper, 0) - np.maximum(lower - fitted.min(0), 0)
        is_range_fitted = np.abs(correction.gain) != 1
        clamped = np.where(is_range_fitted, np.clip(fitted + shift, lower, upper), fitted - overshoot)
        is_corrected = (correction.gain != 1) | (correction.offset != 0)
        gain = correction.gain.copy()
        offset = correction.offset.copy()
        for joint in np.flatnonzero(is_corrected & (clamped != fitted).any(0) & (clamped[0] != clamped[1])):
            if is_gripper_joint(body.embodiment.joint_names[joint]):
                gain[joint] = (clamped[1, joint] - clamped[0, joint]) / (recorded[1, joint] - recorded[0, joint])
                offset[joint] = clamped[0, joint] - body.pivot[joint] - gain[joint] * recorded[0, joint]
        return correction._replace(gain=gain, offset=offset)


def _check_arguments(joint_names: Sequence[str], keep: Sequence[str], intrinsics: Sequence[float] | None) -> None:
    for pattern in keep:
        if pattern not in PARAMETER_GROUPS and not any(fnmatchcase(name, pattern) for name in joint_names):
            raise make_unknown_name_error("joint or group to keep", pattern, [*PARAMETER_GROUPS, *joint_names])
    if intrinsics is not None and (len(intrinsics) != 4 or not np.isfinite(intrinsics).all() or min(intrinsics) <= 0):
        raise InputError("The intrinsics must be four positive numbers: fx,fy,cx,cy in recorded pixels.")


def _find_movable_arms(mapping: Mapping, converter: ActionConverter) -> dict[int, str]:
    """Return the root link of each driven robot arm by part index, except the first, which defines the world frame."""
    if any(action.link for action in mapping.actions):
        return {}  # end-effector poses are recorded in the world frame, so they do not depend on the base pose
    robot = converter.robot
    paths = [robot.description.get_joint_path(robot.joints[name].child) for name in converter.embodiment.joint_names]
    driven_roots = {path[0].child for path in paths}
    arms = []
    for index, part in enumerate(mapping.robot):
        if not part.parent and (root := part.prefix + part.load_description().roots[0]) in driven_roots:
            arms.append((index, root))
    return dict(arms[1:])


def _is_correctable(action: Action) -> bool:
    """Deltas have no offset, and clamping has discarded the values beyond the limits."""
    return not (action.exact or action.delta or action.clamp)


def _is_normalized(action: Action) -> bool:
    """Return whether values are fractions of the real joint range, which the URDF's limits only approximate."""
    return action.span is not None and action.onto == "limits"
