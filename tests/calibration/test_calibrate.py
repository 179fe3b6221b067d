from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from ioi_lightning.calibration.calibrate import calibrate
from ioi_lightning.calibration.camera_fitter import CameraFitter
from ioi_lightning.calibration.episodes import open_episodes
from ioi_lightning.calibration.fit import RefusedError
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.media.video import count_frames
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.content_hash import compute_fingerprint
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import load_mapping
from tests.calibration.synthetic_video import (
    JOINT_NAMES,
    compute_pose_error,
    make_background,
    make_camera,
    render_video,
    sample_trajectory,
    write_episode,
)

LEFT_CAMERA = make_camera((0.6, 0.55, 0.5))
RIGHT_CAMERA = make_camera((0.5, -0.6, 0.45))
INTRINSICS = (280, 280, 160, 120)


def make_converter(mapping):
    return ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)


@pytest.mark.slow
def test_recovers_camera_sign_offsets_and_lag(embodiment, mapping_file, tmp_path, run_cli):
    true_joints = sample_trajectory(0, 43)
    recorded_joints = (true_joints[3:] + np.radians([0, 20, -20])) * (1, 1, -1)
    frames = render_video(embodiment, true_joints[:40], LEFT_CAMERA)
    write_episode(tmp_path / "data" / "take", frames, recorded_joints)
    output_file = tmp_path / "output" / "new.yaml"
    output = run_cli("calibrate", tmp_path / "data", "--mapping", mapping_file, "--keep", "pan", "--out", output_file)
    assert "held-out tracks" in output
    assert "elbow: its sign is reversed" in output
    assert " s] deciding joints: 0 of 2" in output
    assert "The URDF's colours are kept" in output
    assert not (tmp_path / "output" / "new_rejected.png").exists()

    mapping = load_mapping(str(output_file))
    camera = mapping.calibration["camera"]
    assert max(compute_pose_error(camera, LEFT_CAMERA)) < 1
    np.testing.assert_allclose(camera.intrinsics, INTRINSICS, rtol=0.015)
    assert mapping.actions[0].lag == 3
    assert mapping.cameras == ("camera",)
    joints = make_converter(mapping)(dict(zip(JOINT_NAMES, recorded_joints.T[..., None])), "take")
    np.testing.assert_allclose(joints[3:], true_joints[3:40], atol=np.radians(2))
    assert "../robot/arm.urdf" in output_file.read_text()
    assert count_frames(output_file.with_suffix(".mp4")) == 40
    is_contour = (np.array(Image.open(output_file.with_suffix(".png"))) == (0, 255, 0)).all(-1)
    assert is_contour.sum() > 2000


@pytest.mark.slow
def test_rejected_and_damaged_episodes_get_no_camera_pose(embodiment, mapping_file, tmp_path):
    joints = sample_trajectory(1, 24)
    write_episode(tmp_path / "a" / "take", render_video(embodiment, joints, RIGHT_CAMERA), joints)
    write_episode(tmp_path / "b" / "take", [make_background(1)] * 8, joints[:8])
    write_episode(tmp_path / "b" / "damaged", [make_background(1)], joints[8:16])
    recordings = [tmp_path / "a", tmp_path / "b"]
    result = calibrate(recordings, tmp_path / "new.yaml", mapping_file, keep=["joints", "lag"], intrinsics=INTRINSICS)

    mapping = load_mapping(str(tmp_path / "new.yaml"))
    camera = mapping.get_fixed_camera("camera", "take", str(tmp_path / "a"))
    assert max(compute_pose_error(camera, RIGHT_CAMERA)) < 1
    assert camera.intrinsics == INTRINSICS
    assert camera.size == (240, 320)
    assert mapping.actions == load_mapping(str(mapping_file)).actions
    assert mapping.get_fixed_camera("camera", "take", str(tmp_path / "b")) is None
    assert any("b/take: rejected, because too little motion" in line for line in result.summary)
    assert "1 episode(s) have no camera, so tables exclude them: b/take." in result.summary
    assert any("b/damaged: " in line and "damaged.mp4 has 1 frames" in line for line in result.summary)


@pytest.mark.slow
def test_test_data_gets_only_a_camera_pose_and_each_use_is_recorded(embodiment, mapping_file, tmp_path, run_cli):
    train_joints = sample_trajectory(1, 24)
    moved_joints = sample_trajectory(0, 24)
    write_episode(tmp_path / "data" / "train", render_video(embodiment, train_joints, RIGHT_CAMERA), train_joints)
    moved_frames = render_video(embodiment, moved_joints, LEFT_CAMERA, background_seed=1)
    write_episode(tmp_path / "test" / "moved", moved_frames, moved_joints)
    # These joints do not match the frames, so a fit on this episode's video would be rejected.
    unmoved_frames = render_video(embodiment, sample_trajectory(4, 8), RIGHT_CAMERA)
    write_episode(tmp_path / "test" / "unmoved", unmoved_frames, sample_trajectory(5, 8))
    earlier_record = "{robot: [{name: old, signals: a, frames: b}], camera_pose: [{name: x, signals: c, frames: d}]}"
    mapping_file.write_text(f"{mapping_file.read_text()}\nfitted_on: {earlier_record}")
    flags = ["--test-data", tmp_path / "test", "--mapping", mapping_file, "--keep", "joints,lag"]
    output = run_cli("calibrate", tmp_path / "data", *flags, "--out", tmp_path / "new.yaml")
    assert "fitted on 1 of 3 episode(s)" in output

    mapping = load_mapping(str(tmp_path / "new.yaml"))
    train, moved, unmoved = (mapping.get_fixed_camera("camera", name) for name in ("train", "moved", "unmoved"))
    assert moved.intrinsics == train.intrinsics
    assert unmoved.camera_from_world == train.camera_from_world
    assert max(compute_pose_error(moved, LEFT_CAMERA)) < 2
    episode = open_recording(str(tmp_path / "data"))[1].episodes[0]
    assert [entry.name for entry in mapping.fitted_on.robot] == ["old", "train"]
    assert mapping.fitted_on.robot[1] == compute_fingerprint(episode, ["camera"], make_converter(mapping))
    assert [(entry.name, entry.keyframes) for entry in mapping.fitted_on.camera_pose] == [("moved", "")]


def test_unreadable_episodes_are_named_with_their_causes(mapping_file, tmp_path):
    """The intact episodes show no motion, so they are rejected without the cost of a fit."""
    data = tmp_path / "data"
    for name in ("video", "table", "nan", "spike", "intact_0", "intact_1", "intact_2", "intact_3"):
        joints = sample_trajectory(0, 10)
        joints[5, 0] += {"nan": np.nan, "spike": 50}.get(name, 0)
        write_episode(data / name, np.zeros((10, 2, 64, 3), np.uint8), joints)
    (data / "video.mp4").write_bytes(b"not a video")
    (data / "table.csv").write_text("0,0,0\n0,0,0\n")
    with pytest.raises(RefusedError, match="too little motion") as error:
        calibrate(data, tmp_path / "new.yaml", mapping_file)

    _, listing = str(error.value).split("4 episode(s) are unreadable, and were excluded:\n")
    causes = dict(line.strip().split(": ", 1) for line in listing.splitlines())
    assert "video.mp4 is damaged" in causes["data/video"]
    assert "header" in causes["data/table"]
    assert "nan.csv, line 7" in causes["data/nan"]
    assert "frame 5: pan is" in causes["data/spike"]


@pytest.mark.slow
def test_mismatched_joints_are_rejected_and_only_the_best_fit_is_drawn(
    embodiment, mapping_file, tmp_path, run_cli_expect_error
):
    frames = render_video(embodiment, sample_trajectory(2, 20), LEFT_CAMERA)
    write_episode(tmp_path / "data" / "take", frames, sample_trajectory(3, 20))
    flags = ["--mapping", mapping_file, "--keep", "joints,lag", "--out", tmp_path / "new.yaml"]
    message = run_cli_expect_error("calibrate", tmp_path / "data", *flags)
    assert "No camera passed validation" in message
    assert "too little motion" not in message
    assert not list(tmp_path.glob("new.*"))
    assert "--keypoints" in message
    assert "new_rejected.png shows the rejected fits" in message
    is_outlier = (np.array(Image.open(tmp_path / "new_rejected.png")) == (255, 0, 0)).all(-1)
    assert is_outlier.sum() > 1000


@pytest.mark.slow
def test_camera_with_another_lag_than_earlier_cameras_is_identified(embodiment, mapping_file, tmp_path):
    joints = sample_trajectory(1, 24)
    write_episode(tmp_path / "data" / "take", render_video(embodiment, joints[:20], RIGHT_CAMERA), joints[4:])
    episodes, mapping, _ = open_episodes([str(tmp_path / "data")], str(mapping_file), (), None)
    converter = make_converter(mapping)
    parameters = FreeParameters(mapping, converter, joints, ["joints"], None)
    posterior = replace(parameters.build_robot_prior(), lag_std=0.0)
    (rejected,) = CameraFitter("camera", converter, parameters, posterior).fit_episodes(episodes, episodes).rejected
    assert "4.0 frame(s) later" in rejected.reason
    assert "--camera camera --keep joints,bases" in rejected.hint


def test_wrist_camera_is_identified(mapping_file, tmp_path, run_cli_expect_error):
    frames = [np.roll(make_background(0), (3 * step, 5 * step), (0, 1)) for step in range(6)]
    write_episode(tmp_path / "data" / "take", frames, sample_trajectory(0, 6))
    flags = ["--mapping", mapping_file, "--out", tmp_path / "new.yaml"]
    assert "wrist camera" in run_cli_expect_error("calibrate", tmp_path / "data", *flags)


@pytest.mark.parametrize(
    ("flags", "joint_scale", "expected_message"),
    [
        (["--out", "robot/initial.yaml"], 1, "was not written by ioi"),
        (["--out", "new.png"], 1, "must end in .yaml"),
        (["--keep", "elbo"], 1, "Did you mean 'elbow'"),
        (["--camera", "top"], 1, "unknown camera"),
        (["--intrinsics", "280,280"], 1, "four positive numbers"),
        (["--test-data", "data"], 1, "Give it once"),
        ([], 57.3, "may be degrees"),
        ([], (1, np.inf, 1), "1 of 1 episode(s) are unreadable"),
    ],
)
def test_invalid_input_is_reported_before_fitting(
    mapping_file, tmp_path, run_cli_expect_error, monkeypatch, flags, joint_scale, expected_message
):
    monkeypatch.chdir(tmp_path)
    frames = np.zeros((12, 16, 16, 3), np.uint8)
    write_episode(tmp_path / "data" / "take", frames, sample_trajectory(0, 12) * joint_scale)
    message = run_cli_expect_error("calibrate", "data", "--mapping", mapping_file, "--out", "new.yaml", *flags)
    assert expected_message in message
