"""Renders a simulated episode, either in flat colours or with domain randomization and shadows."""

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.render.camera import Calibration, Camera, build_intrinsics, look_at
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer, RenderOutput
from ioi_lightning.render.shadow_mapping import ShadowRenderer
from ioi_lightning.robot.robot import Robot
from ioi_lightning.sim.domain_randomization import (
    TABLE_CENTER,
    TABLE_HALF_SIZE,
    sample_background,
    sample_light,
    sample_robot_colours,
)
from ioi_lightning.sim.tasks import SceneObject

_BOX_VERTICES = np.array(list(product((-1.0, 1.0), repeat=3)))
_BOX_FACES = np.array([
    [0, 1, 3], [0, 3, 2], [4, 6, 7], [4, 7, 5], [0, 4, 5], [0, 5, 1],
    [2, 3, 7], [2, 7, 6], [0, 2, 6], [0, 6, 4], [1, 5, 7], [1, 7, 3],
])  # fmt: skip
_SHADOW_MAP_CENTER = np.array([0.3, 0.0, 0.3])
_CAMERA_JITTER = (0.35, 0.15, 0.1, 0.04, 0.04, 0.04)
"""The largest offsets of the azimuth, the elevation, the distance and the look-at point, in radians and metres."""


def sample_camera(size: tuple[int, int], randomize: bool, rng: np.random.Generator, close_up: bool = False) -> Camera:
    """Return a camera with an oblique view of the table, for images of ``size`` (H, W).

    Args:
        randomize: Whether to jitter the pose. ``rng`` advances equally in both cases.
        close_up: Whether to zoom in on the objects.
    """
    jitter = rng.uniform(-1, 1, 6) * _CAMERA_JITTER
    if not randomize:
        jitter = np.zeros(6)
    azimuth, elevation, distance = jitter[:3] + np.array([0.8, 0.42, 1.2])
    target = np.array([0.5, 0.0, 0.1] if close_up else [0.4, 0.0, 0.25]) + jitter[3:]
    direction = np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])
    focal_length = (2.2 if close_up else 1.4) * min(size)
    return Camera(build_intrinsics(focal_length, size), look_at(target + distance * direction, target), size)


class SceneRenderer:
    """Renders the robot and ``objects`` at ``size`` (H, W), with a camera and an appearance sampled from ``rng``."""

    def __init__(
        self,
        robot: Robot,
        objects: Sequence[SceneObject],
        settings: SimSettings,
        size: tuple[int, int],
        rng: np.random.Generator,
    ) -> None:
        self.camera = sample_camera(size, settings.moving_camera, rng, settings.close_up)
        link_count = len(robot.link_names)
        # These two are sampled even if they are unused, so that the settings do not shift the later samples.
        table_colour = colorsys.hsv_to_rgb(*rng.uniform((0, 0.1, 0.25), (1, 0.35, 0.4)))
        base_hue = rng.uniform()
        if settings.fixed_colours:
            base_hue = 0.0
        object_meshes = []
        for index, scene_object in enumerate(objects):
            colour = colorsys.hsv_to_rgb((base_hue + index / 3) % 1, 0.85, 0.6 if scene_object.kind == "pad" else 1.0)
            vertices = _BOX_VERTICES * scene_object.half_size
            object_meshes.append(Mesh.from_triangles(vertices, _BOX_FACES, colour, link_count + index))

        self._render_poses: Callable[[np.ndarray], RenderOutput]
        if settings.textured:
            robot_mesh = replace(robot.mesh, colours=sample_robot_colours(robot.mesh, rng).astype(np.float32))
            background = sample_background(self.camera, rng)
            shadow_renderer = ShadowRenderer(self.camera, background, sample_light(rng), _SHADOW_MAP_CENTER)
            self._render_poses = partial(shadow_renderer, Mesh.concatenate([robot_mesh, *object_meshes]))
        else:
            vertices = _BOX_VERTICES * (*TABLE_HALF_SIZE, 0.02) + (*TABLE_CENTER, -0.02)
            table_mesh = Mesh.from_triangles(vertices, _BOX_FACES, table_colour, link_count + len(objects))
            renderer = Renderer(background=colorsys.hsv_to_rgb(*rng.uniform((0, 0, 0.1), (1, 0.3, 0.25))))
            scene_mesh = Mesh.concatenate([robot.mesh, table_mesh, *object_meshes])
            self._render_poses = partial(renderer, scene_mesh, camera=self.camera)

        object_labels = [0 if scene_object.kind == "pad" else 2 + index for index, scene_object in enumerate(objects)]
        # The last two entries are for the table and for the background, whose part index is -1.
        self._labels_by_part = np.array([1] * link_count + object_labels + [0, 0], np.uint8)

    def render(self, world_from_part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Render the poses ``world_from_part`` (T, links + objects, 4, 4).

        Returns:
            RGB frames (T, H, W, 3), and labels (T, H, W): 1 on the robot, 2 + i on movable object i, and 0 elsewhere.
        """
        world_from_table = np.broadcast_to(np.eye(4), (len(world_from_part), 1, 4, 4))
        output = self._render_poses(np.concatenate([world_from_part, world_from_table], 1))
        return output.rgb, self._labels_by_part[output.parts]

    def get_calibration(self, frame_count: int) -> Calibration:
        """Return the camera's intrinsics and extrinsics, repeated for ``frame_count`` frames."""
        repeats = (frame_count, 1, 1, 1)
        return Calibration(np.tile(self.camera.intrinsics, repeats), np.tile(self.camera.camera_from_world, repeats))
