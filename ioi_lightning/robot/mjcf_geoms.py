"""Converts the geoms of a compiled MuJoCo model to visuals."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

from ioi_lightning.robot.urdf import Surface, Visual, matrix_to_pose

_VISIBLE_GROUPS = (0, 1, 2)
"""The geom groups that MuJoCo shows by default."""
_DEFAULT_RGBA = (0.5, 0.5, 0.5, 1.0)
_SCENERY_TYPES = (mujoco.mjtGeom.mjGEOM_PLANE, mujoco.mjtGeom.mjGEOM_HFIELD)


def get_local_transform(element: Any) -> RigidTransform:
    """Return the pose of a model's body or geom in the frame of its parent body."""
    return RigidTransform.from_components(element.pos, Rotation.from_quat(element.quat, scalar_first=True))


def convert_geoms(model: mujoco.MjModel, body_id: int, path: Path) -> tuple[Visual, ...]:
    """Return the visible geoms of a body of ``model``, which was compiled from ``path``."""
    geoms = [model.geom(geom_id) for geom_id in np.flatnonzero(model.geom_bodyid == body_id)]
    geoms = [geom for geom in geoms if geom.group.item() in _VISIBLE_GROUPS and geom.type.item() not in _SCENERY_TYPES]
    geoms = [geom for geom in geoms if _get_rgba(model, geom)[3] > 0]
    # robosuite puts collision geoms in group 0, and hides that group when it renders.
    if any(geom.group and geom.dataid >= 0 and not _is_colliding(geom) for geom in geoms):
        geoms = [geom for geom in geoms if geom.group or not _is_colliding(geom)]
    return tuple(_convert_geom(model, geom, path) for geom in geoms)


def _is_colliding(geom: Any) -> bool:
    return bool(geom.contype or geom.conaffinity)


def _get_rgba(model: mujoco.MjModel, geom: Any) -> np.ndarray:
    """As in MuJoCo, a geom's own colour overrides its material's, unless it is the default."""
    has_own_colour = geom.matid < 0 or (geom.rgba != _DEFAULT_RGBA).any()
    return geom.rgba if has_own_colour else model.mat_rgba[geom.matid.item()]


def _get_texture(model: mujoco.MjModel, geom: Any) -> np.ndarray:
    """Return the colour texture (H, W, 3) of the geom's material in [0, 255], or one white pixel if there is none."""
    texture_id = model.mat_texid[geom.matid.item(), mujoco.mjtTextureRole.mjTEXROLE_RGB] if geom.matid >= 0 else -1
    if texture_id < 0:
        return np.full((1, 1, 3), 255)
    shape = model.tex_height[texture_id], model.tex_width[texture_id], model.tex_nchannel[texture_id]
    pixels = model.tex_data[model.tex_adr[texture_id] :][: np.prod(shape)].reshape(shape)
    return pixels[..., [0, 1, 2] if shape[2] >= 3 else [0, 0, 0]]


def _convert_geom(model: mujoco.MjModel, geom: Any, path: Path) -> Visual:
    origin = matrix_to_pose(get_local_transform(geom).as_matrix())
    tint = _get_rgba(model, geom)[:3].astype(float) / 255
    texture = _get_texture(model, geom)
    colour = tuple((tint * texture.mean((0, 1))).tolist())
    shape = mujoco.mjtGeom(geom.type.item()).name.removeprefix("mjGEOM_").lower()
    if shape in ("mesh", "sdf"):
        surface = _extract_surface(model, geom.dataid.item(), texture, tint)
        return Visual(origin, "surface", (), colour, surface.digest, path, surface=surface)
    x, y, z = geom.size.tolist()
    sizes = {"sphere": (x,), "ellipsoid": (x, y, z), "box": (2 * x, 2 * y, 2 * z)}
    return Visual(origin, shape, sizes.get(shape, (x, 2 * y)), colour, "", path)


def _extract_surface(model: mujoco.MjModel, mesh_id: int, texture: np.ndarray, tint: np.ndarray) -> Surface:
    """Return a mesh's triangles in the geom's frame. A mesh with texture coordinates has the texture's colours."""
    face_indices = model.mesh_faceadr[mesh_id] + np.arange(model.mesh_facenum[mesh_id])
    face_vertices = model.mesh_vert[model.mesh_vertadr[mesh_id] + model.mesh_face[face_indices]]
    colours = np.full((len(face_indices), 3), np.nan)
    if model.mesh_texcoordadr[mesh_id] >= 0:
        uv = model.mesh_texcoord[model.mesh_texcoordadr[mesh_id] + model.mesh_facetexcoord[face_indices]].mean(1)
        height, width = texture.shape[:2]
        columns, rows = (np.floor(uv * (width, height)).astype(int) % (width, height)).T
        colours = tint * texture[rows, columns]
    return Surface(face_vertices, colours)
