"""Each supported format, from detection to training, on generated and real data."""

import json
from functools import partial

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from ioi_lightning import InputError
from ioi_lightning.controls.rig import Rig
from ioi_lightning.recordings.formats import open_recording, robotwin
from ioi_lightning.render.camera import Calibration
from ioi_lightning.render.renderer import Renderer
from tests.helpers import open_source, train_briefly
from tests.recordings import samples

FORMATS = {
    "folder": (samples.write_plain_files, "panda"),
    "droid": (samples.write_droid, None),
    "libero": (partial(samples.write_hdf5_demos, libero=True), None),
    "robomimic": (partial(samples.write_hdf5_demos, libero=False), None),
    "lerobot_v2.1": (partial(samples.write_lerobot, version="v2.1"), "so101_degrees"),
    "lerobot_v3.0": (partial(samples.write_lerobot, version="v3.0"), "so101_degrees"),
    "lerobot_v3.0 minimal": (partial(samples.write_lerobot, version="v3.0", minimal=True), "so101_degrees"),
    "lerobot_v3.0 images": (partial(samples.write_lerobot, version="v3.0", images=True), "so101_degrees"),
}


def assert_frame_colors(episode_data, episode, stride=1):
    colors = np.array([frame[32, 16] for frame in episode_data.frames], int)
    assert np.abs(colors - samples.make_frames(episode)[::stride, 0, 0]).max() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_detected_aligns_frames_with_joints_and_trains(name, tmp_path):
    write_dataset, mapping = FORMATS[name]
    assert open_recording(str(write_dataset(tmp_path)))[1].format == name.split()[0]
    source = open_source(tmp_path, mapping, frame_stride=3)
    assert [info.frame_count for info in source.episodes] == [7] * samples.EPISODE_COUNT
    for episode in range(samples.EPISODE_COUNT):
        source.validate_episode(episode)
        episode_data = source.read_episode(episode)
        assert_frame_colors(episode_data, episode, 3)
        if "lerobot" in name:
            expected = np.radians(samples.make_so101_degrees(episode))[:, :5]
        else:
            expected = samples.make_panda_joints(episode)
        np.testing.assert_allclose(episode_data.joints[:, : expected.shape[1]], expected[::3], atol=1e-6)
    train_briefly(tmp_path, mapping, tmp_path)


def test_libero_is_flipped_upright_without_mirroring_and_keeps_its_split(tmp_path):
    source = open_source(samples.write_hdf5_demos(tmp_path, libero=True))
    assert (next(iter(source.read_episode(0).frames))[0] == 255).all()
    assert source.episodes[2][1:4] == ("lift", "lift it", "validation")


def test_droid_without_joints_goes_through_inverse_kinematics(tmp_path, panda):
    episode_data = open_source(samples.write_droid(tmp_path, with_joints=False)).read_episode(1)
    actual, expected = (
        panda.link_poses(joints)["panda_leftfinger"] for joints in (episode_data.joints, samples.make_panda_joints(1))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_partial_lerobot_download_reports_missing_files(tmp_path):
    (samples.write_lerobot(tmp_path, "v2.1") / "videos/chunk-000/front/episode_000001.mp4").unlink()
    recording = open_recording(str(tmp_path))[1]
    assert [episode.id for episode in recording.episodes] == ["episode_0", "episode_2", "episode_3"]
    assert recording.notes[0].endswith(": 1, 9.") and recording.notes[1].endswith(": wrist.")


@pytest.fixture
def aloha_directory(public_data):
    return public_data / "robotwin_embodiments/aloha-agilex"


@pytest.mark.slow
@pytest.mark.parametrize("layout", [2025, 2026])
def test_robotwin_has_correct_colors_calibration_and_grippers(layout, aloha_directory, tmp_path):
    source = open_source(
        samples.write_robotwin(tmp_path, layout), aloha_directory, size=(60, 40), crop=(0.25, 0, 0.75, 0.5)
    )
    names = [info.id.rpartition("/")[2] for info in source.episodes]
    assert names == ["episode0", "episode4", "episode8", "episode12"]
    assert source.episodes[0].task == "click_bell" and len(set(robotwin.TASKS)) == 50
    episode_data = source.read_episode(3)
    assert_frame_colors(episode_data, 3)
    np.testing.assert_allclose(episode_data.calibration.camera_from_world[5, 0], samples.HEAD_EXTRINSICS, atol=1e-6)
    np.testing.assert_allclose(
        episode_data.calibration.intrinsics[5, 0], [[358.6422 / 4, 0, 20], [0, 358.6422 / 2, 60], [0, 0, 1]]
    )
    fingers = dict(zip(source.embodiment.joint_names, episode_data.joints.T))["fr_joint8"]
    assert (fingers[0], fingers[-1]) == pytest.approx((0.045, 0))
    train_briefly(tmp_path, aloha_directory, tmp_path, "perspective")


def test_aloha_home_pose_matches_known_poses_and_projects_onto_a_real_frame(aloha_directory, public_data, tmp_path):
    source = open_source(samples.write_robotwin(tmp_path, 2025), aloha_directory)
    embodiment = source.embodiment
    home = source.read_episode(0).joints[:1]
    poses = dict(zip(embodiment.robot.link_names, embodiment.forward_kinematics(home)[0]))
    expected_poses = {
        "fl_link6": (-0.2979, -0.3138, 0.9420, 0.7000, 0, 0, 0.7141),
        "fr_link6": (0.3064, -0.3128, 0.9410, 0.7036, 0, 0, 0.7106),
    }
    for link, expected in expected_poses.items():
        quaternion = Rotation.from_matrix(poses[link][:3, :3]).as_quat(canonical=True, scalar_first=True)
        np.testing.assert_allclose([*poses[link][:3, 3], *quaternion], expected, atol=1e-4)
    frame = np.asarray(Image.open(public_data / "robotwin_frames/observation.images.cam_high.png").convert("RGB"))
    calibration = Calibration(
        (np.diag([1, 224 / 240, 1]) @ samples.HEAD_INTRINSICS)[None, None], samples.HEAD_EXTRINSICS[None, None]
    )
    robot_mask = Rig.from_joints(embodiment, home).perspective(home, calibration, (224, 320), Renderer()).parts[0] >= 0
    dark_mask = frame.max(-1) < 130  # The fingers are dark, and the table is white.
    assert robot_mask.sum() > 50 and dark_mask[robot_mask].mean() > 0.8
    assert dark_mask[np.roll(robot_mask, 12, 0)].mean() < dark_mask[robot_mask].mean() - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["franka-panda", "piper", "ARX-X5", "ur5-wsg"])
def test_a_single_arm_embodiment_is_loaded_twice(name, public_data, tmp_path):
    embodiment_directory = public_data / "robotwin_embodiments" / name
    dataset = samples.write_robotwin(tmp_path, 2025, 7 if "franka" in name else 6)
    with pytest.raises(InputError, match="distance: 0.6"):
        open_source(dataset, embodiment_directory)
    (tmp_path / "ioi.yaml").write_text(f"robotwin: {embodiment_directory}\ndistance: 0.6")
    source = open_source(dataset, include="*episode0")  # The other episodes exceed the limits of a UR5.
    robot = source.embodiment.robot
    poses = source.embodiment.forward_kinematics(source.read_episode(0).joints)
    left, right = (
        poses[:, [index for index, link in enumerate(robot.link_names) if link.startswith(side)]]
        for side in ("left_", "right_")
    )
    np.testing.assert_allclose(right[..., :2, 3] - left[..., :2, 3] - (0.6, 0), 0, atol=1e-9)
    assert not [note for note in source.notes if "at rest" in note]


@pytest.mark.slow
def test_real_droid_is_aligned_and_trains(public_data, tmp_path, invoke_cli):
    report = json.loads(invoke_cli("inspect", public_data / "droid", "--json")[1])
    assert (report["format"], report["episodes"], report["frames"]) == ("droid", 11, 854)
    assert report["cameras"] == ["0", "1", "2"]
    source = open_source(public_data / "droid", cameras=["0", "2"], size=(32, 64))
    index = [info.id for info in source.episodes].index("val/199")
    expected_joints = np.array(json.loads((public_data / "droid/annotation/val/199.json").read_text())["joints"])
    np.testing.assert_allclose(source.read_episode(index).joints[:, :7], expected_joints[:, :7], atol=1e-6)
    single_view_source = open_source(public_data / "droid", cameras=["2"], size=(32, 32))
    tiled = next(iter(source.read_episode(0).frames))
    single_view = next(iter(single_view_source.read_episode(0).frames))
    assert np.array_equal(tiled[:, 32:], single_view)
    train_briefly(public_data / "droid", None, tmp_path, changes={"data.cameras": "0"})


@pytest.mark.slow
def test_real_lerobot_datasets_train_when_split_by_time(public_data, tmp_path, invoke_cli):
    sim_dataset = public_data / "franka_sim_lerobot_v21"
    with pytest.raises(InputError, match="ioi inspect"):
        open_source(sim_dataset)
    report = json.loads(
        invoke_cli("inspect", sim_dataset, "--robot", "panda", "--out", tmp_path / "sheet.png", "--json")[1]
    )
    assert (report["episodes"], report["frames"], report["problems"]) == (1, 398, [])
    assert report["cameras"] == ["video.base_view"]
    assert "state.joints" in report["draft"] and Image.open(tmp_path / "sheet.png").height > 900
    (tmp_path / "draft.yaml").write_text(report["draft"])
    for path, mapping in ((sim_dataset, tmp_path / "draft.yaml"), (public_data / "droid_lerobot_v30", None)):
        with pytest.raises(InputError, match="by_time=true"):
            train_briefly(path, mapping, tmp_path)
        train_briefly(path, mapping, tmp_path / path.name, changes={"data.split.by_time": True, "data.frame_stride": 3})
