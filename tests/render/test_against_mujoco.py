import mujoco
import numpy as np
import pytest

from ioi_lightning.render.camera import Camera, look_at
from ioi_lightning.render.renderer import Renderer

SIZE = (60, 90)


def cast_rays(mesh, world_from_part, camera, position):
    """Return the part that MuJoCo's ray through each pixel center hits, or -1."""
    poses = world_from_part[mesh.parts]
    world_vertices = np.einsum("vij,vj->vi", poses[:, :3, :3], mesh.vertices) + poses[:, :3, 3]
    spec = mujoco.MjSpec()
    parts = np.unique(mesh.parts)
    for part in parts:
        vertex_indices, faces = np.unique(mesh.faces[mesh.face_parts == part], return_inverse=True)
        spec.add_mesh(
            name=str(part),
            uservert=world_vertices[vertex_indices].ravel(),
            userface=faces.ravel(),
            inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL,
        )
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=str(part), contype=0, conaffinity=0)
    model = spec.compile()
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)

    hit_parts = np.full(SIZE, -1)
    geom_id = np.zeros(1, np.int32)
    for row, column in np.ndindex(SIZE):
        ray = camera.rotation.T @ np.linalg.solve(camera.intrinsics, (column + 0.5, row + 0.5, 1))
        if mujoco.mj_ray(model, data, position, ray, None, True, -1, geom_id) >= 0:
            hit_parts[row, column] = parts[geom_id[0]]
    return hit_parts


@pytest.mark.parametrize("position", np.array([(1.1, 0.7, 0.9), (0.3, -0.35, 0.6)]))
def test_perspective_render_matches_ray_casting(panda, position):
    poses = panda.forward_kinematics([[0.4, 0.2, 0, -1.9, 0.3, 2.1, 0.8, 0.04]])
    camera = Camera.from_parameters([70, 64, 52, 25], look_at(position, np.array([0.3, 0.1, 0.45])), SIZE)
    expected = cast_rays(panda.mesh, poses[0], camera, position)
    actual = Renderer(samples=1)(panda.mesh, poses, camera).parts[0]
    assert (expected >= 0).mean() > 0.05
    is_covered = (actual >= 0) | (expected >= 0)
    assert (actual == expected)[is_covered].mean() >= 0.99
