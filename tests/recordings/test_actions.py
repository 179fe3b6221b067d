"""Conversion of recorded signals to joint positions."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ioi_lightning import InputError
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import load_mapping, parse_mapping
from tests.recordings.samples import make_panda_joints

ARM_ACTION = {"read": "q", "joints": "panda_joint1..7"}
ARM_JOINTS = make_panda_joints(2)[:, :7]
ROTATION_ENCODERS = {
    "fixed_xyz": lambda rotation: rotation.as_euler("xyz"),
    "moving_zyx": lambda rotation: rotation.as_euler("xyz")[:, ::-1],
    "moving_xyz": lambda rotation: rotation.as_euler("zyx")[:, ::-1],
    "axis_angle": lambda rotation: rotation.as_rotvec(),
    "quat_xyzw": lambda rotation: rotation.as_quat(),
    "quat_wxyz": lambda rotation: np.roll(rotation.as_quat(), 1, 1),
    "columns_6d": lambda rotation: np.concatenate([rotation.as_matrix()[..., 0], rotation.as_matrix()[..., 1]], 1),
}


def make_converter(directory, *actions, robot="panda"):
    mapping = parse_mapping({"robot": robot, "actions": list(actions)}, directory / "mapping.yaml")
    return ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)


def test_units_scale_and_offset_are_applied(tmp_path):
    signs = [1, -1, 1, 1, 1, 1, 1]
    converter = make_converter(tmp_path, ARM_ACTION | {"units": "degrees", "scale": signs, "offset": 0.1})
    signals = {"q": np.degrees(ARM_JOINTS - 0.1) * signs}
    np.testing.assert_allclose(converter(signals, "file"), ARM_JOINTS, atol=1e-12)


@pytest.mark.parametrize("leads", [0, 1])
def test_deltas_are_integrated_with_the_declared_alignment(tmp_path, leads):
    expected = ARM_JOINTS + np.random.default_rng(0).normal(0, 0.01, ARM_JOINTS.shape)
    deltas = np.diff(expected, axis=0)
    unused_row = np.full((1, 7), 0.5)
    signals = {"q": np.concatenate([deltas, unused_row] if leads else [unused_row, deltas]), "state": expected}
    action = ARM_ACTION | {"units": "radians", "delta": True, "leads": leads, "start": "state"}
    np.testing.assert_allclose(make_converter(tmp_path, action)(signals, "file"), expected, atol=1e-12)


@pytest.mark.parametrize("rotation_format", ROTATION_ENCODERS)
def test_two_arms_track_world_poses_in_each_rotation_format(tmp_path, rotation_format):
    parts = [
        {"urdf": "panda", "prefix": "l_", "xyz": [0, 0.5, 0]},
        {"urdf": "panda", "prefix": "r_", "xyz": [0.2, -0.5, 0.1], "rpy": [0, 0, 1]},
    ]
    pose_action = {
        "units": "millimetres",
        "rotation": rotation_format,
        "start": ARM_JOINTS[0].tolist(),
        "tool": {"xyz": [0, 0, 0.1034]},
    }
    actions = [pose_action | {"read": side, "link": f"{side}_panda_hand"} for side in "lr"]
    actions.append({"read": "gripper", "joints": "l_panda_finger_joint1", "span": [0, 100]})
    converter = make_converter(tmp_path, *actions, robot=parts)
    embodiment = converter.embodiment
    expected_joints = np.column_stack([ARM_JOINTS, ARM_JOINTS[::-1], np.full(len(ARM_JOINTS), 0.01)])
    signals = {"gripper": np.full((len(ARM_JOINTS), 1), 25)}
    for side in "lr":
        poses = embodiment.pose_of(f"{side}_panda_hand_tcp", expected_joints)
        rotations = ROTATION_ENCODERS[rotation_format](Rotation.from_matrix(poses[:, :3, :3]))
        signals[side] = np.column_stack([1000 * poses[:, :3, 3], rotations])

    actual_joints = converter(signals, "file")
    for link in ("l_panda_rightfinger", "r_panda_hand"):
        expected = embodiment.pose_of(link, expected_joints)
        np.testing.assert_allclose(embodiment.pose_of(link, actual_joints), expected, atol=1e-4)


def test_attached_part_moves_with_its_parent_link(tmp_path, panda):
    tool = {"urdf": "so101", "prefix": "tool_", "parent": "panda_link8", "xyz": [0, 0, 0.2]}
    embodiment = make_converter(tmp_path, ARM_ACTION | {"units": "radians"}, robot=["panda", tool]).embodiment
    actual = embodiment.pose_of("tool_base_link", ARM_JOINTS)[..., 3]
    expected = panda.link_poses(make_panda_joints(2))["panda_link8"].numpy() @ (0, 0, 0.2, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_unreachable_pose_is_reported_with_its_frame_and_residual(tmp_path):
    poses = np.tile([0.4, 0, 0.4, np.pi, 0, 0], (5, 1))
    poses[3, 0] = 1.5
    action = {"read": "pose", "link": "panda_link8", "units": "metres", "rotation": "fixed_xyz"}
    with pytest.raises(InputError, match=r"file, frame 3: .* residual is \d{3}\.\d mm"):
        make_converter(tmp_path, action)({"pose": poses}, "file")


def test_small_limit_violation_is_not_clamped(tmp_path):
    converter = make_converter(tmp_path, {"read": "q", "joints": "panda_joint1", "units": "radians"})
    assert converter({"q": np.array([[2.95]])}, "file") == 2.95


@pytest.mark.parametrize(
    ("action", "values", "message"),
    [
        (ARM_ACTION | {"units": "radians"}, np.degrees(ARM_JOINTS), "panda_joint1 is .* may be degrees"),
        (ARM_ACTION | {"units": "radians"}, -ARM_JOINTS, "panda_joint4 is .* sign may be reversed"),
        ({"read": "q", "joints": "panda_finger_joint1", "units": "metres"}, np.array([[0], [1]]), "a fraction of"),
        ({"read": "q", "joints": "panda_finger_joint1", "units": "metres"}, np.array([[0], [40]]), "be millimetres"),
        (ARM_ACTION | {"units": "radians", "delta": True, "leads": 1, "start": "q"}, ARM_JOINTS, "deltas drift"),
        (ARM_ACTION | {"units": "radians"}, ARM_JOINTS[:, :6], "6 column.* 7 joint"),
        (ARM_ACTION, ARM_JOINTS, "declare either 'units'"),
        (ARM_ACTION | {"units": "radians", "delta": True}, ARM_JOINTS, "'start', and 'leads'"),
        (ARM_ACTION | {"unit": "radians"}, ARM_JOINTS, "Did you mean 'actions.0.units'"),
        (ARM_ACTION | {"units": "radians", "joints": "panda_joint0..6"}, ARM_JOINTS, "joint 'panda_joint0'"),
        ({"read": "q", "link": "panda_hand", "units": "metres"}, ARM_JOINTS, "'rotation'"),
    ],
)
def test_wrong_mapping_raises_with_the_likely_cause(tmp_path, action, values, message):
    with pytest.raises(InputError, match=message):
        make_converter(tmp_path, action)({"q": values}, "file")


def test_so101_percentages_map_to_the_joint_limits():
    mapping = load_mapping("so101_percent")
    robot = mapping.build_robot()
    converter = ActionConverter(robot, mapping.actions, {})
    names = converter.embodiment.joint_names
    signals = {
        f"observation.state/{name}.pos": np.linspace([0 if name == "gripper" else -100], [100], 3) for name in names
    }
    np.testing.assert_allclose(converter(signals, "file")[::2].T, robot.limits[robot.get_joint_indices(names)])


@pytest.mark.parametrize(
    ("lag", "expected"), [(2, [0, 0, 0, 1, 2]), (-1, [1, 2, 3, 4, 4]), (0.25, [0, 0.75, 1.75, 2.75, 3.75])]
)
def test_lag_shifts_the_rows_unless_a_state_is_given(tmp_path, lag, expected):
    converter = make_converter(tmp_path, {"read": "q", "joints": "panda_joint1", "units": "degrees", "lag": lag})
    signals = {"q": np.arange(5.0)[:, None]}
    np.testing.assert_allclose(np.degrees(converter(signals, "file"))[:, 0], expected)
    np.testing.assert_allclose(np.degrees(converter(signals, "file", {"panda_joint1": 0})), signals["q"])


def test_lag_interpolates_the_short_way_across_an_angle_wraparound(tmp_path):
    converter = make_converter(tmp_path, {"read": "q", "joints": "panda_joint1", "units": "radians", "lag": 0.4})
    np.testing.assert_allclose(converter({"q": np.array([[3.1], [-3.1]])}, "file")[:, 0], [3.1, 3.15], atol=1e-3)
