"""Calibrations from mappings and LeRobot columns, and their checks against the frames."""

import numpy as np
import pytest

from tests.recordings.lerobot_samples import open_source, write_dataset
from tests.recordings.samples import EPISODE_LENGTH, make_panda_joints

CAMERA_FROM_WORLD = np.array([[0, 1, 0, 0], [0, 0, -1, 0.4], [-1, 0, 0, 2], [0, 0, 0, 1]])
INTRINSICS = np.array([[60, 0, 32], [0, 60, 24], [0, 0, 1]])
MAPPING = {"robot": "panda", "actions": [{"read": "q[0:7]", "joints": "panda_joint1..7", "units": "radians"}]}


def open_calibrated(root, **camera):
    calibration = {"top": {"camera_from_world": CAMERA_FROM_WORLD.tolist()} | camera}
    return open_source(root, MAPPING | {"calibration": calibration})


def test_intrinsics_are_scaled_to_the_frames_without_changing_the_digests(tmp_path):
    write_dataset(tmp_path, [{"q": make_panda_joints(1)}])
    expected = open_calibrated(tmp_path, intrinsics=[60, 60, 32, 24])
    actual = open_calibrated(tmp_path, intrinsics=[480, 480, 256, 192], size=[384, 512])
    np.testing.assert_allclose(actual.read_episode(0).calibration.intrinsics[0, 0], INTRINSICS)
    assert actual.digests == expected.digests


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        ({"intrinsics": [600, 600, 320, 240]}, "(320, 240) lies outside frames of height 48 and width 64"),
        ({"intrinsics": [30, 30, 16, 12]}, "(16, 12) lies far from the centre"),
        ({"intrinsics": [60, 60, 32, 18], "size": [36, 64]}, "for frames of height 36 and width 64"),
        (
            {"intrinsics": [60, 60, 32, 24], "camera_from_world": np.linalg.inv(CAMERA_FROM_WORLD).tolist()},
            "puts the robot outside",
        ),
    ],
)
def test_calibration_that_does_not_fit_the_frames_is_not_used(tmp_path, camera, message):
    write_dataset(tmp_path, [{"q": make_panda_joints(1)}])
    source = open_calibrated(tmp_path, **camera)
    assert len(source.episodes) == 1 and source.read_episode(0).calibration is None
    assert message in source.calibration_problem and message in source.notes[-1]


@pytest.mark.parametrize("row_count", [3, 4])
def test_lerobot_columns_calibrate_each_frame(tmp_path, row_count):
    extrinsics = np.tile(CAMERA_FROM_WORLD, (EPISODE_LENGTH, 1, 1))
    extrinsics[:, 0, 3] = np.linspace(0, 0.1, EPISODE_LENGTH)
    columns = {
        "q": make_panda_joints(1),
        "calibration.top.intrinsic_matrix": np.tile(INTRINSICS, (EPISODE_LENGTH, 1, 1)),
        "calibration.top.extrinsic_matrix": extrinsics[:, :row_count],
    }
    intrinsics, camera_from_world = open_source(write_dataset(tmp_path, [columns]), MAPPING).read_episode(0).calibration
    np.testing.assert_allclose(intrinsics[-1, 0], INTRINSICS)
    np.testing.assert_allclose(camera_from_world[:, 0], extrinsics)
