"""MJCF files, compared with MuJoCo's own kinematics and geometry."""

from importlib.resources import files

import mujoco
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from ioi_lightning import InputError, Robot
from ioi_lightning.recordings.mapping import parse_mapping

TETRAHEDRON = '<mesh name="tetrahedron" vertex="0 0 0  .1 0 0  0 .2 0  0 0 .3"/>'


def write_mjcf(directory, bodies, sections=""):
    path = directory / "robot.xml"
    path.write_text(f"<mujoco>{sections}<worldbody>{bodies}</worldbody></mujoco>")
    return path


def format_floats(values):
    return " ".join(map(str, values))


def make_random_bodies(generator, depth):
    """Return a tree of bodies with 0 to 3 joints each, and random anchors, axes and reference values."""
    joints = ""
    for joint_type in generator.choice(["hinge", "slide"], generator.integers(4)):
        anchor = generator.normal(size=3) * generator.integers(2)
        axis = generator.normal(size=3)
        joints += (
            f'<joint type="{joint_type}" pos="{format_floats(anchor)}" axis="{format_floats(axis)}" '
            f'ref="{generator.uniform(-9, 9)}"/>'
        )
    # Quaternions of 0 and 1 include a pitch of 90 degrees, at which Euler angles are singular.
    quaternion = generator.normal(size=4) if generator.integers(2) else [1, *generator.integers(2, size=3)]
    children = "".join(make_random_bodies(generator, depth - 1) for _ in range(2 if depth else 0))
    pose = f'pos="{format_floats(generator.normal(size=3))}" quat="{format_floats(quaternion)}"'
    return f'<body {pose}>{joints}<geom size=".1"/>{children}</body>'


def assert_poses_match_mujoco(path, q, qpos):
    model = mujoco.MjModel.from_xml_path(str(path))
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    poses = Robot.from_urdf(path).link_poses(np.array(q, float))
    actual = np.stack([poses[model.body(index).name or f"body_{index}"] for index in range(model.nbody)])
    np.testing.assert_allclose(actual[:, :3, 3], data.xpos, atol=1e-5)
    np.testing.assert_allclose(actual[:, :3, :3].reshape(-1, 9), data.xmat, atol=1e-5)
    return data


@pytest.mark.parametrize("seed", range(5))
def test_random_trees_match_mujoco(tmp_path, seed):
    generator = np.random.default_rng(seed)
    path = write_mjcf(tmp_path, make_random_bodies(generator, 2))
    q = generator.normal(size=len(Robot.from_urdf(path).joint_names))
    assert_poses_match_mujoco(path, q, q)


def test_humanoid_matches_mujoco_with_its_free_joint_at_the_initial_pose():
    path = files("gymnasium") / "envs/mujoco/assets/humanoid.xml"
    robot = Robot.from_urdf(path)
    model = mujoco.MjModel.from_xml_path(str(path))
    q = np.random.default_rng(0).uniform(*robot.limits.T)
    assert_poses_match_mujoco(path, q, [*model.qpos0[:7], *q])
    np.testing.assert_allclose(robot.limits, model.jnt_range[1:])
    assert "the free joint of torso is fixed" in robot.description.notes[0]


def test_ball_joint_has_three_intrinsic_euler_angles(tmp_path):
    path = write_mjcf(
        tmp_path, '<body pos="1 2 3"><joint name="hip" type="ball" pos="0 .2 .3"/><geom size="1"/></body>'
    )
    assert Robot.from_urdf(path).joint_names == ["hip_x", "hip_y", "hip_z"]
    angles = [0.3, -0.8, 1.1]
    assert_poses_match_mujoco(path, angles, Rotation.from_euler("XYZ", angles).as_quat(scalar_first=True))


FINGERS = "".join(
    f'<body name="{name}"><joint name="{name}" type="slide" ref="{ref}"/><geom size="1" contype="0"/></body>'
    for name, ref in (("a", 0.1), ("b", 0.2), ("c", 0))
)


@pytest.mark.parametrize(("actuator", "leader"), [("", "a"), ('<motor joint="b"/>', "b")])
def test_coupled_joints_follow_one_leader_and_satisfy_the_constraints(tmp_path, actuator, leader):
    equalities = '<joint joint1="a" joint2="b" polycoef=".3 -2 0 0 0"/><joint joint1="c" joint2="b"/>'
    path = write_mjcf(tmp_path, FINGERS, f"<equality>{equalities}</equality><actuator>{actuator}</actuator>")
    assert Robot.from_urdf(path).joint_names == [leader]
    qpos = {"a": -0.6, "b": 0.7, "c": 0.5}
    data = assert_poses_match_mujoco(path, [qpos[leader]], list(qpos.values()))
    np.testing.assert_allclose(data.efc_pos, [0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("sections", "expected_message"),
    [
        ('<equality><joint name="cam" joint1="a" joint2="b" polycoef="0 1 1 0 0"/></equality>', "cam is not a linear"),
        ('<equality><joint name="lock" joint1="a"/></equality>', "lock is not a linear"),
        ('<include file="absent.xml"/>', "MuJoCo cannot compile it.*absent.xml"),
    ],
)
def test_unsupported_elements_are_rejected_by_name(tmp_path, sections, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Robot.from_urdf(write_mjcf(tmp_path, FINGERS, sections))


def test_scene_objects_and_unsolved_constraints_are_reported(tmp_path):
    scene = '<geom type="plane" size="9 9 1"/><body name="cube"><freejoint/><geom size="1"/></body>'
    equality = '<equality><connect name="loop" body1="a" body2="b" anchor="0 0 0"/></equality>'
    description = Robot.from_urdf(write_mjcf(tmp_path, scene + FINGERS, equality)).description
    assert {link: len(visuals) for link, visuals in description.links.items()} == {"world": 0, "a": 1, "b": 1, "c": 1}
    assert "cube are scene objects" in description.notes[0]
    assert "<connect> loop are not solved" in description.notes[1]


@pytest.mark.parametrize(
    ("geom", "expected_bounds"),
    [
        ('type="box" size=".1 .2 .3" pos="1 0 0"', [(0.9, -0.2, -0.3), (1.1, 0.2, 0.3)]),
        ('type="sphere" size=".1"', [(-0.1,) * 3, (0.1,) * 3]),
        ('type="ellipsoid" size=".1 .2 .3"', [(-0.1, -0.2, -0.3), (0.1, 0.2, 0.3)]),
        ('type="cylinder" size=".1 .3" euler="90 0 0"', [(-0.1, -0.3, -0.1), (0.1, 0.3, 0.1)]),
        ('type="capsule" size=".1" fromto="0 0 0 1 0 0"', [(-0.1, -0.1, -0.1), (1.1, 0.1, 0.1)]),
        ('type="mesh" mesh="tetrahedron" pos="0 0 1"', [(0, 0, 1), (0.1, 0.2, 1.3)]),
        ('type="mesh" mesh="part"', [(0.9, -0.2, -0.3), (1.1, 0.2, 0.3)]),
    ],
)
def test_geoms_have_their_declared_extent(tmp_path, geom, expected_bounds):
    trimesh.creation.box((2, 4, 6)).apply_translation((10, 0, 0)).export(tmp_path / "part.stl")
    assets = f'<asset>{TETRAHEDRON}<mesh file="part.stl" scale=".1 .1 .1"/></asset>'
    vertices = Robot.from_urdf(write_mjcf(tmp_path, f"<body><geom {geom}/></body>", assets)).mesh.vertices
    np.testing.assert_allclose([vertices.min(0), vertices.max(0)], expected_bounds, atol=0.005)


def test_only_visible_geoms_are_drawn_and_own_colours_override_materials(tmp_path):
    geoms = (
        '<geom type="mesh" mesh="tetrahedron" material="red" group="1" contype="0" conaffinity="0"/>'
        '<geom size="1" material="red" rgba="0 0 1 1" group="2"/>'
        '<geom size="1" rgba="0 1 0 1"/><geom size="1" group="3"/><geom size="1" group="1" rgba="1 1 1 0"/>'
    )
    assets = f'<asset>{TETRAHEDRON}<material name="red" rgba="1 0 0 1"/></asset>'
    mesh = Robot.from_urdf(write_mjcf(tmp_path, f"<body>{geoms}</body>", assets)).mesh
    assert np.unique(mesh.colours, axis=0).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_texture_is_sampled_at_the_texture_coordinates_of_an_obj_file(tmp_path):
    Image.fromarray(np.uint8([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (0, 0, 0)]])).save(tmp_path / "paint.png")
    faces = "f 1/1 3/1 2/1\nf 1/1 2/1 4/1\nf 1/1 4/1 3/1\nf 2/1 3/1 4/1\n"
    (tmp_path / "part.obj").write_text(f"v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0.75 0.75\n{faces}")
    assets = '<mesh file="part.obj"/><texture type="2d" file="paint.png"/><material name="paint" texture="paint"/>'
    path = write_mjcf(tmp_path, '<geom type="mesh" mesh="part" material="paint"/>', f"<asset>{assets}</asset>")
    robot = Robot.from_urdf(path)
    assert robot.mesh.colours.tolist() == [[0, 1, 0]] * 4  # In an OBJ file, v = 1 is the top row.
    (tmp_path / "part.obj").write_text(f"v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nvt 0.25 0.75\n{faces}")
    assert Robot.from_urdf(path).fingerprint != robot.fingerprint


def test_mapping_attaches_an_mjcf_part_and_keeps_its_notes(tmp_path):
    write_mjcf(tmp_path, f'<body name="cube"><freejoint/><geom size="1"/></body>{FINGERS}')
    part = {"urdf": "robot.xml", "prefix": "left_", "xyz": [0, 1, 0]}
    content = {"robot": [part], "actions": [{"joints": "left_c", "units": "metres"}]}
    robot = parse_mapping(content, tmp_path / "ioi.yaml").build_robot()
    np.testing.assert_allclose(robot.link_poses([0, 0, 0.5])["left_c"][:3, 3], (0, 1, 0.5))
    assert "cube" in robot.description.notes[0]
