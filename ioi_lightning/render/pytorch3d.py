"""The pytorch3d rasterizer backend. It runs on CUDA if a GPU is available."""

from __future__ import annotations

import numpy as np
import torch
from pytorch3d.renderer.mesh import rasterize_meshes
from pytorch3d.structures import Meshes

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh

_MAX_BATCH_BYTES = 2**31
_MAX_BIN_COUNT = 16 * 16
"""The CUDA rasterizer divides an image into at most this many bins, each with a buffer of int32 face indices."""


def rasterize(mesh: Mesh, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """Return (T, H, W) indices of the nearest face at each pixel center, or -1. See ``native.rasterize``.

    All frames are rasterized in one call, unless that would take more than about ``_MAX_BATCH_BYTES`` of memory.
    """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    height, width = camera.size
    bytes_per_face = 200 + (8 * _MAX_BIN_COUNT if device == "cuda" else 0)
    bytes_per_frame = 250 * len(mesh.vertices) + bytes_per_face * len(mesh.faces) + 50 * height * width
    batch_size = max(_MAX_BATCH_BYTES // bytes_per_frame, 1)
    face_indices = np.empty((len(camera_from_part), height, width), np.int32)
    for start in range(0, len(face_indices), batch_size):
        frames = slice(start, start + batch_size)
        face_indices[frames] = _rasterize_batch(mesh, camera_from_part[frames], camera.select(frames), device)
    return face_indices


def _rasterize_batch(mesh: Mesh, camera_from_part: np.ndarray, camera: Camera, device: str) -> np.ndarray:
    parts = torch.tensor(mesh.parts, device=device).long()
    poses = torch.tensor(camera_from_part, device=device)[:, parts]
    vertices = torch.tensor(mesh.vertices, device=device).double()
    points = torch.einsum("tvij,vj->tvi", poses[..., :3, :3], vertices) + poses[..., :3, 3]
    xy = points[..., :2]
    depth = points[..., 2:]
    if camera.orthographic:
        depth = depth - depth.min() + 1  # pytorch3d culls faces with negative depth
    else:
        depth = torch.where(depth.abs() < 1e-6, 1e-6, depth)
        xy = xy / depth
    intrinsics = torch.tensor(camera.intrinsics, device=device)[:, None]
    pixels = xy * intrinsics.diagonal(dim1=-2, dim2=-1)[..., :2] + intrinsics[..., :2, 2]
    # In pytorch3d's normalized device coordinates +x is left, +y is up, and the shorter side spans [-1, 1].
    height, width = camera.size
    ndc = (pixels.new_tensor([width, height]) - 2 * pixels) / min(height, width)
    faces = torch.tensor(mesh.faces, device=device).long().expand(len(points), -1, -1)
    packed_indices = rasterize_meshes(
        Meshes(torch.cat([ndc, depth], -1).float(), faces),
        image_size=(height, width),
        faces_per_pixel=1,
        max_faces_per_bin=2 * len(mesh.faces),  # a full bin would drop faces; clipping at most doubles them
        perspective_correct=not camera.orthographic,
        z_clip_value=None if camera.orthographic else camera.near,
    )[0][..., 0]
    return torch.where(packed_indices < 0, -1, packed_indices % len(mesh.faces)).int().cpu().numpy()
