"""Camera calibrations in mappings, and the bundled DROID robot."""

from pathlib import Path

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import load_mapping, parse_mapping
from tests.recordings.samples import PANDA_JOINT_NAMES


def make_camera(focal_length, **fields):
    return {"intrinsics": [focal_length, focal_length, 1, 1], "camera_from_world": np.eye(4).tolist(), **fields}


def make_mapping(top_calibration):
    content = {
        "robot": "panda",
        "actions": [{"joints": PANDA_JOINT_NAMES[0], "units": "radians"}],
        "calibration": {"top": top_calibration},
    }
    return parse_mapping(content, Path("mapping.yaml"))


def test_fixed_camera_applies_to_every_episode():
    assert make_mapping(make_camera(5)).get_fixed_camera("top", "any_episode", "any_recording").intrinsics[0] == 5


def test_station_is_selected_by_episode_and_recording():
    stations = [make_camera(1, episodes=[0], recording="day_a"), make_camera(2, episodes=[0, 1], recording="b/day")]
    mapping = make_mapping({"stations": stations})
    assert mapping.get_fixed_camera("top", "0", "data/day_a/").intrinsics[0] == 1
    assert mapping.get_fixed_camera("top", "0", "/data/b/day").intrinsics[0] == 2
    assert mapping.get_fixed_camera("top", "1", "day_a") is None
    assert mapping.get_fixed_camera("top", "0", "monday_a") is None
    with pytest.raises(InputError, match="2 stations"):
        mapping.get_fixed_camera("top", "0")


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ({"intrinsics": [1, 1, 1, 1]}, "camera_from_world' is missing"),
        ({"stations": [make_camera(1)]}, "episodes' is missing"),
        ({"stations": [make_camera(1, episodes=[0], recordin="a")]}, "Did you mean .*recording'"),
    ],
)
def test_invalid_calibration_names_the_key(calibration, message):
    with pytest.raises(InputError, match=message):
        make_mapping(calibration)


@pytest.mark.parametrize("name", ["droid", "droid_cartesian"])
def test_droid_robotiq_opens_85_mm_with_the_panda_finger_joint(name):
    mapping = load_mapping(name)
    embodiment = ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold).embodiment
    assert embodiment.joint_names == PANDA_JOINT_NAMES
    assert "panda_hand" not in embodiment.robot.link_names
    joints = np.zeros((2, 8))
    joints[1, 7] = 0.04
    inner_surface_point = (0, -0.0075, 0.03, 1)
    left = embodiment.pose_of("panda_robotiq_left_finger", joints) @ inner_surface_point
    right = embodiment.pose_of("panda_robotiq_right_finger", joints) @ inner_surface_point
    np.testing.assert_allclose(np.linalg.norm(left - right, axis=1), [0, 0.085], atol=0.002)
