import numpy as np
import pytest

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.candidates import CalibrationProblem, Candidate
from ioi_lightning.calibration.evidence import Clip, gather
from ioi_lightning.calibration.identifiability import decide_joints
from ioi_lightning.calibration.joint_hypotheses import JointHypothesis
from ioi_lightning.calibration.parameters import Estimate
from ioi_lightning.calibration.priors import build_camera_prior, free_joints
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot
from tests.calibration.synthetic_video import SIZE, make_camera, render_video, sample_trajectory, write_robot

pytestmark = pytest.mark.slow

CAMERA = make_camera((0.6, 0.55, 0.5))
GRIPPER = 2


@pytest.fixture(scope="module")
def embodiment(tmp_path_factory):
    """The test robot, with its last joint named as a gripper."""
    file = tmp_path_factory.mktemp("robot") / "arm.urdf"
    write_robot(file)
    file.write_text(file.read_text().replace('"elbow"', '"gripper"'))
    return Embodiment(Robot.from_urdf(file), ["pan", "lift", "gripper"], {})


def decide_gripper(embodiment, true_joints, recorded_joints, gain, offset):
    """Run ``decide_joints`` as if the search had found the true camera, and this gripper ``gain`` and ``offset``."""
    body = Body(embodiment, recorded_joints.mean(0))
    observations = gather([Clip(render_video(embodiment, true_joints, CAMERA), recorded_joints)])
    camera_prior = build_camera_prior(body, SIZE, CAMERA.parameters)
    prior = free_joints(camera_prior, body, np.arange(3) == GRIPPER, np.zeros(3, bool))
    prior = JointHypothesis(GRIPPER, gain, offset).apply_to_prior(prior)
    best = Candidate(Estimate(CAMERA, prior.correction), prior, 1.0)
    decided, undecided = decide_joints(CalibrationProblem(body, observations), best, [], camera_prior.correction, [])
    return decided.estimate.correction, undecided


def test_static_gripper_keeps_its_sign_and_range_but_gets_an_offset(embodiment):
    true_joints = sample_trajectory(0, 10, amplitudes=np.array([0.9, 0.6, 0.001]))
    recorded_joints = true_joints - (0, 0, 0.2)
    correction, undecided = decide_gripper(embodiment, true_joints, recorded_joints, gain=-2.7, offset=0.18)
    assert correction.gain[GRIPPER] == 1
    assert correction.offset[GRIPPER] == pytest.approx(0.2, abs=0.03)
    assert undecided.sign[GRIPPER]
    assert undecided.range[GRIPPER]
    assert not undecided.offset[GRIPPER]


def test_invisible_gripper_keeps_all_initial_values(embodiment):
    robot = Robot(embodiment.robot.description, ["base", "turret", "upper"])
    joints = sample_trajectory(0, 10)
    without_gripper = Embodiment(robot, embodiment.joint_names, {})
    correction, undecided = decide_gripper(without_gripper, joints, joints, gain=-2.7, offset=0.3)
    assert (correction.gain[GRIPPER], correction.offset[GRIPPER]) == (1, 0)
    assert all(mask[GRIPPER] for mask in undecided)


def test_reversed_and_scaled_gripper_is_recovered_after_the_search_missed_it(embodiment):
    true_joints = sample_trajectory(0, 24, amplitudes=np.array([0.9, 0.6, 0.3]))
    center = true_joints.mean(0)
    recorded_joints = center + (true_joints - center) / (1, 1, -3)
    correction, undecided = decide_gripper(embodiment, true_joints, recorded_joints, gain=1, offset=0)
    assert correction.gain[GRIPPER] == pytest.approx(-3, rel=0.1)
    assert not any(mask[GRIPPER] for mask in undecided)
