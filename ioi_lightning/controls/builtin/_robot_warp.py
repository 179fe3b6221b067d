"""Moves the robot's pixels from context frames to other poses, by reprojecting each surface point of its links."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer

SAMPLES = 2
"""Each pixel is rasterized as ``SAMPLES`` x ``SAMPLES`` points."""
_OCCLUSION_DEPTH = 0.02
"""Metres. A point that is further than this behind a context frame's surface, plus one pixel's width, is hidden."""
_MIN_SHADING = 0.3
_LIGHT_PRIOR_WEIGHT = 0.02
"""The ridge penalty on the light's direction, per observed pixel."""
_FACE_PRIOR_SAMPLES = 2.0
_GAIN_PRIOR_PIXELS = 2.0
"""The weight, in pixels, with which a link's colour gain is drawn towards that of the whole robot."""


class RobotLayer(NamedTuple):
    """The robot in T frames. Colours are from 0 to 255, and premultiplied by ``coverage``."""

    coverage: np.ndarray
    """(T, H, W) the fraction of each pixel that the robot covers."""
    colour: np.ndarray
    """(T, H, W, 3) taken from a context frame where the surface is visible in one, and otherwise from ``render``."""
    render: np.ndarray
    """(T, H, W, 3) the mesh, with the colours and the light that fit the last context frame."""
    visibility: np.ndarray
    """(T, H, W) the fraction of each pixel whose colour comes from a context frame."""
    flow: np.ndarray
    """(T, H, W, 3) the x and y offsets to the last context frame in pixels, premultiplied, and their largest length."""


def warp_robot(
    mesh: Mesh, world_from_link: np.ndarray, camera: Camera, context_frames: np.ndarray, renderer: Renderer
) -> RobotLayer:
    """Return the robot in T poses, with its colours from the frames of the first K.

    Args:
        world_from_link: (T, links, 4, 4).
        camera: A batch of T cameras at the frames' size.
        context_frames: (K, H, W, 3) float32.
    """
    height, width = camera.size
    context_count = len(context_frames)
    camera_from_link = camera.transform_poses(world_from_link)
    faces = _rasterize_samples(mesh, camera_from_link, camera, renderer)
    is_robot = (faces[:context_count] >= 0).astype(np.float32)
    coverage = np.mean([is_robot[:, y::SAMPLES, x::SAMPLES] for y, x in np.ndindex(SAMPLES, SAMPLES)], 0)
    is_interior = coverage[-1] == 1
    interior_faces = faces[context_count - 1, ::SAMPLES, ::SAMPLES][is_interior]
    observed = context_frames[-1][is_interior]
    link_gains, light = _fit_appearance(mesh, camera_from_link[context_count - 1], interior_faces, observed)
    context_from_target = camera_from_link[:context_count, None] @ np.linalg.inv(camera_from_link)
    channel_shapes = [(), (3,), (3,), (), (3,)]
    layer = RobotLayer(*(np.zeros((len(faces), height, width, *shape), np.float32) for shape in channel_shapes))
    _warp_samples(
        faces, mesh.normals, mesh.centroids, mesh.face_parts, mesh.colours, link_gains, light, camera_from_link,
        context_from_target, camera.intrinsics, context_frames, coverage**4 + 1e-4, *layer,
    )  # fmt: skip
    return layer


def fit_face_colours(
    mesh: Mesh, world_from_link: np.ndarray, cameras: Sequence[Camera], frames: np.ndarray, renderer: Renderer
) -> np.ndarray:
    """Return each face's mean colour (faces, 3) from 0 to 1, in ``frames`` (N, H, W, 3) from the tiled ``cameras``.

    A face that is rarely seen gets the mesh's colour, scaled to the rest of its link.
    """
    face_count = len(mesh.faces)
    counts = np.zeros((face_count, 1))
    sums = np.zeros((face_count, 3))
    for camera, tiles in zip(cameras, np.split(frames, len(cameras), 2)):
        faces = _rasterize_samples(mesh, camera.transform_poses(world_from_link), camera, renderer)
        frame_indices, rows, columns = np.nonzero(faces >= 0)
        visible_faces = faces[frame_indices, rows, columns]
        observed = tiles[frame_indices, rows // SAMPLES, columns // SAMPLES] / 255
        counts[:, 0] += np.bincount(visible_faces, minlength=face_count)
        sums += np.stack([np.bincount(visible_faces, channel, face_count) for channel in observed.T], 1)
    membership = (mesh.face_parts == np.arange(world_from_link.shape[1])[:, None]).astype(float)
    link_gains = (membership @ sums + 1) / (membership @ (counts * mesh.colours) + 1)
    prior_colours = mesh.colours * link_gains[mesh.face_parts]
    return ((sums + _FACE_PRIOR_SAMPLES * prior_colours) / (counts + _FACE_PRIOR_SAMPLES)).astype(np.float32)


def _rasterize_samples(mesh: Mesh, camera_from_link: np.ndarray, camera: Camera, renderer: Renderer) -> np.ndarray:
    height, width = camera.size
    return renderer.rasterize(mesh, camera_from_link, camera.resize((SAMPLES * height, SAMPLES * width)))


def _fit_appearance(
    mesh: Mesh, camera_from_link: np.ndarray, faces: np.ndarray, observed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit colour = mesh colour x link gain x (1 + light . normal) to the ``observed`` colours (N, 3) of ``faces`` (N,).

    Returns the gains (links, 3), and the light (3,) in the camera's axes.
    """
    links = mesh.face_parts[faces]
    poses = camera_from_link[links, :3]
    normals = np.matvec(poses[..., :3], mesh.normals[faces])
    centroids = np.matvec(poses[..., :3], mesh.centroids[faces]) + poses[..., 3]
    normals *= -np.sign(np.vecdot(normals, centroids))[:, None]  # towards the camera
    albedo = mesh.colours[faces]
    membership = (links == np.arange(len(camera_from_link))[:, None]).astype(np.float32)
    unlit = (albedo * _fit_link_gains(observed, albedo, membership)[links]).mean(1)
    design = np.vstack([unlit, unlit * normals.T])
    penalty = np.diag([0, 1, 1, 1]) * _LIGHT_PRIOR_WEIGHT * (unlit @ unlit) + np.eye(4)
    solution = np.linalg.solve(design @ design.T + penalty, design @ observed.mean(1) + [1, 0, 0, 0])
    light = solution[1:] / max(solution[0], _MIN_SHADING)
    shading = np.maximum(1 + normals @ light, _MIN_SHADING)
    return _fit_link_gains(observed, albedo * shading[:, None], membership), light


def _fit_link_gains(observed: np.ndarray, expected: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Return each link's ratio (links, 3) of ``observed`` to ``expected`` (N, 3). ``membership`` is (links, N)."""
    observed_sums = membership @ observed
    expected_sums = membership @ expected
    prior_fraction = _GAIN_PRIOR_PIXELS / (len(observed) + 1)
    observed_prior = prior_fraction * (observed_sums.sum(0) + 255)
    expected_prior = prior_fraction * (expected_sums.sum(0) + 1)
    return (observed_sums + observed_prior) / (expected_sums + expected_prior).astype(float)


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy", fastmath=True)
def _transform(matrix: np.ndarray, x: float, y: float, z: float, w: float) -> tuple[float, float, float]:
    """Apply a (4, 4) ``matrix`` to a point (w = 1) or a direction (w = 0)."""
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3] * w,
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3] * w,
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3] * w,
    )


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy", fastmath=True)
def _intersect_face(
    pose: np.ndarray, normal: np.ndarray, centroid: np.ndarray, intrinsics: np.ndarray, row: int, column: int
) -> tuple[float, float, float, float, float, float]:
    """Return the point where a sample's ray meets a face, and the face's normal towards the camera."""
    ray_x = ((column + 0.5) / SAMPLES - intrinsics[0, 2]) / intrinsics[0, 0]
    ray_y = ((row + 0.5) / SAMPLES - intrinsics[1, 2]) / intrinsics[1, 1]
    normal_x, normal_y, normal_z = _transform(pose, normal[0], normal[1], normal[2], 0.0)
    x, y, z = _transform(pose, centroid[0], centroid[1], centroid[2], 1.0)
    slope = normal_x * ray_x + normal_y * ray_y + normal_z
    depth = (normal_x * x + normal_y * y + normal_z * z) / slope if abs(slope) > 1e-4 else z
    sign = -1.0 if slope > 0 else 1.0
    return ray_x * depth, ray_y * depth, depth, sign * normal_x, sign * normal_y, sign * normal_z


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy", fastmath=True)
def _sample_robot(frame: np.ndarray, weights: np.ndarray, x: float, y: float) -> tuple[float, float, float]:
    """Interpolate ``frame`` bilinearly at (x, y). ``weights`` (H, W) are low on pixels that show the background."""
    height, width = weights.shape
    left = np.floor(x - 0.5)
    top = np.floor(y - 0.5)
    red = green = blue = total = 0.0
    for row_offset in range(2):
        row = min(max(int(top) + row_offset, 0), height - 1)
        for column_offset in range(2):
            column = min(max(int(left) + column_offset, 0), width - 1)
            weight = (1 - abs(y - 0.5 - top - row_offset)) * (1 - abs(x - 0.5 - left - column_offset))
            weight *= weights[row, column]
            red += weight * frame[row, column, 0]
            green += weight * frame[row, column, 1]
            blue += weight * frame[row, column, 2]
            total += weight
    return red / total, green / total, blue / total


@njit(cache=True, nogil=True, error_model="numpy", fastmath=True)
def _warp_samples(
    faces: np.ndarray,
    normals: np.ndarray,
    centroids: np.ndarray,
    face_links: np.ndarray,
    albedo: np.ndarray,
    link_gains: np.ndarray,
    light: np.ndarray,
    camera_from_link: np.ndarray,
    context_from_target: np.ndarray,
    intrinsics: np.ndarray,
    context_frames: np.ndarray,
    context_weights: np.ndarray,
    coverage: np.ndarray,
    colour: np.ndarray,
    render: np.ndarray,
    visibility: np.ndarray,
    flow: np.ndarray,
) -> None:
    """Accumulate the fields of a ``RobotLayer``. ``context_from_target`` is (K, T, links, 4, 4)."""
    frame_count, sample_rows, sample_columns = faces.shape
    last_context = len(context_frames) - 1
    weight = 1 / SAMPLES**2
    for frame in range(frame_count):
        for sample_row in range(sample_rows):
            for sample_column in range(sample_columns):
                face = faces[frame, sample_row, sample_column]
                if face < 0:
                    continue
                link = face_links[face]
                row = sample_row // SAMPLES
                column = sample_column // SAMPLES
                x, y, z, normal_x, normal_y, normal_z = _intersect_face(
                    camera_from_link[frame, link], normals[face], centroids[face], intrinsics[frame], sample_row,
                    sample_column,
                )  # fmt: skip
                shading = max(1 + normal_x * light[0] + normal_y * light[1] + normal_z * light[2], _MIN_SHADING)
                red = albedo[face, 0] * link_gains[link, 0] * shading
                green = albedo[face, 1] * link_gains[link, 1] * shading
                blue = albedo[face, 2] * link_gains[link, 2] * shading
                coverage[frame, row, column] += weight
                render[frame, row, column, 0] += weight * red
                render[frame, row, column, 1] += weight * green
                render[frame, row, column, 2] += weight * blue
                for context in range(last_context, -1, -1):
                    transform = context_from_target[context, frame, link]
                    source_x, source_y, source_z = _transform(transform, x, y, z, 1.0)
                    matrix = intrinsics[context]
                    source_z = max(source_z, 1e-6)
                    u = matrix[0, 0] * source_x / source_z + matrix[0, 2]
                    v = matrix[1, 1] * source_y / source_z + matrix[1, 2]
                    flow_x = u - (sample_column + 0.5) / SAMPLES
                    flow_y = v - (sample_row + 0.5) / SAMPLES
                    if context == last_context:
                        flow[frame, row, column, 0] += weight * min(max(flow_x, -sample_columns), sample_columns)
                        flow[frame, row, column, 1] += weight * min(max(flow_y, -sample_rows), sample_rows)
                        flow[frame, row, column, 2] = max(flow[frame, row, column, 2], np.sqrt(flow_x**2 + flow_y**2))
                    if not (0 <= u * SAMPLES < sample_columns and 0 <= v * SAMPLES < sample_rows):
                        continue
                    source_row = int(v * SAMPLES)
                    source_column = int(u * SAMPLES)
                    source_face = faces[context, source_row, source_column]
                    if source_face < 0 or face_links[source_face] != link:
                        continue
                    surface_depth = _intersect_face(
                        camera_from_link[context, link], normals[source_face], centroids[source_face], matrix,
                        source_row, source_column,
                    )[2]  # fmt: skip
                    if source_z > surface_depth + _OCCLUSION_DEPTH + source_z / matrix[0, 0]:
                        continue
                    # Sampling at the pixel's center, and not at this sample, copies a static pixel without blur.
                    red, green, blue = _sample_robot(
                        context_frames[context], context_weights[context], column + 0.5 + flow_x, row + 0.5 + flow_y
                    )
                    old_x, old_y, old_z = _transform(transform, normal_x, normal_y, normal_z, 0.0)
                    ratio = shading / max(1 + old_x * light[0] + old_y * light[1] + old_z * light[2], _MIN_SHADING)
                    red, green, blue = ratio * red, ratio * green, ratio * blue
                    visibility[frame, row, column] += weight
                    break
                colour[frame, row, column, 0] += weight * red
                colour[frame, row, column, 1] += weight * green
                colour[frame, row, column, 2] += weight * blue
