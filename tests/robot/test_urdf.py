"""URDF parsing and mesh loading."""

import numpy as np
import pytest
import trimesh

from ioi_lightning import InputError, Robot
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS, build_orthographic_camera
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.bundled import get_example_robots_directory

COLLADA_TRIANGLE = """<?xml version="1.0" encoding="utf-8"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit name="millimeter" meter="0.001"/><up_axis>Z_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh>
<source id="p"><float_array id="a" count="9">0 0 0 100 0 0 0 200 300</float_array><technique_common>
<accessor source="#a" count="3" stride="3"><param name="X" type="float"/><param name="Y" type="float"/>
<param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>
<triangles count="1"><input semantic="VERTEX" source="#v" offset="0"/><p>0 1 2</p></triangles>
</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="s"><node id="n"><translate>1000 0 0</translate><scale>2 2 2</scale>
<instance_geometry url="#g"/></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#s"/></scene></COLLADA>"""


def write_urdf(directory, body, name="robot.urdf"):
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'<?xml version="1.0" encoding="utf-8"?>\n<robot name="r">{body}</robot>')
    return path


def make_link(*geometries, name="base"):
    visuals = "".join(f"<visual><geometry>{geometry}</geometry></visual>" for geometry in geometries)
    return f'<link name="{name}">{visuals}</link>'


def make_joint(name, joint_type, parent, child, elements=""):
    """Return the XML of a joint and of its child link."""
    links = f'<parent link="{parent}"/><child link="{child}"/>'
    return f'<link name="{child}"/><joint name="{name}" type="{joint_type}">{links}{elements}</joint>'


def compute_mesh_bounds(path):
    vertices = Robot.from_urdf(path).mesh.vertices
    return np.stack([vertices.min(0), vertices.max(0)])


@pytest.mark.parametrize("suffix", ["stl", "STL", "obj", "glb"])
@pytest.mark.parametrize("uri", ["../meshes/box", "package://arm/meshes/box", "package://renamed/meshes/box"])
def test_mesh_is_loaded_and_scaled_for_each_format_and_uri(tmp_path, suffix, uri):
    (tmp_path / "arm/meshes").mkdir(parents=True)
    trimesh.creation.box((2, 4, 6)).export(tmp_path / f"arm/meshes/box.{suffix}", suffix.lower())
    link = make_link(f'<mesh filename="{uri}.{suffix}" scale="0.1 0.2 0.3"/>')
    path = write_urdf(tmp_path, link, "arm/urdf/robot.urdf")
    np.testing.assert_allclose(compute_mesh_bounds(path)[1], (0.1, 0.4, 0.9), atol=1e-6)


def test_collada_unit_and_node_transforms_are_applied(tmp_path):
    (tmp_path / "part.dae").write_text(COLLADA_TRIANGLE)
    path = write_urdf(tmp_path, make_link('<mesh filename="part.dae"/>'))
    np.testing.assert_allclose(compute_mesh_bounds(path), [(1, 0, 0), (1.2, 0.4, 0.6)], atol=1e-6)


def test_all_visuals_of_a_link_are_loaded(tmp_path):
    link = make_link('<box size="2 0.1 0.1"/>', '<cylinder radius="0.1" length="4"/>', '<sphere radius="0.5"/>')
    np.testing.assert_allclose(compute_mesh_bounds(write_urdf(tmp_path, link))[1], (1, 0.5, 2), atol=1e-6)


def test_continuous_joints_unnormalized_axes_and_chained_mimics(tmp_path):
    elements = [
        make_link(),
        make_joint("spin", "continuous", "base", "a", '<limit effort="1" velocity="1"/>'),
        make_joint("slide", "prismatic", "a", "b", '<axis xyz="0 5 0"/><limit lower="0" upper="1"/>'),
        make_joint("m1", "prismatic", "b", "c", '<axis xyz="1 0 0"/><mimic joint="slide" multiplier="2" offset=".1"/>'),
        make_joint("m2", "prismatic", "c", "d", '<mimic joint="m1" multiplier="-3" offset="1"/>'),
        '<transmission name="t"><joint name="spin"/></transmission>',
        '<gazebo reference="a"><material>x</material></gazebo>',
    ]
    robot = Robot.from_urdf(write_urdf(tmp_path, "".join(elements)))
    assert robot.joint_names == ["spin", "slide"]
    assert robot.limits[0].tolist() == [-np.inf, np.inf]
    # The default axis is x. With slide = 0.5, m1 = 1.1 and m2 = -2.3.
    np.testing.assert_allclose(robot.link_poses([np.pi / 2, 0.5])["d"][:3, 3], (-1.2, 0, 0.5), atol=1e-9)


def test_missing_mesh_raises_only_if_its_link_is_drawn(tmp_path):
    body = make_link('<box size="1 1 1"/>') + make_link('<mesh filename="missing.stl"/>', name="arm")
    path = write_urdf(tmp_path, body + '<joint name="j" type="fixed"><parent link="base"/><child link="arm"/></joint>')
    assert set(Robot.from_urdf(path).link_poses(np.zeros(0))) == {"base", "arm"}
    assert len(Robot.from_urdf(path, draw=["b*"]).mesh.faces) == 12
    with pytest.raises(InputError, match="'missing.stl' of link 'arm'"):
        _ = Robot.from_urdf(path).mesh


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<xacro:include xmlns:xacro="http://ros.org/wiki/xacro" filename="a"/>', "-o .*robot_expanded.urdf"),
        (make_link('<box size="${width} 1 1"/>'), "xacro template"),
        (make_link('<box size="0,5 1 1"/>'), "decimal points"),
        ("<link>", "not valid XML"),
        (make_link() + '<xacro:if value="1"><link name="tool"/></xacro:if>', "xacro template"),
        (make_link() + '<xacro:macro name="m"><link name="tool"/></xacro:macro><xacro:m/>', "xacro template"),
        (make_link() + make_link(name="disconnected"), "one tree"),
        (make_link() + make_joint("j", "revolute", "bsae", "a"), "Did you mean 'base'"),
        (make_link() + make_joint("j", "revolute", "base", "a", '<mimic joint="j"/>'), "joint to mimic"),
    ],
)
def test_invalid_urdf_raises_with_the_cause(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        Robot.from_urdf(write_urdf(tmp_path, body))


def test_editing_a_mesh_invalidates_the_cache_and_the_fingerprint(tmp_path):
    path = write_urdf(tmp_path, make_link('<mesh filename="box.stl"/>'))
    fingerprints = set()
    for size in (2, 4):
        trimesh.creation.box((size, size, size)).export(tmp_path / "box.stl")
        assert compute_mesh_bounds(path)[1, 0] == size / 2
        fingerprints.add(Robot.from_urdf(path).fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.slow
@pytest.mark.parametrize("urdf", ["panda_description/urdf/panda.urdf", "baxter_description/urdf/baxter.urdf"])
def test_decimation_preserves_silhouettes_and_contrast(urdf):
    path = get_example_robots_directory() / urdf
    decimated = Robot.from_urdf(path, max_faces=1500)
    original = Robot.from_urdf(path, max_faces=10**7)
    assert len(decimated.mesh.faces) < len(original.mesh.faces) / 2
    poses = original.forward_kinematics(original.limits.mean(1)[None])
    bounds = original.mesh.compute_bounds(poses)
    output = Renderer()(decimated.mesh, poses, build_orthographic_camera("front", bounds, (64, 64)))
    assert abs(output.rgb[output.parts >= 0].mean() - output.rgb[output.parts < 0].mean()) > 90
    for view in ORTHOGRAPHIC_VIEWS:
        camera = build_orthographic_camera(view, bounds, (128, 128))
        actual = Renderer()(decimated.mesh, poses, camera).parts >= 0
        expected = Renderer()(original.mesh, poses, camera).parts >= 0
        assert (actual & expected).sum() / (actual | expected).sum() > 0.97
