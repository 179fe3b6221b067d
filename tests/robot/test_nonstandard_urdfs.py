"""Malformed URDFs and meshes that other tools accept, and the resolution of colours."""

from dataclasses import asdict

import numpy as np
import pytest
import trimesh
from PIL import Image

from ioi_lightning import InputError, Robot
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS, build_orthographic_camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.urdf import read_urdf

BOX = '<box size="0.1 0.1 0.1"/>'
RED_MATERIAL = '<material name="red"><color rgba="1 0 0 1"/></material>'
TRIANGLE_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0.5 0.5\nusemtl m\nf 1/1 2/1 3/1\n"


def make_urdf(arm_geometry=BOX, arm_material="", base_material=""):
    return f"""<robot name="r">
<link name="base"><visual><geometry><box size="1 1 1"/></geometry>{base_material}</visual></link>
<link name="手臂"><visual><geometry>{arm_geometry}</geometry>{arm_material}</visual></link>
<joint name="j" type="continuous"><parent link="base"/><child link="手臂"/><origin xyz="0 0 1"/></joint>
</robot>"""


def load_robot(directory, files, urdf="robot.urdf"):
    """Write ``files`` and load ``urdf``. A file's content is text, bytes, or the RGB tuple of a uniform image."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", (4, 4), content).save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Robot.from_urdf(directory / urdf)


def load_grey_robot(directory, base_level, arm_level):
    base_material, arm_material = (
        f'<material name="grey{level}"><color rgba="{level} {level} {level} 1"/></material>'
        for level in (base_level, arm_level)
    )
    return load_robot(directory, {"robot.urdf": make_urdf(BOX, arm_material, base_material)})


def get_arm_colours(robot):
    colours = robot.mesh.colours[robot.mesh.face_parts == 1]
    return np.unique(colours.astype(float).round(2), axis=0).tolist()


URDF = make_urdf()
EQUIVALENT_URDFS = {
    "default namespace": URDF.replace("<robot ", '<robot xmlns="http://www.ros.org" '),
    "xacro as the default namespace": URDF.replace("<robot ", '<robot xmlns="http://ros.org/wiki/xacro" '),
    "undeclared prefix": URDF.replace("</robot>", '<gazebo><sensor:camera drake:x="1"/></gazebo></robot>'),
    "GBK": ('<?xml version="1.0" encoding="GB2312"?>' + URDF).encode("gb2312"),
    "UTF-16": ('<?xml version="1.0" encoding="UTF-16"?>' + URDF).encode("utf-16"),
    "comment before the declaration": '<!-- licence -->\n<?xml version="1.0"?>' + URDF,
    "hyphens in a comment": URDF.replace("<link", "<!-- -- arm ---- --><link", 1),
    "Latin-1 in a comment": URDF.encode().replace(b"<link", b"<!-- 90\xb0 --><link", 1),
    "unexpanded xacro tag": make_urdf(arm_material="<xacro:colour/>"),
    "unused macro": URDF.replace("</robot>", '<xacro:macro name="m"><link name="x"/></xacro:macro></robot>'),
}


@pytest.mark.parametrize("variant", EQUIVALENT_URDFS)
def test_nonstandard_xml_gives_the_same_robot(variant, tmp_path, caplog):
    expected = load_robot(tmp_path, {"robot.urdf": URDF})
    actual = load_robot(tmp_path, {"robot.urdf": EQUIVALENT_URDFS[variant]})
    assert actual.link_names == ["base", "手臂"]
    assert actual.fingerprint == expected.fingerprint
    assert len(actual.mesh.faces) == 24
    assert ("xacro:" in caplog.text) == (variant in ("unexpanded xacro tag", "unused macro"))


def test_truncated_urdf_is_rejected(tmp_path):
    for length in range(1, len(URDF), 7):
        with pytest.raises(InputError, match="not valid XML"):
            load_robot(tmp_path, {"robot.urdf": URDF[:length]})


def test_undeclared_world_link_is_the_root(tmp_path):
    mount = '<joint name="w" type="fixed"><parent link="world"/><child link="base"/><origin xyz="2 0 0"/></joint>'
    robot = load_robot(tmp_path, {"robot.urdf": URDF.replace("</robot>", mount + "</robot>")})
    assert robot.link_poses([0.0])["手臂"][:3, 3].tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "uri",
    [
        "package://big/models/arm/meshes/a.obj",
        "$(find arm)/meshes/a.obj",
        "file:///home/someone/arm/meshes/a.obj",
        r"C:\robots\arm\meshes\A.OBJ",
        "meshes/a.obj",
    ],
)
def test_mesh_is_resolved_by_a_suffix_of_its_uri(uri, tmp_path):
    files = {
        "arm/urdf/r.urdf": make_urdf(f'<mesh filename="{uri}"/>'),
        "arm/meshes/a.obj": TRIANGLE_OBJ,
        "arm/urdf/a.obj": "",
    }
    assert len(load_robot(tmp_path, files, "arm/urdf/r.urdf").mesh.faces) == 13


@pytest.mark.parametrize("content", [b"", bytes(80), bytes(84), b"solid tip\nendsolid tip\n"])
def test_empty_mesh_is_skipped_with_a_note(content, tmp_path, caplog):
    robot = load_robot(tmp_path, {"robot.urdf": make_urdf('<mesh filename="a.STL"/>'), "a.STL": content})
    assert len(robot.mesh.faces) == 12
    assert "a.STL is empty" in caplog.text


def test_truncated_mesh_is_not_treated_as_empty(tmp_path):
    content = trimesh.creation.box().export(None, "stl")[:300]
    robot = load_robot(tmp_path, {"robot.urdf": make_urdf('<mesh filename="a.stl"/>'), "a.stl": content})
    with pytest.raises(InputError, match="a.stl contains no readable triangles"):
        _ = robot.mesh


@pytest.mark.parametrize(
    ("material_files", "expected"),
    [
        ({"m/a.mtl": "newmtl m\nKd 0 0 1"}, [0, 0, 1]),
        ({"m/a.mtl": "newmtl m\nmap_Kd ../art/t.png", "art/t.png": (0, 255, 0)}, [0, 1, 0]),
        ({"m/a.mtl": "newmtl m\nmap_Kd C:\\art\\t.png", "materials/textures/t.png": (0, 255, 0)}, [0, 1, 0]),
        ({"m/a.mtl": "newmtl m\nKd 1 1 1\nmap_Kd missing.png"}, [1, 0, 0]),
        ({"m/a.mtl": "newmtl m\nKd 0.8 0.8 0.8"}, [1, 0, 0]),
        ({}, [1, 0, 0]),
    ],
)
def test_mesh_colour_overrides_urdf_colour_unless_missing_or_default(material_files, expected, tmp_path):
    files = {
        "robot.urdf": make_urdf('<mesh filename="m/a.obj"/>', RED_MATERIAL),
        "m/a.obj": "mtllib a.mtl\n" + TRIANGLE_OBJ,
    }
    assert get_arm_colours(load_robot(tmp_path, material_files | files)) == [expected]


def test_urdf_texture_is_applied_and_changes_the_fingerprint(tmp_path):
    urdf = make_urdf(BOX, '<material name="k"/>', '<material name="k"><texture filename="t.png"/></material>')
    fingerprints = set()
    for colour in ((0, 0, 255), (0, 255, 0)):
        robot = load_robot(tmp_path, {"robot.urdf": urdf, "t.png": colour})
        assert get_arm_colours(robot) == [[value / 255 for value in colour]]
        fingerprints.add(robot.fingerprint)
    assert len(fingerprints) == 2


def test_colour_overrides_are_applied_and_validated(tmp_path):
    original = load_robot(tmp_path, {"robot.urdf": make_urdf(arm_material=RED_MATERIAL)})
    recoloured = Robot(read_urdf(tmp_path / "robot.urdf"), colours={"*": (0, 0, 1), "手*": (0, 1, 0)})
    assert get_arm_colours(recoloured) == [[0, 1, 0]]
    assert recoloured.mesh.colours[0].tolist() == [0, 0, 1]
    assert recoloured.fingerprint != original.fingerprint
    for colours, message in (({"bsae": (0, 0, 0)}, "Did you mean 'base'"), ({"*": (255, 0, 0)}, "from 0 to 1")):
        with pytest.raises(InputError, match=message):
            Robot(original.description, colours=colours)


@pytest.mark.parametrize("seed", range(10))
def test_every_link_contrasts_with_the_background(seed, tmp_path):
    grey_levels = (0.1, 0.9) if seed == 0 else np.random.default_rng(seed).uniform(size=2)
    robot = load_grey_robot(tmp_path, *grey_levels)
    poses = robot.forward_kinematics([[0.0]])
    bounds = np.array([[-2.0] * 3, [2.0] * 3])
    for view in ORTHOGRAPHIC_VIEWS:
        output = Renderer(samples=1)(robot.mesh, poses, build_orthographic_camera(view, bounds, (64, 64)))
        foreground = output.rgb[output.parts >= 0].astype(int)
        background = output.rgb[0, 0, 0]
        assert np.abs(foreground - background).max(1).min() >= 25


def test_background_colour_is_stored_and_has_a_default_for_older_files(tmp_path, panda):
    mesh = load_grey_robot(tmp_path, 0.1, 0.9).mesh
    np.savez(tmp_path / "mesh.npz", **asdict(mesh))
    arrays = dict(np.load(tmp_path / "mesh.npz"))
    assert Mesh(**arrays).background_colour == mesh.background_colour != (0.85,) * 3
    older_arrays = {name: arrays[name] for name in ("vertices", "faces", "colours", "parts")}
    assert Mesh(**older_arrays).background_colour == (0.85,) * 3
    assert panda.mesh.background_colour == (0.25,) * 3  # The published results depend on this value.
