"""Tests cast shadows against analytic geometry."""

import numpy as np
import pytest

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.render.camera import Camera, build_intrinsics, look_at
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.shadow_mapping import DirectionalLight, ShadowRenderer
from ioi_lightning.sim.domain_randomization import sample_background
from ioi_lightning.sim.simulated_source import SimulatedSource

SIZE = (96, 96)
CAMERA = Camera(build_intrinsics(144, SIZE), look_at(np.array([0.9, 0, 1.5]), np.array([0.35, 0, 0])), SIZE)


def make_square(half_size, part):
    corners = half_size * np.array([[-1.0, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])
    return Mesh.from_triangles(corners, np.array([[0, 1, 2], [0, 2, 3]]), (1, 1, 1), part)


@pytest.mark.parametrize("receiver", ["background", "mesh"])
@pytest.mark.parametrize("seed", range(4))
def test_shadow_is_centered_where_the_light_ray_meets_the_floor(seed, receiver):
    generator = np.random.default_rng(seed)
    azimuth = generator.uniform(1, 2)
    to_light = np.array([np.cos(azimuth), np.sin(azimuth), 1]) / np.sqrt(2)
    background = sample_background(CAMERA, generator)
    background = background._replace(colours=np.ones_like(background.colours))
    light = DirectionalLight(to_light, np.full(3, 0.6), 0.3)
    renderer = ShadowRenderer(CAMERA, background, light, np.array([0.35, 0, 0.2]))
    poses = np.tile(np.eye(4), (1, 2, 1, 1))
    poses[0, :, :3, 3] = [[0.35, 0.1, 0.25], [0.35, 0, 0]]
    meshes = [make_square(0.05, 0)]
    if receiver == "mesh":
        meshes.append(make_square(0.45, 1))

    output = renderer(Mesh.concatenate(meshes), poses)
    shadow_pixels = np.argwhere(output.rgb[0, ..., 0] < 0.5 * 255)[:, ::-1] + 0.5
    assert 40 < len(shadow_pixels) < 110  # the occluder's 10 cm are about 9 pixels
    expected_center = CAMERA.project(poses[0, 0, :3, 3] - 0.25 * to_light / to_light[2])
    assert np.abs(shadow_pixels.mean(0) - expected_center).max() < 1


def test_textures_change_the_appearance_of_an_episode_but_not_its_dynamics():
    plain_source = SimulatedSource(SimSettings(textured=False), (48, 48), 1500)
    textured_source = SimulatedSource(SimSettings(textured=True), (48, 48), 1500)
    plain = plain_source.read_episode(5)
    textured = textured_source.read_episode(5)
    assert np.array_equal(plain.joints, textured.joints)
    assert np.array_equal(plain.objects, textured.objects)
    assert (plain.labels == textured.labels).mean() > 0.999
    assert np.abs(plain.frames.astype(int) - textured.frames).mean() > 5

    episodes = [textured_source.read_episode(index) for index in range(4)]
    robot_colours = [episode.frames[episode.labels == 1].mean(0) for episode in episodes]
    assert np.ptp(robot_colours, axis=0).min() > 5
