"""The kinematic warp, against a renderer that draws the same robot over a known background."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.base import ControlInputs
from ioi_lightning.controls.builtin._mesh_clustering import cluster_vertices
from ioi_lightning.controls.builtin._tool_motion import find_tools
from ioi_lightning.controls.builtin.warp import Warp
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Rig
from ioi_lightning.render.camera import Calibration, Camera, build_intrinsics, look_at
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.embodiment import Embodiment

SIZE = (56, 72)
ARM_JOINTS = [f"panda_joint{number}" for number in range(1, 8)]
START = np.array([0, -0.2, 0, -2.2, 0, 2.0, 0.8, 0.04])


@pytest.fixture(scope="module")
def rig(panda):
    return Rig.from_joints(Embodiment(panda, [*ARM_JOINTS, "panda_finger_joint1"], {}), make_joints(0, 9))


def make_joints(seed, frame_count, speed=0.07):
    velocity = np.append(np.random.default_rng(seed).choice([-speed, speed], 7), 0)
    return START + np.arange(frame_count)[:, None] * velocity


def make_camera(*eyes, size=SIZE):
    """Return one camera that moves through ``eyes``."""
    poses = np.stack([look_at(np.array(eye, float), np.array([0.25, 0, 0.3])) for eye in eyes])[:, None]
    return Calibration(np.tile(build_intrinsics(size[1], size), (len(eyes), 1, 1, 1)), poses)


def make_texture(seed, size):
    return cv2.resize(np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8), size[::-1])


def render_video(rig, joints, camera, background, size=SIZE):
    """Draw the robot over ``background``, with link colours that the warp's mesh does not have."""
    link_colours = np.random.default_rng(1).uniform(0.3, 1, (len(rig.embodiment.robot.link_names), 3))
    mesh = replace(rig.mesh, colours=link_colours[rig.mesh.face_parts].astype(np.float32))
    on_black, on_white = (
        rig.perspective(joints, camera, size, Renderer(background=(level,) * 3), mesh).rgb / 1.0 for level in (0.0, 1.0)
    )
    return (on_black + (on_white - on_black) / 255 * background).round().astype(np.uint8)


def build_warp(rig, episodes=(), size=SIZE):
    data = DataSettings(size=size)
    fitted = Warp(rig, data).fit(episodes) if episodes else {}
    return Warp(replace(rig, fitted={"warp": fitted}), data)


def compute_error(actual, expected):
    return np.square(actual / 1.0 - expected).mean()


CAMERA = make_camera((1.3, 0.6, 0.9))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size"), [(0, SIZE), (1, (40, 24)), (2, (120, 160))])
def test_warp_removes_most_of_the_error_of_copying_the_last_frame(rig, seed, size):
    joints = make_joints(seed, 6)
    camera = make_camera((1.3, 0.6, 0.9), size=size)
    video = render_video(rig, joints, camera, 40, size)
    warped = build_warp(rig, size=size)(joints, camera, video[:1])
    np.testing.assert_array_equal(warped[0], video[0])
    assert compute_error(warped[1:], video[1:]) < 0.2 * compute_error(video[:1], video[1:])


def test_a_static_robot_leaves_the_frame_unchanged(rig):
    frame = make_texture(0, SIZE)[None]
    np.testing.assert_array_equal(build_warp(rig)(np.stack([START] * 3), CAMERA, frame), frame.repeat(3, 0))


def test_uncovered_background_comes_from_a_matching_plate_or_an_earlier_frame(rig):
    background = make_texture(0, SIZE)
    joints = make_joints(0, 9, speed=0.12)[[8, 0, 8]]
    video = render_video(rig, joints, CAMERA, background)
    poses = np.concatenate([make_joints(seed, 9, speed=0.12)[4:] for seed in range(4)])

    def compute_warp_error(training_backgrounds=(), start=1):
        episodes = [Episode(render_video(rig, poses, CAMERA, image), poses, CAMERA) for image in training_backgrounds]
        return compute_error(build_warp(rig, episodes)(joints[start:], CAMERA, video[start:2])[-1], video[-1])

    inpainting_error = compute_warp_error()
    assert compute_warp_error([0.9 * background]) < 0.6 * inpainting_error
    assert compute_warp_error([make_texture(1, SIZE)]) < 1.1 * inpainting_error
    assert compute_warp_error(start=0) < 0.6 * inpainting_error


def test_tiled_cameras_are_warped_separately(rig):
    joints = make_joints(0, 4)
    cameras = [CAMERA, make_camera((0.4, -1.3, 0.7))]
    frames = [render_video(rig, joints[:1], camera, make_texture(0, SIZE)) for camera in cameras]
    tiled_camera = Calibration(*(np.concatenate(matrices, 1) for matrices in zip(*cameras)))
    tiled_warp = build_warp(rig, size=(SIZE[0], 2 * SIZE[1]))
    warp = build_warp(rig)
    warp._mesh = tiled_warp._mesh
    expected = np.concatenate([warp(joints, *inputs) for inputs in zip(cameras, frames)], 2)
    np.testing.assert_array_equal(tiled_warp(joints, tiled_camera, np.concatenate(frames, 2)), expected)


def test_a_moving_camera_moves_the_table_and_the_robot(rig):
    camera = make_camera((0.9, 0.3, 1.3), (0.85, 0.45, 1.25))
    joints = np.stack([START] * 2)
    texture = make_texture(0, (400, 400))
    world_from_texture = np.array([[0.01, 0, -2], [0, 0.01, -2], [0, 0, 1]])
    centering = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])
    tables = []
    for matrix in camera.cameras(SIZE)[0].projection_matrix:
        tables.append(cv2.warpPerspective(texture, centering @ matrix[:, [0, 1, 3]] @ world_from_texture, SIZE[::-1]))
    video = render_video(rig, joints, camera, np.stack(tables))
    warped = build_warp(rig)(joints, camera, video[:1])
    assert compute_error(warped[1], video[1]) < 0.15 * compute_error(video[0], video[1])


def test_head_images_move_a_held_object_with_the_fingertips(rig):
    joints = make_joints(0, 9)
    fingertips = rig.embodiment.pose_of("panda_hand", joints)[:, :3] @ [0, 0, 0.103, 1]  # Franka's data sheet
    (tool,) = find_tools(rig.embodiment)
    np.testing.assert_allclose(tool.position, [0, 0, 0.103], atol=0.005)
    pixels = CAMERA.project(fingertips) - 0.5
    frame = render_video(rig, joints[:1], CAMERA, 40)
    cv2.circle(frame[0], pixels[0].round().astype(int), 2, (255, 0, 0), -1)
    warp = build_warp(rig)
    images = warp.compute_head_images(ControlInputs(joints, CAMERA, frame), np.array([8, 3]))
    np.testing.assert_array_equal(images[:, 0], warp(joints, CAMERA, frame)[[8, 3]])
    is_red = (images[0, 4, ..., 0] > 150) & (images[0, 4, ..., 1] < 30)
    assert np.linalg.norm(pixels[8] - pixels[0]) > 5
    np.testing.assert_allclose(np.argwhere(is_red).mean(0)[::-1], pixels[8], atol=1)


def test_vertex_clustering_keeps_the_silhouette(rig):
    simplified = cluster_vertices(rig.mesh, 0.01)
    poses = rig.embodiment.forward_kinematics(START[None])
    camera = Camera(build_intrinsics(160, (160, 160)), CAMERA.camera_from_world[0, 0], (160, 160))
    expected, actual = (Renderer()(mesh, poses, camera).parts >= 0 for mesh in (rig.mesh, simplified))
    assert len(simplified.faces) < 0.8 * len(rig.mesh.faces)
    assert (actual & expected).sum() > 0.97 * (actual | expected).sum()
