"""A scanline z-buffer rasterizer in numba. It releases the GIL, so frames can be rendered on several threads."""

from __future__ import annotations

import numpy as np
from numba import njit

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh

ScreenPoint = tuple[float, float, float]
"""Column, row and reversed depth. Pixel centers are at integers.

Reversed depth is 1 / z, or -z if orthographic. It is linear in screen space, and larger for nearer points.
"""


def rasterize(mesh: Mesh, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
    """Return (T, H, W) indices of the nearest face at each pixel center, or -1 for the background.

    Args:
        camera_from_part: (T, parts, 4, 4).
        camera: A batch of T cameras, from ``Camera.broadcast``. Its extrinsics are not read.
    """
    face_indices = np.full((len(camera_from_part), *camera.size), -1, np.int32)
    _rasterize(
        mesh.vertices, mesh.faces, mesh.parts, camera_from_part, camera.intrinsics, camera.orthographic, camera.near,
        face_indices,
    )  # fmt: skip
    return face_indices


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy")
def _fill_triangle(
    a: ScreenPoint, b: ScreenPoint, c: ScreenPoint, face: int, z_buffer: np.ndarray, face_image: np.ndarray
) -> None:
    """Write ``face`` to each pixel of ``face_image`` that is inside the triangle and passes the depth test."""
    height, width = face_image.shape
    left = np.ceil(max(min(a[0], b[0], c[0]), 0.0))
    right = min(max(a[0], b[0], c[0]), width - 1.0)
    top = np.ceil(max(min(a[1], b[1], c[1]), 0.0))
    bottom = min(max(a[1], b[1], c[1]), height - 1.0)
    if not ((left <= right) & (top <= bottom)):
        return
    area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
    if area == 0:
        return
    inverse_area = 1 / area
    # The change of each barycentric weight from one column to the next.
    slope_a = (b[1] - c[1]) * inverse_area
    slope_b = (c[1] - a[1]) * inverse_area
    slope_c = -slope_a - slope_b
    inverse_slope_a = _invert_slope(slope_a)
    inverse_slope_b = _invert_slope(slope_b)
    inverse_slope_c = _invert_slope(slope_c)
    for row in range(np.uint32(top), np.uint32(bottom) + np.uint32(1)):
        weight_a = ((b[0] - left) * (c[1] - row) - (b[1] - row) * (c[0] - left)) * inverse_area
        weight_b = ((c[0] - left) * (a[1] - row) - (c[1] - row) * (a[0] - left)) * inverse_area
        start, stop = _clip_span(0.0, right - left, weight_a, inverse_slope_a)
        start, stop = _clip_span(start, stop, weight_b, inverse_slope_b)
        start, stop = _clip_span(start, stop, 1 - weight_a - weight_b, inverse_slope_c)
        offset = np.ceil(start)
        while offset <= stop:
            z = c[2] + (weight_a + offset * slope_a) * (a[2] - c[2]) + (weight_b + offset * slope_b) * (b[2] - c[2])
            column = np.uint32(left + offset)
            # Conditional moves are faster than a branch here, because the depth test is unpredictable.
            is_nearer = z > z_buffer[row, column]
            z_buffer[row, column] = z if is_nearer else z_buffer[row, column]
            face_image[row, column] = face if is_nearer else face_image[row, column]
            offset += 1


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy")
def _invert_slope(slope: float) -> float:
    return 1 / (slope if slope != 0 else 1e-30)


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy")
def _clip_span(start: float, stop: float, weight: float, inverse_slope: float) -> tuple[float, float]:
    """Clip a scanline span to where a barycentric weight is non-negative. The tolerance closes cracks between faces."""
    crossing = (-1e-9 - weight) * inverse_slope
    return max(start, crossing if inverse_slope > 0 else start), min(stop, stop if inverse_slope > 0 else crossing)


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy")
def _project(x: float, y: float, z: float, intrinsics: np.ndarray, orthographic: bool) -> ScreenPoint:
    scale = 1.0 if orthographic else 1 / z
    column = intrinsics[0, 0] * x * scale + intrinsics[0, 2] - 0.5
    row = intrinsics[1, 1] * y * scale + intrinsics[1, 2] - 0.5
    return column, row, -z if orthographic else scale


@njit(cache=True, nogil=True, error_model="numpy")
def _fill_clipped_triangle(
    corners: np.ndarray, intrinsics: np.ndarray, near: float, face: int, z_buffer: np.ndarray, face_image: np.ndarray
) -> None:
    """Clip a triangle to the near plane (Sutherland-Hodgman), and fill the resulting polygon as a triangle fan."""
    polygon = []
    for i in range(3):
        p = corners[i]
        q = corners[(i + 1) % 3]
        if p[2] >= near:
            polygon.append(_project(p[0], p[1], p[2], intrinsics, False))
        if (p[2] >= near) != (q[2] >= near):
            t = (near - p[2]) / (q[2] - p[2])
            polygon.append(_project(p[0] + t * (q[0] - p[0]), p[1] + t * (q[1] - p[1]), near, intrinsics, False))
    for i in range(2, len(polygon)):
        _fill_triangle(polygon[0], polygon[i - 1], polygon[i], face, z_buffer, face_image)


@njit(cache=True, nogil=True, error_model="numpy")
def _rasterize(
    vertices: np.ndarray,
    faces: np.ndarray,
    parts: np.ndarray,
    camera_from_part: np.ndarray,
    intrinsics: np.ndarray,
    orthographic: bool,
    near: float,
    face_indices: np.ndarray,
) -> None:
    points = np.empty((len(vertices), 3))
    screen = np.empty((len(vertices), 3))
    z_buffer = np.empty(face_indices.shape[1:])
    cells = np.empty((len(vertices), 2), np.int32)
    candidates = np.empty(len(faces), np.uint32)
    for frame in range(len(face_indices)):
        camera_matrix = intrinsics[frame]
        poses = camera_from_part[frame]
        face_image = face_indices[frame]
        z_buffer[:] = -np.inf
        for vertex in range(len(vertices)):
            part = np.uint32(parts[vertex])
            for axis in range(3):
                points[vertex, axis] = (
                    poses[part, axis, 0] * vertices[vertex, 0]
                    + poses[part, axis, 1] * vertices[vertex, 1]
                    + poses[part, axis, 2] * vertices[vertex, 2]
                    + poses[part, axis, 3]
                )
            screen[vertex, 0], screen[vertex, 1], screen[vertex, 2] = _project(
                points[vertex, 0], points[vertex, 1], points[vertex, 2], camera_matrix, orthographic
            )
            for axis in range(2):
                # A cell index is even between two pixel centers. It is odd on a center, or before the near plane.
                coordinate = min(max(screen[vertex, axis], -0.5), face_indices.shape[2 - axis] - 0.5)
                cells[vertex, axis] = 2 * np.int32(coordinate + 1) + (
                    (coordinate == np.floor(coordinate)) | (not orthographic and points[vertex, 2] < near)
                )
        # Cull the faces that lie between two rows or two columns of pixel centers, as most of a fine mesh's do.
        candidate_count = 0
        for index in range(len(faces)):
            a, b, c = np.uint32(faces[index, 0]), np.uint32(faces[index, 1]), np.uint32(faces[index, 2])
            spans_x = (cells[a, 0] ^ cells[b, 0]) | (cells[a, 0] ^ cells[c, 0]) | (cells[a, 0] & 1)
            spans_y = (cells[a, 1] ^ cells[b, 1]) | (cells[a, 1] ^ cells[c, 1]) | (cells[a, 1] & 1)
            candidates[np.uint32(candidate_count)] = index
            candidate_count += (spans_x != 0) & (spans_y != 0)
        for face in candidates[:candidate_count]:
            a, b, c = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
            if orthographic or min(points[a, 2], points[b, 2], points[c, 2]) >= near:
                _fill_triangle(
                    (screen[a, 0], screen[a, 1], screen[a, 2]),
                    (screen[b, 0], screen[b, 1], screen[b, 2]),
                    (screen[c, 0], screen[c, 1], screen[c, 2]),
                    face, z_buffer, face_image,
                )  # fmt: skip
            elif max(points[a, 2], points[b, 2], points[c, 2]) >= near:
                _fill_clipped_triangle(points[faces[face]], camera_matrix, near, face, z_buffer, face_image)
