"""Depth maps, computed from the face indices that either rasterizer returns."""

from __future__ import annotations

import numpy as np

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer


def render_depth(renderer: Renderer, mesh: Mesh, world_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """Return (T, H, W) z-depth in metres at the pixel centers of a perspective ``camera``. Background is infinite."""
    camera = camera.broadcast(len(world_from_part))
    camera_from_part = camera.transform_poses(world_from_part)
    face_indices = renderer.rasterize(mesh, camera_from_part, camera)
    depth = np.full(face_indices.shape, np.inf)
    for frame, face_image in enumerate(face_indices):
        rows, columns = np.nonzero(face_image >= 0)
        faces = face_image[rows, columns]
        poses = camera_from_part[frame, mesh.face_parts[faces]]
        rotations = poses[:, :3, :3]
        # Intersect each pixel's ray with the plane of its face.
        normals = np.einsum("nij,nj->ni", rotations, mesh.normals[faces])
        plane_points = np.einsum("nij,nj->ni", rotations, mesh.vertices[mesh.faces[faces, 0]]) + poses[:, :3, 3]
        pixels = np.column_stack([columns + 0.5, rows + 0.5, np.ones(len(rows))])
        rays = pixels @ np.linalg.inv(camera.intrinsics[frame]).T
        depth[frame, rows, columns] = (normals * plane_points).sum(1) / (normals * rays).sum(1)
    return depth
