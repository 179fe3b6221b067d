"""Drafted mappings are valid and convert the signals as expected."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from ioi_lightning.errors import InputError
from ioi_lightning.media.video import write_mp4
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import parse_mapping
from ioi_lightning.recordings.mapping_draft import check_arm_count, draft_mapping
from ioi_lightning.recordings.robot_types import infer_robot_name
from tests.recordings.samples import SO101_JOINT_NAMES

BIMANUAL_COLUMNS = [f"{side}_{name}.pos" for side in ("left", "right") for name in SO101_JOINT_NAMES]


def make_episode(states, column_names=()):
    states = np.array(states)
    signals = {"observation.state": states}
    for index, name in enumerate(column_names):
        signals[f"observation.state/{name}"] = states[:, [index]]
    return Episode("0", len(states), Path("file"), lambda: signals, {})


def build_converter(draft):
    mapping = parse_mapping(yaml.safe_load(draft), Path("draft"))
    return ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)


def draft_and_convert(states_by_episode, column_names=()):
    """Return the draft's text, and the joint positions in degrees, by name, that it gives for all episodes."""
    episodes = [make_episode(states, column_names) for states in states_by_episode]
    text = draft_mapping(episodes, "so101")
    converter = build_converter(text)
    joints = np.concatenate([converter(episode.signals(), "file") for episode in episodes])
    return text, dict(zip(converter.embodiment.joint_names, np.degrees(joints).T))


@pytest.mark.parametrize("column_names", [(), BIMANUAL_COLUMNS])
def test_both_arms_of_a_bimanual_robot_are_drafted(column_names):
    text, joints = draft_and_convert([[np.arange(12.0), 20 + np.arange(12.0)]], column_names)
    assert len(joints) == 12
    assert "ioi calibrate" in text
    np.testing.assert_allclose([joints["left_elbow_flex"], joints["right_elbow_flex"]], [[2, 22], [8, 28]])


def test_servo_ticks_are_converted_at_4096_per_revolution():
    text, joints = draft_and_convert([[[2048.0] * 6, [3072.0] * 6]], [f"{name}.pos" for name in SO101_JOINT_NAMES])
    assert "servo ticks" in text
    np.testing.assert_allclose(joints["wrist_flex"], [0, 90], atol=0.01)


def test_units_and_gripper_span_are_inferred_from_all_episodes():
    _, joints = draft_and_convert([[[0.0] * 6, [1.0] * 6], [[2.0] * 6, [50.0] * 6]])
    np.testing.assert_allclose(joints["shoulder_pan"], [0, 1, 2, 50])
    np.testing.assert_allclose(joints["gripper"][[0, -1]], [-10, 100], atol=0.01)


def test_unused_columns_are_listed():
    text, _ = draft_and_convert([[np.zeros(8), np.ones(8)]])
    assert "Not used: observation.state[6], observation.state[7]" in text


def test_legacy_lerobot_columns_get_the_legacy_offsets():
    states = [[0, 180, 170, 0, 0, 0], [0, 90, 90, 0, 0, 0]]
    _, joints = draft_and_convert([states], [f"main_{name}" for name in SO101_JOINT_NAMES])
    np.testing.assert_allclose([joints["shoulder_lift"], joints["elbow_flex"]], [[-90, 0], [80, 0]], atol=0.01)


@pytest.mark.parametrize(("prefix", "expected"), [("main_", True), ("", False)])
def test_draft_without_a_robot_suggests_so101_older_only_for_legacy_columns(prefix, expected):
    episode = make_episode(np.zeros((2, 6)), [prefix + name for name in SO101_JOINT_NAMES])
    assert ("so101_older" in draft_mapping([episode], None)) == expected


def write_parallel_jaw_robot(directory, second_axis, second_limits, mimic=""):
    """Return a URDF with two revolute joints and two numbered fingers, which are 7 cm apart when open."""
    elements = ['<link name="link0"/>']
    for index, parent, kind, axis, (lower, upper), extra in [
        (1, 0, "revolute", "0 0 1", (-3, 3), ""),
        (2, 1, "revolute", "1 0 0", (-3, 3), ""),
        (3, 2, "prismatic", "0 1 0", (0, 0.035), ""),
        (4, 2, "prismatic", second_axis, second_limits, mimic),
    ]:
        elements.append(
            f'<link name="link{index}"/><joint name="joint{index}" type="{kind}"><parent link="link{parent}"/>'
            f'<child link="link{index}"/><axis xyz="{axis}"/><limit lower="{lower}" upper="{upper}"/>{extra}</joint>'
        )
    path = directory / "robot.urdf"
    path.write_text(f'<robot name="robot">{"".join(elements)}</robot>')
    return str(path)


@pytest.mark.parametrize(
    "second_finger",
    [("0 1 0", (-0.035, 0)), ("0 -1 0", (0, 0.035)), ("0 1 0", (-0.035, 0), '<mimic joint="joint3" multiplier="-1"/>')],
)
@pytest.mark.parametrize(
    ("opened", "column_names"),
    [(0.035, ()), (0.07, ()), (1, ()), (70, ()), (100, ["joint1.pos", "joint2.pos", "gripper.pos"])],
)
def test_one_column_moves_both_fingers_in_opposite_directions(tmp_path, second_finger, opened, column_names):
    episode = make_episode([[0, 0, 0], [0, 0, opened]], column_names)
    converter = build_converter(draft_mapping([episode], write_parallel_jaw_robot(tmp_path, *second_finger)))
    joints = converter(episode.signals(), "file")
    finger_positions = [converter.embodiment.pose_of(link, joints)[:, 1, 3] for link in ("link3", "link4")]
    np.testing.assert_allclose(finger_positions, [[0, 0.035], [0, -0.035]], atol=1e-6)


@pytest.mark.parametrize(
    ("state", "expected"),
    [([1, 2, 0.01, -0.02], [1, 2, 0.01, -0.02]), ([1, 2, 0.06] * 2, [1, 2, 0.03, -0.03] * 2)],
)
def test_fingers_with_a_column_each_and_on_two_arms(tmp_path, state, expected):
    episode = make_episode([state])
    converter = build_converter(draft_mapping([episode], write_parallel_jaw_robot(tmp_path, "0 1 0", (-0.035, 0))))
    np.testing.assert_allclose(converter(episode.signals(), "file"), [expected])


@pytest.mark.parametrize(
    ("robot_type", "maximum", "expected_units"),
    [
        ("so101_follower", 60, None),
        ("so101_follower", 104, "degrees"),
        ("so101_follower", 1.5, "radians"),
        ("so_follower", 99, "degrees"),
        ("so_follower", 100, None),
        ("", 60, "degrees"),
    ],
)
def test_robot_type_decides_between_degrees_and_percentages(robot_type, maximum, expected_units):
    episode = make_episode([[0] * 6, [maximum] * 6], [f"{name}.pos" for name in SO101_JOINT_NAMES])
    action = yaml.safe_load(draft_mapping([episode], "so101", robot_type))["actions"][0]
    assert action.get("units") == expected_units
    assert action.get("span") == (None if expected_units else [-100, 100])


def test_robot_type_selects_only_bundled_robots():
    robot_types = ["bi_so101_follower", "so_follower", "SO-100", "Franka", "franka_robotiq", "lekiwi", "sobit", ""]
    assert list(map(infer_robot_name, robot_types)) == ["so101"] * 3 + ["panda"] + [None] * 4


@pytest.mark.parametrize("column_names", [(), BIMANUAL_COLUMNS])
def test_bundled_mapping_for_one_arm_is_rejected_for_two(column_names):
    episodes = [make_episode(np.zeros((2, 12)), column_names)]
    with pytest.raises(InputError, match="ioi inspect 'my data' --robot so101 --draft"):
        check_arm_count("so101_older", episodes, "my data")
    check_arm_count("so101_mine.yaml", episodes, "my data")
    check_arm_count("so101_older", [make_episode(np.zeros((2, 6)))], "my data")


def test_finger_column_of_a_joint_vector_is_preferred_to_a_gripper_signal():
    joints = np.array([[0, 0, 0, -1, 0, 1, 0, width, width] for width in (0.02, 0.03)])
    signals = {"joint_position": joints, "gripper_pos": np.array([[1.0], [0.0]])}
    converter = build_converter(draft_mapping([Episode("0", 2, Path("file"), lambda: signals, {})], "panda"))
    np.testing.assert_allclose(converter(signals, "file"), joints[:, :8])


@pytest.mark.parametrize(("width", "expected"), [(14, True), (7, False)])
def test_draft_without_a_robot_suggests_robotwin_only_for_its_state_width(width, expected):
    assert ("RoboTwin" in draft_mapping([make_episode(np.zeros((2, width)))], None)) == expected


def test_inspect_writes_its_draft_and_never_replaces_an_edit(tmp_path, run_cli, run_cli_expect_error):
    data = tmp_path / "data"
    write_mp4(data / "take.mp4", np.random.default_rng(0).integers(0, 255, (4, 16, 16, 3), np.uint8), 10)
    np.savetxt(data / "take.csv", np.eye(4, 6), delimiter=",", header=",".join(SO101_JOINT_NAMES), comments="")
    draft_file = tmp_path / "draft.yaml"
    run_cli("inspect", data, "--draft", draft_file)
    assert draft_file.read_text() == draft_mapping(open_recording(str(data))[1].episodes, None) + "\n"
    draft_file.write_text("edited")
    assert "another --draft" in run_cli_expect_error("inspect", data, "--draft", draft_file)
