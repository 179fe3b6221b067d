"""Renders a mesh over a background image, under a directional light with shadow mapping.

Only the simulator's frames are rendered in this way, so a scheme cannot copy a frame from its control.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ioi_lightning.render.camera import Camera, build_intrinsics, look_at
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.native import rasterize
from ioi_lightning.render.renderer import RenderOutput

SAMPLES = 2
"""Supersampling factor along each image axis."""
_FRAMES_PER_CHUNK = 16
_SHADOW_MAP_EXTENT = 1.5
"""The side of the square that the shadow map covers, in metres."""
_SHADOW_BIAS = 0.03
"""The minimum distance between an occluder and its shadow, in metres. It prevents shadow acne at the joints."""
_FILL_LIGHT_FRACTION = 0.35
"""The fraction of the ambient light that comes from the camera, so that shadowed faces differ in brightness."""


class DirectionalLight(NamedTuple):
    """A light at infinity, plus ambient light."""

    direction: np.ndarray
    """(3,) unit vector towards the light, in the world frame."""
    colour: np.ndarray
    """(3,) RGB intensity at normal incidence."""
    ambient: float


class Background(NamedTuple):
    """The scene behind the mesh, at the supersampled resolution (SAMPLES * H, SAMPLES * W)."""

    colours: np.ndarray
    """(..., 3) RGB in [0, 1]."""
    ground_points: np.ndarray
    """(..., 3) world points on horizontal ground. NaN elsewhere, where no shadow is drawn."""


def supersample_camera(camera: Camera) -> Camera:
    """Return the camera that has one pixel for each sample of ``camera``."""
    return camera.resize((SAMPLES * camera.size[0], SAMPLES * camera.size[1]))


class ShadowRenderer:
    """A renderer for one fixed camera. The shadow map is centered on the world point ``center``."""

    def __init__(self, camera: Camera, background: Background, light: DirectionalLight, center: np.ndarray) -> None:
        self._size = camera.size
        self._camera = supersample_camera(camera)
        self._light = light
        resolution = max(self._camera.size)
        map_size = resolution, resolution
        intrinsics = build_intrinsics(resolution / _SHADOW_MAP_EXTENT, map_size)
        light_from_world = look_at(center + light.direction, center)
        self._light_camera = Camera(intrinsics, light_from_world, map_size, orthographic=True)
        map_from_light = np.eye(4)
        map_from_light[:2, [0, 1, 3]] = intrinsics[:2]
        map_from_world = map_from_light @ light_from_world
        self._map_from_camera = map_from_world @ np.linalg.inv(camera.camera_from_world)

        texels = np.floor(background.ground_points @ map_from_world[:2, :3].T + map_from_world[:2, 3])
        is_on_map = ((texels >= 0) & (texels < resolution)).all(-1)
        self._ground_texels = np.where(is_on_map, texels[..., 1] * resolution + texels[..., 0], -1).astype(np.int32)
        intensities = np.stack([light.ambient + light.colour * light.direction[2], np.full(3, light.ambient)])
        self._background = (background.colours[:, :, None] * intensities).astype(np.float32)  # H W (lit, shadowed) 3

    def __call__(self, mesh: Mesh, world_from_part: np.ndarray) -> RenderOutput:
        """Render ``mesh`` in the poses ``world_from_part`` (T, parts, 4, 4)."""
        output = RenderOutput.allocate(len(world_from_part), self._size)
        faces = mesh.normals, mesh.centroids, mesh.colours, mesh.face_parts
        light = self._camera.rotation @ self._light.direction, self._light.colour, self._light.ambient
        for start in range(0, len(world_from_part), _FRAMES_PER_CHUNK):
            frames = slice(start, start + _FRAMES_PER_CHUNK)
            poses = world_from_part[frames]
            camera_from_part = self._camera.transform_poses(poses)
            face_indices = rasterize(mesh, camera_from_part, self._camera.broadcast(len(poses)))
            light_from_part = self._light_camera.transform_poses(poses)
            shadow_maps = rasterize(mesh, light_from_part, self._light_camera.broadcast(len(poses)))
            _shade(
                face_indices, shadow_maps, faces, camera_from_part, self._camera.intrinsics, self._map_from_camera,
                light, self._background, self._ground_texels, output.rgb[frames],
            )  # fmt: skip
            center_faces = face_indices[:, SAMPLES // 2 :: SAMPLES, SAMPLES // 2 :: SAMPLES]
            output.parts[frames] = np.where(center_faces >= 0, mesh.face_parts[center_faces], -1)
        return output


Vector = tuple[float, float, float]
FaceArrays = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Each face's normal, centroid, colour and part."""


@njit(cache=True, nogil=True, forceinline=True)
def _dot(first: Vector, second: Vector) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@njit(cache=True, nogil=True, forceinline=True)
def _get_row(matrix: np.ndarray, row: int) -> Vector:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@njit(cache=True, nogil=True, forceinline=True)
def _transform(pose: np.ndarray, vector: Vector, w: float) -> Vector:
    """Apply ``pose`` to ``vector``, whose homogeneous coordinate ``w`` is 1 for a point and 0 for a direction."""
    return (
        _dot(_get_row(pose, 0), vector) + w * pose[0, 3],
        _dot(_get_row(pose, 1), vector) + w * pose[1, 3],
        _dot(_get_row(pose, 2), vector) + w * pose[2, 3],
    )


@njit(cache=True, nogil=True, forceinline=True, error_model="numpy")
def _is_in_shadow(
    point: Vector, part: int, shadow_map: np.ndarray, faces: FaceArrays, poses: np.ndarray, map_from_camera: np.ndarray
) -> bool:
    """Return whether a part other than ``part`` lies between ``point`` and the light."""
    _, centroids, _, parts = faces
    column, row, depth = _transform(map_from_camera, point, 1.0)
    if not (0 <= row < len(shadow_map) and 0 <= column < len(shadow_map)):
        return False
    occluder = shadow_map[int(row), int(column)]
    if occluder < 0 or parts[occluder] == part:
        return False
    centroid = _transform(poses[parts[occluder]], _get_row(centroids, occluder), 1.0)
    return _transform(map_from_camera, centroid, 1.0)[2] < depth - _SHADOW_BIAS


@njit(cache=True, nogil=True, error_model="numpy")
def _shade(
    face_indices: np.ndarray,
    shadow_maps: np.ndarray,
    faces: FaceArrays,
    camera_from_part: np.ndarray,
    intrinsics: np.ndarray,
    map_from_camera: np.ndarray,
    light: tuple[np.ndarray, np.ndarray, float],
    background: np.ndarray,
    ground_texels: np.ndarray,
    rgb: np.ndarray,
) -> None:
    """Fill ``rgb`` (T, H, W, 3) from the faces that the camera (``face_indices``) and light (``shadow_maps``) see."""
    normals, centroids, colours, parts = faces
    to_light, light_colour, ambient = light
    row_sums = np.empty((rgb.shape[2], 3), np.float32)
    for frame in range(len(rgb)):
        poses = camera_from_part[frame]
        shadow_map = shadow_maps[frame]
        texels = shadow_map.reshape(-1)
        for row in range(rgb.shape[1]):
            row_sums[:] = 0
            for y in range(row * SAMPLES, (row + 1) * SAMPLES):
                ray_y = (y + 0.5 - intrinsics[1, 2]) / intrinsics[1, 1]
                for x in range(face_indices.shape[2]):
                    face = face_indices[frame, y, x]
                    if face < 0:
                        is_shadowed = int(ground_texels[y, x] >= 0 and texels[ground_texels[y, x]] >= 0)
                        for channel in range(3):
                            row_sums[x // SAMPLES, channel] += background[y, x, is_shadowed, channel]
                        continue
                    pose = poses[parts[face]]
                    normal = _transform(pose, _get_row(normals, face), 0.0)
                    ray = (x + 0.5 - intrinsics[0, 2]) / intrinsics[0, 0], ray_y, 1.0
                    normal_dot_ray = _dot(normal, ray)
                    depth = _dot(normal, _transform(pose, _get_row(centroids, face), 1.0)) / normal_dot_ray
                    # Faces are two-sided, so the normal is flipped towards the camera.
                    diffuse = -np.sign(normal_dot_ray) * _dot(normal, (to_light[0], to_light[1], to_light[2]))
                    point = depth * ray[0], depth * ray[1], depth
                    if diffuse < 0 or _is_in_shadow(point, parts[face], shadow_map, faces, poses, map_from_camera):
                        diffuse = 0.0
                    indirect = ambient * (1 + _FILL_LIGHT_FRACTION * (2 * abs(normal[2]) - 1))
                    for channel in range(3):
                        intensity = colours[face, channel] * (indirect + diffuse * light_colour[channel])
                        row_sums[x // SAMPLES, channel] += min(intensity, 1.0)
            for column in range(len(row_sums)):
                for channel in range(3):
                    rgb[frame, row, column, channel] = min(row_sums[column, channel] / SAMPLES**2, 1.0) * 255 + 0.5
