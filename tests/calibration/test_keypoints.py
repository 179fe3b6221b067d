"""Keypoints: their file, and their use as the start of the camera search."""

from dataclasses import replace

import numpy as np
import pytest

from ioi_lightning.calibration import pose_search
from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.calibrate import calibrate
from ioi_lightning.calibration.episodes import sample_evenly
from ioi_lightning.calibration.evidence import Keypoint
from ioi_lightning.calibration.keypoints import compute_keypoint_error
from ioi_lightning.calibration.parameters import Estimate, RobotCorrection
from tests.calibration.synthetic_video import (
    MEAN_JOINTS,
    compute_pose_error,
    make_camera,
    render_video,
    sample_trajectory,
    write_episode,
)

CAMERA = make_camera((0.5, -0.6, 0.45))
HEADER = "episode,frame,x,y\n"


def project_tip(embodiment, joints):
    """Return the pixels (T, 2) of the end of the last link, which is 0.24 m long."""
    return CAMERA.project((embodiment.pose_of("fore", joints) @ (0, 0, 0.24, 1))[:, :3])


def test_keypoint_error_is_the_pixel_distance_from_the_projected_tip(embodiment):
    joints = sample_trajectory(0, 5)
    link = embodiment.robot.link_names.index("fore")
    keypoints = [Keypoint(q, link, pixel) for q, pixel in zip(joints, project_tip(embodiment, joints))]
    body = Body(embodiment, MEAN_JOINTS)
    estimate = Estimate(CAMERA, RobotCorrection.identity(3, 0))
    assert compute_keypoint_error(body, keypoints, estimate) < 8  # about 2 cm: the boxes near the end count as tip
    shifted = replace(CAMERA, intrinsics=np.add(CAMERA.intrinsics, [[0, 0, 30], [0, 0, 40], [0, 0, 0]]))
    assert compute_keypoint_error(body, keypoints, replace(estimate, camera=shifted)) == pytest.approx(50, abs=8)


@pytest.mark.slow
def test_noisy_keypoints_replace_the_global_search(embodiment, mapping_file, tmp_path, monkeypatch):
    monkeypatch.delattr(pose_search, "_sample_cameras")
    joints = sample_trajectory(1, 24)
    frames = render_video(embodiment, joints, CAMERA)
    write_episode(tmp_path / "data" / "take", frames.repeat(2, 1).repeat(2, 2), joints)
    pixels = np.random.default_rng(0).normal(2 * project_tip(embodiment, joints), 8)
    visible_frames = np.flatnonzero(((pixels > 0) & (pixels < (640, 480))).all(1))
    rows = [f"take,{frame},{pixels[frame, 0]},{pixels[frame, 1]}\n" for frame in sample_evenly(visible_frames, 6)]
    keypoint_file = tmp_path / "tips.csv"
    keypoint_file.write_text(HEADER + "".join(rows))
    output_file = tmp_path / "new.yaml"
    result = calibrate(tmp_path / "data", output_file, mapping_file, keep=["joints", "lag"], keypoints=keypoint_file)
    assert max(compute_pose_error(result.mapping.calibration["camera"], CAMERA)) < 2


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("frame,x,y\n", "header must be episode,frame,x,y"),
        (HEADER + "take,0,1,1\n" * 3, "has 3 row(s) for a camera"),
        (HEADER + "tak,0,1,1\n", "line 2: unknown episode 'tak'"),
        (HEADER + "take,0,1,1\ntake,4,1,1\n", "line 3: data/take has the frames 0 to 3"),
        (HEADER + "take,0,1\n", "x and y must be numbers"),
        (HEADER + "take,0,1,nan\n", "y from 0 to 16"),
        (HEADER + "take,0,33,1\n", "x must be from 0 to 32"),
        ("episode,frame,x,y,link\ntake,0,1,1,upper\n", "unknown end-effector link 'upper'"),
    ],
)
def test_invalid_keypoint_file_is_reported(mapping_file, tmp_path, run_cli_expect_error, text, expected_message):
    write_episode(tmp_path / "data" / "take", np.zeros((4, 16, 32, 3), np.uint8), sample_trajectory(0, 4))
    (tmp_path / "tips.csv").write_text(text)
    flags = ["--mapping", mapping_file, "--keypoints", tmp_path / "tips.csv", "--out", tmp_path / "new.yaml"]
    assert expected_message in run_cli_expect_error("calibrate", tmp_path / "data", *flags)
