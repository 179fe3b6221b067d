"""The up axis of glTF meshes."""

import numpy as np
import pytest
import trimesh

from ioi_lightning import InputError, Robot

BOUNDS_BY_UP_AXIS = {"y": [(-0.1, 0, -0.2), (0.1, 1, 0.2)], "z": [(-0.1, -0.2, 0), (0.1, 0.2, 1)]}
REFERENCES = {
    "collision": '<collision><origin xyz="0 0 .5"/><geometry><box size=".2 .4 1"/></geometry></collision></link>',
    "joint": '</link><link name="tip"/><joint name="elbow" type="continuous"><parent link="post"/><child link="tip"/>'
    '<origin xyz="0 0 1"/></joint>',
    "none": '<collision><geometry><mesh filename="absent.stl"/></geometry></collision></link>',
}


def load_post(directory, up_axis, reference, robot_attributes="", scale="1 1 1"):
    """Return a robot whose link is a post of 1 m along z, from a file in which the post is along ``up_axis``."""
    trimesh.creation.box(bounds=BOUNDS_BY_UP_AXIS[up_axis]).export(directory / "post.glb")
    visual = f'<visual><geometry><mesh filename="post.glb" scale="{scale}"/></geometry></visual>'
    path = directory / "post.urdf"
    path.write_text(f'<robot name="post" {robot_attributes}><link name="post">{visual}{REFERENCES[reference]}</robot>')
    return Robot.from_urdf(path)


def compute_bounds(robot):
    return [robot.mesh.vertices.min(0), robot.mesh.vertices.max(0)]


@pytest.mark.parametrize(
    ("up_axis", "reference"), [("y", "collision"), ("y", "joint"), ("z", "collision"), ("z", "joint"), ("z", "none")]
)
def test_up_axis_is_inferred_and_reported(tmp_path, up_axis, reference):
    robot = load_post(tmp_path, up_axis, reference)
    np.testing.assert_allclose(compute_bounds(robot), BOUNDS_BY_UP_AXIS["z"], atol=1e-6)
    assert f"read with {up_axis.upper()} up" in robot.description.notes[0]


def test_declared_up_axis_overrides_the_inference_and_changes_the_fingerprint(tmp_path):
    sideways = load_post(tmp_path, "y", "collision", 'gltf_up="z"')
    np.testing.assert_allclose(compute_bounds(sideways), BOUNDS_BY_UP_AXIS["y"], atol=1e-6)
    assert not sideways.description.notes
    assert sideways.fingerprint != load_post(tmp_path, "y", "collision").fingerprint
    with pytest.raises(InputError, match='gltf_up="x" must be'):
        load_post(tmp_path, "y", "none", 'gltf_up="x"')


def test_scale_applies_along_the_axes_of_the_urdf(tmp_path):
    robot = load_post(tmp_path, "y", "none", 'gltf_up="y"', scale="1 2 3")
    np.testing.assert_allclose(compute_bounds(robot)[1], (0.1, 0.4, 3), atol=1e-6)
