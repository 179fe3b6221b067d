"""Samples the background textures, the light and the robot's colours of a textured episode.

All sampled colours have low chroma, so that the saturated objects can be segmented by hue.
"""

import colorsys

import numpy as np
from scipy.ndimage import map_coordinates

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.shadow_mapping import Background, DirectionalLight, supersample_camera

TABLE_CENTER = np.array([0.35, 0.0])
TABLE_HALF_SIZE = np.array([0.65, 0.7])
_MAX_CHROMA = 0.12
_WALL_RADIUS = 2
_PATTERNS = ("planks", "tiles", "checkerboard")


def sample_light(rng: np.random.Generator) -> DirectionalLight:
    """Sample a light at a high elevation on the camera's side of the table."""
    azimuth, elevation, ambient, intensity, warmth = rng.uniform((-0.7, 0.8, 0.45, 0.4, -1), (2.3, 1.3, 0.6, 0.6, 1))
    direction = np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])
    colour = intensity * (1 + warmth * np.array([0.04, 0, -0.04]))
    return DirectionalLight(direction, colour, ambient)


def sample_robot_colours(mesh: Mesh, rng: np.random.Generator) -> np.ndarray:
    """Return the colours (faces, 3) of ``mesh`` multiplied by two random tints, which alternate between links."""
    tints = np.stack([_sample_desaturated_colour(rng, 0.7, 1.0) for _ in range(2)])
    return mesh.colours * tints[mesh.face_parts % 2]


def sample_background(camera: Camera, rng: np.random.Generator) -> Background:
    """Ray-cast a randomly textured table, and behind it a cylindrical wall that is centred on ``camera``."""
    camera = supersample_camera(camera)
    y, x = np.indices(camera.size) + 0.5
    world_from_camera = np.linalg.inv(camera.camera_from_world)
    rays = np.stack([x, y, np.ones_like(y)], -1) @ np.linalg.inv(camera.intrinsics).T
    rays = rays @ world_from_camera[:3, :3].T  # (H, W, 3) in the world frame
    origin = world_from_camera[:3, 3]
    ground_points = origin - origin[2] * rays / np.minimum(rays[..., 2:], -1e-6)
    is_table = (np.abs(ground_points[..., :2] - TABLE_CENTER) < TABLE_HALF_SIZE).all(-1)
    azimuth = np.arctan2(-rays[..., 1], -rays[..., 0])
    slope = rays[..., 2] / np.linalg.norm(rays[..., :2], axis=-1)
    wall_points = _WALL_RADIUS * np.stack([azimuth, slope], -1)

    colours = np.empty_like(rays)
    table_colour = _sample_desaturated_colour(rng, 0.3, 0.55)
    colours[is_table] = table_colour * _sample_texture(ground_points[is_table][:, :2], rng)[:, None]
    wall_colour = _sample_desaturated_colour(rng, 0.15, 0.35)
    colours[~is_table] = wall_colour * _sample_texture(wall_points[~is_table], rng)[:, None]
    return Background(colours, np.where(is_table[..., None], ground_points, np.nan))


def _sample_desaturated_colour(rng: np.random.Generator, min_value: float, max_value: float) -> np.ndarray:
    hue, chroma, value = rng.uniform((0, 0.02, min_value), (1, _MAX_CHROMA, max_value))
    return np.array(colorsys.hsv_to_rgb(hue, chroma / value, value))


def _sample_texture(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the brightness, near 1, of a random pattern with value noise at ``points`` (..., 2) in metres."""
    angle, period, contrast = rng.uniform((0, 0.08, 0.08), (np.pi, 0.2, 0.22))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    u, v = np.moveaxis(points @ rotation / period + rng.uniform(size=2), -1, 0)
    pattern = _PATTERNS[rng.integers(len(_PATTERNS))]
    lattice = rng.uniform(-1, 1, (32, 32))
    aspect_ratio = 6 if pattern == "planks" else 1
    noise = map_coordinates(lattice, [3 * u / aspect_ratio, 3 * v], order=1, mode="grid-wrap")
    rows = np.floor(u / aspect_ratio).astype(int)
    columns = np.floor(v).astype(int)
    cell_values = (rows + columns) % 2 - 0.5 if pattern == "checkerboard" else lattice[rows % 32, columns % 32]
    return 1 + contrast * (cell_values + 0.6 * noise)
