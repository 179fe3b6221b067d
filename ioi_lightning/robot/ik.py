"""Inverse kinematics along a trajectory, q_k = IK(pose_k, q_(k-1)), by damped least squares with joint limits."""

from typing import NamedTuple

import numpy as np
from numba import njit

from ioi_lightning.errors import InputError
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import pose_to_matrix

_ROTATION_WEIGHT = 0.1
"""The weight of the rotation error relative to the position error, in metres per radian."""
_TOLERANCE = 1e-6
_MAX_ITERATIONS = 200
_MAX_RESTARTS = 64


class IKSolution(NamedTuple):
    """A joint trajectory and its residuals."""

    joints: np.ndarray
    """(T, J), in the order of ``KinematicChain.joint_names``."""
    position_error: np.ndarray
    """(T,) in metres."""
    rotation_error: np.ndarray
    """(T,) in radians."""


class KinematicChain:
    """The J movable joints between the root of ``robot`` and ``link``.

    Args:
        held_joints: Constant values for the joints that the solver must not move.
    """

    def __init__(self, robot: Robot, link: str, held_joints: dict[str, float] | None = None) -> None:
        held_joints = held_joints or {}
        joints = []
        origins = []
        fixed_transform = np.eye(4)  # Accumulated since the last movable joint.
        for joint in robot.description.get_joint_path(link):
            fixed_transform = fixed_transform @ pose_to_matrix(joint.origin)
            if joint.leader is not None:
                raise InputError(
                    f"Link '{link}' is a descendant of the mimic joint '{joint.name}'. Select a link nearer the root."
                )
            if joint.name in held_joints:
                is_prismatic = joint.kind == "prismatic"
                motion = _compute_joint_transform(np.array(joint.axis), is_prismatic, held_joints[joint.name])
                fixed_transform = fixed_transform @ motion
            elif joint.kind != "fixed":
                joints.append(joint)
                origins.append(fixed_transform)
                fixed_transform = np.eye(4)
        if not joints:
            raise InputError(f"No joint moves link '{link}'. Specify the end effector's link.")
        self.joint_names = [joint.name for joint in joints]
        self.limits = np.array([(joint.lower, joint.upper) for joint in joints])
        self._origins = np.array([*origins, fixed_transform])
        self._axes = np.array([joint.axis for joint in joints])
        self._is_prismatic = np.array([joint.kind == "prismatic" for joint in joints])

    def solve_ik(self, root_from_target: np.ndarray, initial_joints: np.ndarray | None = None) -> IKSolution:
        """Solve for the poses ``root_from_target`` (T, 4, 4), warm-starting each from the previous solution.

        Random restarts apply only to the first pose, because later ones would make the trajectory discontinuous.

        Args:
            initial_joints: (J,) initial guess for the first pose. The default is the centre of each joint's range.
        """
        targets = np.ascontiguousarray(root_from_target, float)
        bounds = np.where(np.isfinite(self.limits), self.limits, (-np.pi, np.pi))
        initial = bounds.mean(1) if initial_joints is None else np.array(initial_joints, float)
        best = self._solve_from(targets[:1], initial)
        rng = np.random.default_rng(0)
        for scale in np.linspace(0.05, 0.5, _MAX_RESTARTS):
            if _get_first_error(best) < 100 * _TOLERANCE:
                break
            guess = initial + scale * np.ptp(bounds, axis=1) * rng.uniform(-1, 1, len(initial))
            best = min(best, self._solve_from(targets[:1], guess), key=_get_first_error)
        return self._solve_from(targets, best.joints[0])

    def _solve_from(self, targets: np.ndarray, initial: np.ndarray) -> IKSolution:
        q = np.clip(initial, *self.limits.T)
        return IKSolution(*_solve_trajectory(self._origins, self._axes, self._is_prismatic, self.limits, targets, q))


def _get_first_error(solution: IKSolution) -> float:
    return float(solution.position_error[0] + _ROTATION_WEIGHT * solution.rotation_error[0])


@njit(cache=True, nogil=True)
def _compute_joint_transform(axis: np.ndarray, is_prismatic: bool, value: float) -> np.ndarray:
    """Return the (4, 4) translation along ``axis``, or the rotation about it by Rodrigues' formula."""
    transform = np.eye(4)
    if is_prismatic:
        for i in range(3):
            transform[i, 3] = axis[i] * value
        return transform
    cos = np.cos(value)
    sin = np.sin(value)
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        transform[i, i] = cos + (1 - cos) * axis[i] ** 2
        transform[i, j] = (1 - cos) * axis[i] * axis[j] - sin * axis[k]
        transform[j, i] = (1 - cos) * axis[i] * axis[j] + sin * axis[k]
    return transform


@njit(cache=True, nogil=True)
def _compute_error_and_jacobian(
    origins: np.ndarray, axes: np.ndarray, is_prismatic: np.ndarray, q: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error twist (6,) from the tip to ``target``, and the transposed geometric Jacobian (J, 6).

    The rotational components of both are scaled by ``_ROTATION_WEIGHT``.
    """
    frames = [origins[0]]
    for n in range(len(q)):
        frames.append(frames[n] @ _compute_joint_transform(axes[n], is_prismatic[n], q[n]) @ origins[n + 1])
    tip = frames[-1]
    jacobian = np.zeros((len(q), 6))
    error = np.zeros(6)
    for n in range(len(q)):
        frame = frames[n]
        axis = [frame[i, 0] * axes[n, 0] + frame[i, 1] * axes[n, 1] + frame[i, 2] * axes[n, 2] for i in range(3)]
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            if is_prismatic[n]:
                jacobian[n, i] = axis[i]
            else:
                jacobian[n, i] = axis[j] * (tip[k, 3] - frame[k, 3]) - axis[k] * (tip[j, 3] - frame[j, 3])
                jacobian[n, 3 + i] = axis[i] * _ROTATION_WEIGHT
    # The SO(3) logarithm of R_target R_tip^T, from its skew-symmetric part and its trace.
    cos = -0.5
    for i in range(3):
        j, k = (i + 1) % 3, (i + 2) % 3
        error[i] = target[i, 3] - tip[i, 3]
        for column in range(3):
            error[3 + i] += (tip[j, column] * target[k, column] - tip[k, column] * target[j, column]) / 2
            cos += tip[i, column] * target[i, column] / 2
    sin = np.sqrt(error[3] ** 2 + error[4] ** 2 + error[5] ** 2)
    if sin < 1e-12:  # The angle is 0 or pi, and pi must not be reported as converged.
        error[3] = np.arctan2(0.0, cos) * _ROTATION_WEIGHT
    else:
        for i in range(3, 6):
            error[i] *= np.arctan2(sin, cos) / sin * _ROTATION_WEIGHT
    return error, jacobian


@njit(cache=True, nogil=True)
def _compute_damped_step(jacobian: np.ndarray, error: np.ndarray, damping: float) -> np.ndarray:
    """Return J^T (J J^T + damping I)^-1 error, where ``jacobian`` is J^T.

    The system is positive definite, so Gauss-Jordan elimination needs no pivoting.
    """
    system = jacobian.T @ jacobian
    solution = error.copy()
    for i in range(6):
        system[i, i] += damping
    for i in range(6):
        for row in range(6):
            if row != i:
                factor = system[row, i] / system[i, i]
                solution[row] -= factor * solution[i]
                for column in range(6):
                    system[row, column] -= factor * system[i, column]
    for i in range(6):
        solution[i] /= system[i, i]
    return jacobian @ solution


@njit(cache=True, nogil=True)
def _solve_trajectory(
    origins: np.ndarray,
    axes: np.ndarray,
    is_prismatic: np.ndarray,
    limits: np.ndarray,
    targets: np.ndarray,
    q: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of ``IKSolution``. The initial guess ``q`` is modified in place."""
    joints = np.empty((len(targets), len(q)))
    position_error = np.empty(len(targets))
    rotation_error = np.empty(len(targets))
    for frame in range(len(targets)):
        for iteration in range(_MAX_ITERATIONS + 1):
            error, jacobian = _compute_error_and_jacobian(origins, axes, is_prismatic, q, targets[frame])
            squared_error = error @ error
            if squared_error < _TOLERANCE**2 or iteration == _MAX_ITERATIONS:
                break
            # Levenberg-Marquardt damping proportional to the squared error (Sugihara, 2011).
            damping = squared_error / 2 + 1e-6
            step = _compute_damped_step(jacobian, error, damping)
            # Solve again without the joints that the step would move beyond an active limit.
            has_active_limit = False
            for n in range(len(q)):
                if (q[n] <= limits[n, 0] and step[n] < 0) or (q[n] >= limits[n, 1] and step[n] > 0):
                    jacobian[n] = 0.0
                    has_active_limit = True
            if has_active_limit:
                step = _compute_damped_step(jacobian, error, damping)
            for n in range(len(q)):
                q[n] = min(max(q[n] + step[n], limits[n, 0]), limits[n, 1])
        for n in range(len(q)):
            joints[frame, n] = q[n]
        position_error[frame] = np.sqrt(error[:3] @ error[:3])
        rotation_error[frame] = np.sqrt(error[3:] @ error[3:]) / _ROTATION_WEIGHT
    return joints, position_error, rotation_error
