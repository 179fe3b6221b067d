import numpy as np
import pytest

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.mapping_update import apply_correction
from ioi_lightning.calibration.parameters import Estimate, RobotCorrection
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import parse_mapping
from ioi_lightning.render.camera import Camera
from tests.calibration.synthetic_video import SIZE, make_camera

JOINT_NAMES = ["pan", "lift", "elbow", "finger_joint1", "b_pan", "b_lift", "b_elbow"]


@pytest.fixture
def bimanual_mapping(embodiment, tmp_path):
    """Two robot arms. The first has a gripper, whose joints mimic a prismatic one."""
    content = {
        "robot": [
            "arm.urdf",
            {"urdf": "robotiq_2f85", "parent": "fore"},
            {"urdf": "arm.urdf", "prefix": "b_", "xyz": [0.1, -0.3, 0], "rpy": [0.1, 0, 0.7]},
        ],
        "actions": [
            {"read": "q[0:3]", "joints": JOINT_NAMES[:3], "units": "radians", "scale": [1, -1, 1], "offset": 0.2},
            {"read": "q[3]", "joints": JOINT_NAMES[3], "span": [-1, 1]},
            {"read": "q[4:7]", "joints": JOINT_NAMES[4:], "units": "radians"},
        ],
    }
    return parse_mapping(content, tmp_path / "robot" / "mapping.yaml")


def make_converter(mapping):
    return ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold, enforce_limits=False)


def sample_correction(generator, base_rotation_scale):
    gain = generator.choice([-1, 1], 7) * generator.uniform(0.8, 1.2, 7)
    offset = generator.normal(0, 0.01, 7)
    bases = generator.normal(0, 0.2, (1, 6)) * np.repeat([base_rotation_scale, 1], 3)
    return RobotCorrection(gain, offset, 0.0, bases)


def test_jacobian_matches_finite_differences(bimanual_mapping):
    generator = np.random.default_rng(0)
    converter = make_converter(bimanual_mapping)
    joints = converter({"q": np.linspace(generator.uniform(-1, 1, 7), generator.uniform(-1, 1, 7), 9)}, "")
    body = Body(converter.embodiment, joints.mean(0), bases=["b_base"])
    observations = Observations(SIZE, joints, np.arange(9), np.tile([0, 8], (9, 1)), None, None)
    camera = Camera.from_parameters([280, 300, 160, 120], make_camera((1.2, 0.3, 0.6)).camera_from_world, SIZE)
    estimate = Estimate(camera, sample_correction(generator, base_rotation_scale=0), distortion=0.5)
    samples = body.sparse_samples

    def pose_body(estimate):
        return PosedBody.from_frames(body, observations, np.array([2, 6]), estimate.correction)

    def project_samples(estimate):
        return estimate.project(pose_body(estimate).transform_samples(samples))

    posed = pose_body(estimate)
    jacobian = posed.compute_jacobian(estimate, np.arange(2)[:, None], samples.links, posed.transform_samples(samples))
    for index, step in enumerate(1e-6 * np.eye(jacobian.shape[-1])):
        expected = (project_samples(estimate.apply_step(step)) - project_samples(estimate)) / 1e-6
        assert np.abs(expected).max() > 0.5  # otherwise a column of zeros would be within the tolerance
        np.testing.assert_allclose(jacobian[..., index], expected, atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_corrected_mapping_reproduces_the_fitted_link_poses(bimanual_mapping, seed):
    generator = np.random.default_rng(seed)
    signals = {"q": generator.uniform(-0.7, 0.7, (5, 7))}
    converter = make_converter(bimanual_mapping)
    recorded_joints = converter(signals, "")
    parameters = FreeParameters(bimanual_mapping, converter, recorded_joints, (), None)
    correction = sample_correction(generator, base_rotation_scale=1)
    corrected = make_converter(apply_correction(bimanual_mapping, parameters, correction))
    poses = corrected.embodiment.forward_kinematics(corrected(signals, ""))
    np.testing.assert_allclose(poses, parameters.body.forward_kinematics(recorded_joints, correction), atol=1e-4)
