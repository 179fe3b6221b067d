import numpy as np
import pytest

from experiments.teleop.controller import EndEffectorController
from ioi_lightning import Robot
from ioi_lightning.controls.rig import Rig
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.embodiment import Embodiment
from tests.recordings.samples import PANDA_JOINT_NAMES, SO101_JOINT_NAMES

JOINT_NAMES = {"panda": PANDA_JOINT_NAMES, "so101": SO101_JOINT_NAMES}
INITIAL_JOINTS = {"panda": [0, -0.2, 0, -2.2, 0, 2, 0.8, 0.04], "so101": [0, 0, 0, 0.5, 0, 1]}


def make_rig(robot_name):
    """Return a rig whose workspace covers 0.3 rad of motion in the first three joints, and the initial joint values."""
    initial_joints = np.array(INITIAL_JOINTS[robot_name], float)
    joints = initial_joints + np.outer([-0.3, 0, 0.3], np.arange(len(initial_joints)) < 3)
    embodiment = Embodiment(Robot.from_urdf(find_urdf(robot_name)), JOINT_NAMES[robot_name], {})
    return Rig.from_joints(embodiment, joints), initial_joints


def repeat_command(controller, joints, command, frame_count):
    """Return the final joint values and the last frame's limit messages."""
    for _ in range(frame_count):
        joints, limit_messages = controller.step(joints, np.array(command))
    return joints, " ".join(limit_messages)


@pytest.mark.slow
@pytest.mark.parametrize(("robot_name", "expected_link"), [("panda", "panda_hand"), ("so101", "gripper_link")])
def test_end_effector_follows_commands_and_stays_in_the_workspace(robot_name, expected_link):
    rig, initial_joints = make_rig(robot_name)
    controller = EndEffectorController(rig)
    assert controller.link == expected_link

    joints, message = repeat_command(controller, initial_joints, [0, 0, -1, 0, -1], 3)
    displacement = (controller.compute_pose(joints) - controller.compute_pose(initial_joints))[:3, 3]
    longest_side = np.ptp(rig.workspace, axis=0).max() / 1.06  # Without the 3% margin on each side.
    np.testing.assert_allclose(displacement, [0, 0, -0.03 * longest_side], atol=1e-3)
    assert not message
    assert controller.compute_gripper_opening(initial_joints) > 0.5
    assert controller.compute_gripper_opening(joints) == pytest.approx(0, abs=1e-9)

    joints, message = repeat_command(controller, joints, [0, 0, -1, 0, 0], 100)
    assert message
    assert controller.compute_pose(joints)[2, 3] > rig.workspace[0, 2]


@pytest.mark.parametrize("sign", [-1, 1])
def test_yaw_stops_at_the_wrist_limit_without_blocking_other_directions(sign):
    rig, initial_joints = make_rig("panda")
    controller = EndEffectorController(Rig(rig.embodiment, np.array([[-2.0] * 3, [2.0] * 3])))
    joints, message = repeat_command(controller, initial_joints, [0, 0, 0, sign, 0], 150)
    assert "is at its limit" in message
    pose = controller.compute_pose(joints)
    np.testing.assert_allclose(pose[:3, 2:], controller.compute_pose(initial_joints)[:3, 2:], atol=1e-3)

    lowered_joints, _ = repeat_command(controller, joints, [0, 0, -1, sign, 0], 2)
    assert controller.compute_pose(lowered_joints)[2, 3] < pose[2, 3] - 0.05
    _, message = repeat_command(controller, joints, [0, 0, 0, -sign, 0], 1)
    assert not message


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_commands_do_not_tilt_the_end_effector(seed):
    rig, initial_joints = make_rig("panda")
    controller = EndEffectorController(rig)
    joints = initial_joints
    for command in np.random.default_rng(seed).integers(-1, 2, (5, 5)):
        joints, _ = repeat_command(controller, joints, command, 40)
    expected_z_axis = controller.compute_pose(initial_joints)[:3, 2]
    np.testing.assert_allclose(controller.compute_pose(joints)[:3, 2], expected_z_axis, atol=5e-3)
