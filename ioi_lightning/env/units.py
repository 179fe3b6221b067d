"""Converts between joint values and the state or action vector that a policy was trained on."""

from typing import NamedTuple

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.backends import EnvBackend
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import load_actions
from ioi_lightning.robot.embodiment import Embodiment


class _JointTransform(NamedTuple):
    """joint = vector[column] * scale + offset, clipped to the joint's limits if ``clamp`` is set."""

    column: int
    scale: float = 1.0
    offset: float = 0.0
    clamp: bool = False


class UnitConverter:
    """An affine map between a policy's vector and the joints in radians and metres.

    The vector concatenates the mapping's signals in their recorded units. A signal that drives several joints, such as
    a gripper's, appears once.

    Args:
        mapping: The name or file of a mapping. Defaults to that of ``backend.data``. If there is none, the vector is
            the joints.
    """

    def __init__(self, backend: EnvBackend, mapping: str | None = None) -> None:
        robot = backend.embodiment.robot
        joint_names = backend.embodiment.joint_names
        self.signal_columns: dict[str, list[int]] = {}
        """Each signal's columns in the vector."""
        if mapping := mapping or _get_default_mapping(backend.data):
            transforms = self._parse_mapping(mapping, backend.embodiment)
        else:
            transforms = [_JointTransform(column) for column in range(len(joint_names))]
        self._columns, self._scale, self._offset, is_clamped = map(np.array, zip(*transforms))
        _, self._first_joint_indices = np.unique(self._columns, return_index=True)
        limits = robot.limits[robot.get_joint_indices(joint_names)].T
        self._bounds = np.where(is_clamped, limits, [[-np.inf], [np.inf]])

    def _parse_mapping(self, mapping: str, embodiment: Embodiment) -> list[_JointTransform]:
        """Fill ``signal_columns``, and return the transform of each joint of ``embodiment``."""
        converter = ActionConverter(embodiment.robot, load_actions(mapping, embodiment.joint_names), {})
        transforms = {}
        column_count = 0
        for action in converter.actions:
            if action.link or action.delta:
                raise InputError(f"{mapping} reads poses or deltas. Pass a mapping of absolute joint values.")
            signal = ",".join(action.read or action.joints)
            if signal not in self.signal_columns:
                self.signal_columns[signal] = list(range(column_count, column_count + len(action.joints)))
                column_count += len(action.joints)
            # The conversion is affine, so its values at 0 and 1 determine it.
            at_zero, at_one = converter.convert_units(action, np.outer([0.0, 1.0], np.ones(len(action.joints))))
            columns = self.signal_columns[signal]
            for name, column, scale, offset in zip(action.joints, columns, at_one - at_zero, at_zero):
                transforms[name] = _JointTransform(column, scale, offset, bool(action.clamp))
        if missing := [name for name in embodiment.joint_names if name not in transforms]:
            raise InputError(f"{mapping} does not drive {format_list(missing)}. Pass the model's own mapping.")
        return [transforms[name] for name in embodiment.joint_names]

    def to_joints(self, vector: np.ndarray) -> np.ndarray:
        """Convert a policy's ``vector`` (..., width) to joints (..., J)."""
        width = len(self._first_joint_indices)
        if vector.shape[-1] != width:
            raise InputError(
                f"The policy returns {vector.shape[-1]} values, but the robot takes {width}. Pass the mapping of the "
                "policy's training data to the adapter."
            )
        return (vector[..., self._columns] * self._scale + self._offset).clip(*self._bounds)

    def from_joints(self, joints: np.ndarray) -> np.ndarray:
        """Convert ``joints`` (..., J) to a policy's vector (..., width). A column comes from its first joint."""
        return ((joints - self._offset) / self._scale)[..., self._first_joint_indices]


def _get_default_mapping(data: DataSettings) -> str | None:
    mappings = {recording.mapping for recording in data.resolve_recordings(data.path)} or {data.mapping}
    if len(mappings) > 1:
        raise InputError("The model's recordings have different mappings. Pass the policy's mapping to the adapter.")
    return mappings.pop()
