"""Determines whether the glTF meshes of a URDF have Y or Z up.

glTF specifies Y up, so RViz and Drake rotate such meshes into a URDF's axes. SAPIEN and trimesh do not. URDFs for both
conventions are common, so the rest of the URDF decides.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.robot.meshes import MAX_FACES, load_visual
from ioi_lightning.robot.urdf import RobotDescription, Visual, matrix_to_pose, parse_collisions, pose_to_matrix
from ioi_lightning.robot.urdf_xml import Element

_Z_UP_FROM_Y_UP = pose_to_matrix((0, 0, 0, math.pi / 2, 0, 0))
_MAX_ERROR_RATIO = 0.5
_MIN_ERROR_REDUCTION = 0.005
"""In metres."""


def orient_gltf_meshes(description: RobotDescription, root: Element, path: Path) -> RobotDescription:
    """Return ``description`` with its glTF visuals rotated if they have Y up.

    Args:
        root: The <robot> element of the URDF ``path``. Its attribute ``gltf_up``, y or z, overrides the inference.
    """
    if not any(_is_gltf(visual) for visuals in description.links.values() for visual in visuals):
        return description
    links = {link: tuple(map(_rotate_gltf_visual, visuals)) for link, visuals in description.links.items()}
    rotated = replace(description, links=links)
    up_axis = root.get("gltf_up", "").lower()
    if up_axis not in ("", "y", "z"):
        raise InputError(f'{path}: gltf_up="{root.get("gltf_up")}" must be "y" or "z".')
    if up_axis:
        return rotated if up_axis == "y" else description

    collisions = parse_collisions(root, path)
    y_error = _compute_alignment_error(rotated, collisions)
    z_error = _compute_alignment_error(description, collisions)
    is_y_up = y_error < min(_MAX_ERROR_RATIO * z_error, z_error - _MIN_ERROR_REDUCTION)
    axis, other_axis = "yz" if is_y_up else "zy"
    note = (
        f"{path}: its glTF meshes are read with {axis.upper()} up, as inferred from its collision geometry and joints. "
        f'Add gltf_up="{axis}" to <robot> to confirm this, or gltf_up="{other_axis}" if the links are drawn sideways.'
    )
    return replace(rotated if is_y_up else description, notes=(*description.notes, note))


def _is_gltf(visual: Visual) -> bool:
    return visual.filename.strip().lower().endswith((".glb", ".gltf"))


def _rotate_gltf_visual(visual: Visual) -> Visual:
    """Rotate a glTF mesh from Y up to Z up. The URDF's scale refers to the rotated axes."""
    if not _is_gltf(visual):
        return visual
    x_scale, y_scale, z_scale = visual.size
    origin = matrix_to_pose(pose_to_matrix(visual.origin) @ _Z_UP_FROM_Y_UP)
    return replace(visual, origin=origin, size=(x_scale, z_scale, y_scale))


def _compute_alignment_error(description: RobotDescription, collisions: dict[str, list[Visual]]) -> float:
    """Return the sum, in metres, of each glTF link's distance from its collision geometry or else its child joints."""
    error = 0.0
    for link, visuals in description.links.items():
        if not any(map(_is_gltf, visuals)) or (bounds := _compute_bounds(visuals, link)) is None:
            continue
        # Collision meshes in glTF have the same unknown up axis, so they are no reference.
        references = [collision for collision in collisions.get(link, []) if not _is_gltf(collision)]
        if (reference_bounds := _compute_bounds(references, link)) is not None:
            error += np.abs(bounds - reference_bounds).max()
            continue
        origins = [joint.origin[:3] for joint in description.joints if joint.parent == link and joint.kind != "fixed"]
        error += sum(np.linalg.norm(np.clip(origin, *bounds) - origin) for origin in origins)
    return float(error)


def _compute_bounds(visuals: Sequence[Visual], link: str) -> np.ndarray | None:
    """Return the bounding box (2, 3) of ``visuals`` in the link's frame, or None if they are empty or unreadable."""
    vertices = np.empty((0, 3))
    with suppress(InputError):  # An unreadable mesh is reported only if its link is drawn.
        vertices = np.vstack([vertices, *(load_visual(visual, link, 0, MAX_FACES, []).vertices for visual in visuals)])
    return np.stack([vertices.min(0), vertices.max(0)]) if len(vertices) else None
