"""RoboTwin and LIBERO in LeRobot's format, and LeRobot's other storage formats."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ioi_lightning import InputError
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.signal_aliases import resolve_alias
from tests.recordings.lerobot_samples import make_sinusoids, open_source, write_dataset
from tests.recordings.samples import EPISODE_LENGTH

LIBERO_HOME = np.array([0, -0.161037, 0, -2.444597, 0, 2.226752, np.pi / 4, 0.03])
LIBERO_CAMERAS = ("observation.images.image2", "observation.images.image")


def make_libero_episode(panda, episode, base):
    """Return the joints, and the state that robosuite records: its grip site, the hand's rotation and both fingers."""
    joints = LIBERO_HOME + make_sinusoids(episode, 8) * (0.3, 0.3, 0, 0.3, 0, 0.3, 0.3, 0.01)
    poses = panda.link_poses(joints)["panda_hand"].numpy()
    rotations = Rotation.from_matrix(poses[:, :3, :3]).as_rotvec()
    positions = poses[:, :3] @ (0, 0, 0.0965, 1) + base
    return joints, np.column_stack([positions, rotations, joints[:, 7], -joints[:, 7]])


@pytest.mark.slow
@pytest.mark.parametrize(("state_key", "mapping"), [("observation.state", None), ("state", "libero")])
def test_libero_poses_are_followed_from_the_base_of_each_scene(tmp_path, panda, state_key, mapping):
    bases = [(-0.6, 0, 0), (-0.51, 0, 0.42), (-0.66, 0, 0.912), (-0.75, 0, 0.912), (-0.6, 0, 0.7)]
    episodes = [make_libero_episode(panda, episode, base) for episode, base in enumerate(bases)]
    write_dataset(tmp_path, [{state_key: state} for _, state in episodes], cameras=LIBERO_CAMERAS)
    source = open_source(tmp_path, mapping)
    assert source.cameras == ("observation.images.image",)
    assert "the position of the robot's base is unknown" in source.explain_absence("episode_4")
    for index, (joints, _) in enumerate(episodes[:4]):
        actual = source.embodiment.pose_of("panda_leftfinger", source.read_joints(index))
        np.testing.assert_allclose(actual, source.embodiment.pose_of("panda_leftfinger", joints), atol=1e-4)
    with pytest.raises(InputError, match="controller inputs"):
        open_source(tmp_path, mapping, commanded=True)


def test_first_state_of_a_published_libero_episode_gives_the_home_pose(tmp_path):
    state = np.tile([-0.0534, 0.0070, 0.6783, 3.1408, 0.0018, -0.0899, 0.0388, -0.0388], (EPISODE_LENGTH, 1))
    joints = open_source(write_dataset(tmp_path, [{"observation.state": state}])).read_joints(0)
    np.testing.assert_allclose(joints[0], LIBERO_HOME, atol=0.03)


def test_libero_joints_are_preferred_to_poses(tmp_path, panda):
    joints, state = make_libero_episode(panda, 0, (-0.6, 0, 0))
    columns = {"observation.states.joint_state": joints[:, :7], "observation.states.gripper_state": state[:, 6:]}
    write_dataset(tmp_path, [columns | {"observation.state": state}])
    np.testing.assert_array_equal(open_source(tmp_path).read_joints(0), joints)


@pytest.mark.slow
def test_robotwin_is_read_with_the_embodiment_directory(tmp_path, public_data):
    state = 0.5 + 0.3 * make_sinusoids(0, 14)
    columns = {"observation.state": state, "action": np.concatenate([state[1:], state[-1:]])}
    names = [f"{side}_joint_{index}" for side in ("left", "right") for index in range(7)]
    cameras = ("observation.images.cam_left_wrist", "observation.images.cam_high")
    write_dataset(tmp_path, [columns], dict.fromkeys(columns, names), cameras)
    with pytest.raises(InputError, match="For RoboTwin, pass the embodiment's directory"):
        open_source(tmp_path)
    for commanded in (False, True):
        source = open_source(tmp_path, public_data / "robotwin_embodiments/aloha-agilex", commanded=commanded)
        joints = dict(zip(source.embodiment.joint_names, source.read_joints(0)[1:].T))
        assert source.cameras == cameras[1:]
        np.testing.assert_allclose(joints["fl_joint1"], state[1:, 0])
        np.testing.assert_allclose(joints["fr_joint6"], state[1:, 12])
        np.testing.assert_allclose(joints["fr_joint8"], 0.055 * state[1:, 13] - 0.01)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([], [0, 1, 2, 3, 4, 5]),
        ([f"{side}_{name}" for side in ("right", "left") for name in ("gripper", *"abcdef")], [8, 9, 10, 11, 12, 13]),
        ([f"{side}_{name}" for side in ("left", "right") for name in "xyzabcg"], None),
    ],
)
def test_column_names_locate_a_robot_arm_and_exclude_poses(names, expected):
    signals = {"observation.state": np.zeros((1, 14))} | {f"observation.state/{name}": None for name in names}
    assert resolve_alias(signals, "left_arm") == (expected and ("observation.state", expected))


def test_lance_storage_is_named(tmp_path):
    write_dataset(tmp_path, [{}], cameras=(), storage_format="lance")
    with pytest.raises(InputError, match="storage format Lance"):
        open_recording(str(tmp_path))
