"""Forward kinematics against yourdfpy and recorded DROID poses, and inverse kinematics."""

import json

import numpy as np
import pytest
import torch
import yourdfpy
from scipy.spatial.transform import Rotation

from ioi_lightning import InputError, Robot
from ioi_lightning.render.camera import build_orthographic_camera
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.bundled import get_example_robots_directory
from ioi_lightning.robot.ik import KinematicChain

END_EFFECTOR_LINKS = {
    "panda_description/urdf/panda.urdf": "panda_hand",
    "so_arm_description/urdf/so101.urdf": "gripper_link",
    "ur_description/urdf/ur5_robot.urdf": "ee_link",
    "xarm_description/urdf/xarm7.urdf": "link7",
}
URDFS = [
    *END_EFFECTOR_LINKS,
    "so_arm_description/urdf/so100.urdf",
    "ur_description/urdf/ur3_robot.urdf",
    "ur_description/urdf/ur10_robot.urdf",
    "kinova_description/robots/kinova.urdf",
    "z1_description/urdf/z1.urdf",
    "baxter_description/urdf/baxter.urdf",
    "pr2_description/urdf/pr2.urdf",
    "tiago_description/robots/tiago_no_hand.urdf",
    "allegro_hand_description/urdf/allegro_right_hand.urdf",
    "finger_edu_description/robots/finger_edu.urdf",
    "solo_description/robots/solo12.urdf",
    "romeo_description/urdf/romeo.urdf",
]


def sample_configurations(robot, count, seed=0):
    lower, upper = np.clip(robot.limits, -4, 4).T
    return np.random.default_rng(seed).uniform(lower, upper, (count, len(lower)))


def assert_matches_yourdfpy(path):
    robot = Robot.from_urdf(path)
    reference = yourdfpy.URDF.load(str(path), load_meshes=False)
    assert set(robot.joint_names) == set(reference.actuated_joint_names)
    for q in sample_configurations(robot, 3):
        reference.update_cfg(dict(zip(robot.joint_names, q)))
        for link, pose in robot.link_poses(q).items():
            expected = reference.get_transform(link, reference.base_link)
            np.testing.assert_allclose(pose, expected, atol=1e-6, err_msg=link)


def read_droid_episode(file):
    """Return the recorded joints (T, 7) and flange poses (T, 4, 4)."""
    annotation = json.loads(file.read_text())
    cartesian = np.array(annotation["observation.state.cartesian_position"])
    poses = np.tile(np.eye(4), (len(cartesian), 1, 1))
    poses[:, :3, :3] = Rotation.from_euler("xyz", cartesian[:, 3:]).as_matrix()
    poses[:, :3, 3] = cartesian[:, :3]
    return np.array(annotation["observation.state.joint_position"]), poses


def compute_flange_poses(panda, arm_joints):
    return panda.link_poses(np.pad(arm_joints, ((0, 0), (0, 1))))["panda_link8"].numpy()


@pytest.mark.slow
@pytest.mark.parametrize("urdf", URDFS)
def test_example_robot_matches_yourdfpy_and_renders(urdf):
    path = get_example_robots_directory() / urdf
    assert_matches_yourdfpy(path)
    robot = Robot.from_urdf(path)
    poses = robot.forward_kinematics(robot.rest_configuration[None])
    bounds = robot.mesh.compute_bounds(poses)
    assert 0.1 < np.ptp(bounds, axis=0).max() < 3, "a mesh's unit or scale was not applied"
    output = Renderer()(robot.mesh, poses, build_orthographic_camera("side", bounds, (64, 64)))
    assert (output.parts >= 0).mean() > 0.02


def test_robotwin_urdfs_match_yourdfpy_without_their_meshes(public_data):
    files = sorted(public_data.glob("robotwin_embodiments/**/*.urdf"))
    assert len(files) == 5
    for file in files:
        assert_matches_yourdfpy(file)


def test_link_poses_preserves_batch_shape_and_dtype(panda):
    q = torch.tensor(sample_configurations(panda, 6), dtype=torch.float32).view(2, 3, 8)
    poses = panda.link_poses(q)["panda_hand"]
    assert poses.shape == (2, 3, 4, 4)
    assert poses.dtype == torch.float32
    torch.testing.assert_close(poses[1, 2], panda.link_poses(q[1, 2])["panda_hand"])


@pytest.mark.parametrize(("q", "message"), [(torch.zeros(2, 7), "must end in 8"), (torch.full((8,), torch.nan), "NaN")])
def test_link_poses_rejects_invalid_joints(panda, q, message):
    with pytest.raises(InputError, match=message):
        panda.link_poses(q)


def test_forward_and_inverse_kinematics_match_droid_flange_poses(panda, public_data):
    files = sorted(public_data.glob("droid/annotation/*/*.json"))
    assert len(files) == 11
    for joints, expected_poses in map(read_droid_episode, files):
        assert np.abs(compute_flange_poses(panda, joints) - expected_poses).max() < 1e-5
        solution = KinematicChain(panda, "panda_link8").solve_ik(expected_poses, joints[0])
        assert np.abs(compute_flange_poses(panda, solution.joints) - expected_poses).max() < 1e-4
        assert np.abs(np.diff(solution.joints, axis=0)).max() < 0.25, "the trajectory is discontinuous"


@pytest.mark.parametrize(("urdf", "link"), list(END_EFFECTOR_LINKS.items()))
@pytest.mark.parametrize("seed", range(3))
def test_ik_tracks_a_reachable_path_within_the_limits(urdf, link, seed):
    robot = Robot.from_urdf(get_example_robots_directory() / urdf)
    center = robot.limits.mean(1)
    start, end = center + 0.3 * (sample_configurations(robot, 2, seed) - center)
    targets = robot.link_poses(np.linspace(start, end, 60))[link].numpy()
    chain = KinematicChain(robot, link)
    joints = chain.solve_ik(targets, start[robot.get_joint_indices(chain.joint_names)] + 0.03).joints
    q = robot.make_configuration(dict(zip(chain.joint_names, joints.T)))
    assert np.abs(robot.link_poses(q)[link].numpy() - targets).max() < 5e-4
    lower, upper = chain.limits.T
    assert ((lower <= joints) & (joints <= upper)).all()


def test_ik_reports_the_residual_of_an_unreachable_pose(panda):
    target = np.diag([1.0, -1, -1, 1])
    target[0, 3] = 2
    solution = KinematicChain(panda, "panda_link8").solve_ik(target[None])
    position = compute_flange_poses(panda, solution.joints)[0, :3, 3]
    assert solution.position_error[0] == pytest.approx(np.linalg.norm(position - target[:3, 3]))
    assert solution.position_error[0] > 1
