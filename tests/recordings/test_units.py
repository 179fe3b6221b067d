"""Values that contradict a mapping's units, units that a table declares, and encoders that wrap around."""

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.media.csv_table import CsvTable
from tests.recordings.lerobot_samples import make_sinusoids, open_source, write_dataset
from tests.recordings.samples import SO101_JOINT_NAMES, make_panda_joints
from tests.recordings.test_actions import make_converter

COLUMN_NAMES = {"observation.state": [f"{name}.pos" for name in SO101_JOINT_NAMES]}
GRIPPER_OFFSET = np.array([0, 0, 0, 0, 0, 50])


@pytest.mark.parametrize(
    ("mapping", "convert", "message"),
    [
        ("so101_percent", lambda state: state * (1, 1, 1, 1, 2.8, 1), "wrist_roll reaches .* so101_degrees"),
        ("so101_degrees", lambda state: np.clip(state * (1, 4, 1, 1, 1, 1), -100, 100), "clipped .* so101_percent"),
    ],
)
def test_one_episode_in_other_units_rejects_the_recording(tmp_path, mapping, convert, message):
    states = [make_sinusoids(episode, 6) * 40 + GRIPPER_OFFSET for episode in range(3)]
    write_dataset(tmp_path, [{"observation.state": state} for state in (*states[:2], convert(states[2]))], COLUMN_NAMES)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path, mapping)
    assert len(open_source(tmp_path, mapping, exclude=["episode_2"]).episodes) == 2


@pytest.mark.parametrize(
    ("mapping", "factors", "message"),
    [
        ("so101_degrees", np.pi / 180, "look like radians"),
        ("so101_percent", np.pi / 180, "look like radians"),
        ("so101_degrees", (1, 1, 1, 1, 1, 0.01), "gripper ranges .* fractions"),
    ],
)
def test_values_that_are_too_small_for_the_units_are_rejected(tmp_path, mapping, factors, message):
    state = (make_sinusoids(0, 6) * 50 + GRIPPER_OFFSET) * factors
    write_dataset(tmp_path, [{"observation.state": state}], COLUMN_NAMES)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path, mapping)


def test_ambiguous_values_warn_if_the_robot_type_implies_other_units(tmp_path):
    episode = {"observation.state": make_sinusoids(0, 6) * 40 + GRIPPER_OFFSET}
    write_dataset(tmp_path, [episode], COLUMN_NAMES, robot_type="so101_follower")
    assert not open_source(tmp_path, "so101_percent").notes
    assert "in percent by default" in open_source(tmp_path, "so101_degrees").notes[0]


def test_metres_declared_as_millimetres_are_rejected(tmp_path):
    write_dataset(tmp_path, [{"q": make_panda_joints(3)}])
    actions = [
        {"read": "q[0:7]", "joints": "panda_joint1..7", "units": "radians"},
        {"read": "q[7]", "joints": "panda_finger_joint1", "units": "millimetres"},
    ]
    with pytest.raises(InputError, match="look like metres"):
        open_source(tmp_path, {"robot": "panda", "actions": actions})


@pytest.mark.parametrize(
    ("conversion", "encode"),
    [
        ({"units": "degrees"}, lambda angles: np.degrees(angles) % 360),
        ({"units": "radians", "scale": -1}, lambda angles: -angles % (2 * np.pi)),
        ({"units": "degrees", "offset": np.pi}, lambda angles: np.degrees(angles) % 360 - 180),
        ({"span": [0, 4096], "onto": [0, 2 * np.pi]}, lambda angles: angles * 2048 / np.pi % 4096),
    ],
)
def test_encoder_wraparound_is_removed(tmp_path, conversion, encode):
    converter = make_converter(tmp_path, {"read": "q", "joints": "panda_joint1"} | conversion)
    for seed in range(5):
        expected = make_sinusoids(seed, 2)[:, 1:] + 0.1
        np.testing.assert_allclose(converter({"q": encode(expected)}, "file"), expected, atol=1e-9)


def test_unsigned_angles_are_shifted_only_if_the_limits_require_it(tmp_path):
    action = {"read": "q", "joints": ["panda_joint1", "panda_joint6"], "units": "degrees"}
    actual = make_converter(tmp_path, action)({"q": np.array([[350.0, 200], [340, 210]])}, "file")
    np.testing.assert_allclose(np.degrees(actual), [[-10, 200], [-20, 210]])


def test_binary_gripper_is_not_unwrapped(tmp_path):
    action = {"read": "q", "joints": "gripper", "span": [0, 1], "onto": [0, 1.5]}
    values = np.array([[0.0], [1], [0]])
    np.testing.assert_allclose(make_converter(tmp_path, action, robot="so101")({"q": values}, "file"), 1.5 * values)


@pytest.mark.parametrize(
    ("text", "conversion"),
    [
        ("a,b\ndeg,mm\n90,20\n", {}),
        ("a,b\n[rad],[cm]\n1.5707963,2\n", {}),
        ("a (deg),b [mm]\n90,20\n", {"read": ["a (deg)", "b [mm]"]}),
        ("a,b\ndeg,mm\n90,20\n", {"scale": [np.pi / 180, 0.001]}),
    ],
)
def test_declared_units_are_applied_once(tmp_path, text, conversion):
    (tmp_path / "joints.csv").write_text(text)
    action = {"read": ["a", "b"], "joints": ["panda_joint1", "panda_finger_joint1"], "units": "radians"} | conversion
    actual = make_converter(tmp_path, action)(CsvTable(tmp_path / "joints.csv"), "file")
    np.testing.assert_allclose(actual, [[np.pi / 2, 0.02]], atol=1e-6)


@pytest.mark.parametrize("unit", ["rad/s", "mm", "%"])
def test_declared_unit_of_another_quantity_is_rejected(tmp_path, unit):
    (tmp_path / "joints.csv").write_text(f"time,panda_joint1\ns,{unit}\n0,1\n")
    converter = make_converter(tmp_path, {"joints": "panda_joint1", "units": "radians"})
    with pytest.raises(InputError, match=f"panda_joint1 has the unit '{unit}'"):
        converter(CsvTable(tmp_path / "joints.csv"), "file")
