import numpy as np
import pytest

from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.parameters import RobotCorrection
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import load_mapping

GRIPPER = 5
IDENTITY = RobotCorrection.identity(6, 0)


def make_parameters(gripper_start, gripper_end):
    """Return the parameters of an SO-101, three rows of its joints, and its gripper's lower limit."""
    mapping = load_mapping("so101_older")
    converter = ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)
    joints = np.linspace([-1, 0, 0, 0, 0, gripper_start], [1, 0.5, 0.5, 0.5, 0.5, gripper_end], 3)
    return FreeParameters(mapping, converter, joints, (), None), joints, converter.robot.joints["gripper"].lower


def correct_joints(joints, correction):
    return joints.mean(0) + correction.offset + correction.gain * (joints - joints.mean(0))


@pytest.mark.slow
def test_gripper_is_clamped_to_its_limit_and_other_joints_are_not():
    parameters, joints, lower_limit = make_parameters(0, 1)
    fitted = IDENTITY._replace(gain=np.array([1, 1, 1, 1, 1, 1.2]), offset=np.array([-1.5, 0, 0, 0, 0, -0.4]))
    values = correct_joints(joints, parameters.clamp_grippers(fitted, joints))
    np.testing.assert_allclose(values[[0, 2], GRIPPER], [lower_limit, 0.7])
    np.testing.assert_allclose(values[:, 0], joints[:, 0] - 1.5)


@pytest.mark.slow
def test_gripper_entirely_beyond_its_limit_keeps_its_range():
    parameters, joints, lower_limit = make_parameters(0, 0.2)
    fitted = IDENTITY._replace(offset=-0.5 * np.eye(6)[GRIPPER])
    values = correct_joints(joints, parameters.clamp_grippers(fitted, joints))
    np.testing.assert_allclose(values[[0, 2], GRIPPER], [lower_limit, lower_limit + 0.2])


def test_gripper_without_a_fitted_range_is_never_rescaled():
    parameters, joints, lower_limit = make_parameters(-0.3, 0.2)
    unchanged = parameters.clamp_grippers(IDENTITY, joints)
    assert (unchanged.gain[GRIPPER], unchanged.offset[GRIPPER]) == (1, 0)
    shifted = parameters.clamp_grippers(IDENTITY._replace(offset=-0.1 * np.eye(6)[GRIPPER]), joints)
    np.testing.assert_allclose([shifted.gain[GRIPPER], shifted.offset[GRIPPER]], [1, lower_limit + 0.3])
