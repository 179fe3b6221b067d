"""Tests both rasterizers against analytic geometry and against each other. This file also runs on Python 3.9."""

import os
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
import pytest

from ioi_lightning.errors import InputError
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS, Camera, build_orthographic_camera, look_at
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer

requires_pytorch3d = pytest.mark.skipif(find_spec("pytorch3d") is None, reason="pytorch3d is not installed")
all_backends = pytest.mark.parametrize("backend", ["native", pytest.param("pytorch3d", marks=requires_pytorch3d)])
# No sample lies exactly on an edge in these scenes: pytorch3d assigns such a sample to neither face.
IDENTITY_POSES = np.eye(4)[None, None]


def make_quad(corners, colour=(1, 1, 1), part=0):
    return Mesh.from_triangles(np.array(corners, float), np.array([[0, 1, 2], [0, 2, 3]]), colour, part)


def render_mask(backend, mesh, camera):
    return Renderer(backend, samples=1)(mesh, IDENTITY_POSES, camera).parts[0] == 0


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@all_backends
def test_rectangle_covers_the_pixels_of_its_pinhole_projection(backend):
    camera = Camera.from_parameters([100, 50, 30, 10], np.eye(4), (40, 72))
    mesh = make_quad([(-0.2, 0.08, 2), (0.62, 0.08, 2), (0.62, 0.8, 2), (-0.2, 0.8, 2)])
    expected = np.zeros((40, 72), bool)
    expected[12:30, 20:61] = True
    assert np.array_equal(render_mask(backend, mesh, camera), expected)


@all_backends
def test_floor_behind_the_camera_is_clipped_at_the_near_plane(backend):
    camera = Camera.from_parameters([20, 20, 16, 8], np.eye(4), (48, 32), near=1.0)
    floor = make_quad([(-50, 1, -5), (50, 1, -5), (50, 1, 10), (-50, 1, 10)])
    expected = np.zeros((48, 32), bool)
    expected[10:28] = True  # row = 8 + 20 / depth, for depths from 10 down to 1
    assert np.array_equal(render_mask(backend, floor, camera), expected)


@all_backends
@pytest.mark.parametrize(("view", "row", "column"), [("front", 5, 37), ("side", 5, 42), ("top", 32, 37)])
def test_orthographic_views_have_the_documented_axes(backend, view, row, column):
    vertices = np.concatenate([np.eye(3), -np.eye(3)])[[0, 3, 1, 4, 2, 5]] * 0.04 + (0.628, 0.381, 0.726)
    faces = np.array([[x, y, z] for x in (0, 1) for y in (2, 3) for z in (4, 5)])
    octahedron = Mesh.from_triangles(vertices, faces, (1, 1, 1), 0)
    camera = build_orthographic_camera(view, np.array([(-1, -1, -1), (1, 1, 1)]), (40, 60))
    assert np.argwhere(render_mask(backend, octahedron, camera)).tolist() == [[row, column]]


@all_backends
@pytest.mark.parametrize("orthographic", [False, True])
def test_nearer_face_occludes_the_farther_one(backend, orthographic):
    corners = np.array([(-9, -9, 0), (9, -8, 0), (9, 9.07, 0), (-8, 9, 0)])
    near = make_quad(np.add(corners, (0, 0, 1)), (1, 0, 0), 0)
    far = make_quad(np.add(corners, (0, 0, 2)), (0, 1, 0), 1)
    camera = Camera(np.array([[8.0, 0, 4], [0, 8, 4], [0, 0, 1]]), np.eye(4), (8, 8), orthographic=orthographic)
    for meshes in ([near, far], [far, near]):
        output = Renderer(backend)(Mesh.concatenate(meshes), np.tile(np.eye(4), (1, 2, 1, 1)), camera)
        assert (output.rgb == (round(255 * (0.45 + 0.55 * 0.8124)), 0, 0)).all()


@requires_pytorch3d
@pytest.mark.parametrize("seed", range(6))
def test_backends_agree_on_random_scenes(seed):
    generator = np.random.default_rng(seed)
    parts = []
    for part in range(3):
        vertices = (generator.normal(0, 0.4, (30, 1, 3)) + generator.normal(0, 0.15, (30, 3, 3))).reshape(-1, 3)
        parts.append(Mesh.from_triangles(vertices, np.arange(90).reshape(-1, 3), generator.random((30, 3)), part))
    mesh = Mesh.concatenate(parts)
    poses = np.array([look_at(generator.normal(0, 0.2, 3), generator.normal(size=3)) for _ in range(9)])
    poses = poses.reshape(3, len(parts), 4, 4)
    size = [(48, 80), (72, 40)][seed % 2]
    intrinsics = [55, 48, size[1] * 0.35, size[0] * 0.6]
    outside = Camera.from_parameters(intrinsics, look_at(np.array([1.5, -1.0, 0.7]), np.zeros(3)), size)
    inside = replace(outside, camera_from_world=look_at(np.array([0.2, 0.1, 0.1]), np.zeros(3)), near=0.2)
    workspace = np.array([(-1, -1.2, -0.8), (1, 1, 1)])
    orthographic_cameras = [build_orthographic_camera(view, workspace, size) for view in ORTHOGRAPHIC_VIEWS]
    for camera in (outside, inside, *orthographic_cameras):
        actual = Renderer("native")(mesh, poses, camera)
        expected = Renderer("pytorch3d")(mesh, poses, camera)
        assert compute_iou(actual.parts >= 0, expected.parts >= 0) >= 0.99
        assert np.abs(actual.rgb.astype(int) - expected.rgb).mean() < 0.5


@requires_pytorch3d
@pytest.mark.parametrize(("max_batch_bytes", "expected_call_count"), [(2**31, 1), (1, 40)])
def test_pytorch3d_takes_all_frames_in_one_call_if_they_fit_in_memory(max_batch_bytes, expected_call_count):
    from ioi_lightning.render import pytorch3d as backend

    generator = np.random.default_rng(0)
    vertices = generator.normal(0, 0.5, (30, 3))
    mesh = Mesh.from_triangles(vertices, np.arange(30).reshape(-1, 3), generator.random((10, 3)), 0)
    poses = np.array([[look_at(generator.normal(0, 0.2, 3), generator.normal(size=3))] for _ in range(40)])
    # Each frame has its own intrinsics, and some have triangles that cross the near plane.
    intrinsics = generator.uniform([15, 15, 10, 8], [30, 30, 22, 16], (40, 4))
    extrinsics = np.array([look_at(generator.normal(size=3), np.zeros(3)) for _ in range(40)])
    camera = Camera.from_parameters(intrinsics, extrinsics, (24, 32), near=0.2)
    spy = patch.object(backend, "rasterize_meshes", wraps=backend.rasterize_meshes)
    with spy as rasterize_meshes, patch.object(backend, "_MAX_BATCH_BYTES", max_batch_bytes):
        actual = Renderer("pytorch3d")(mesh, poses, camera).rgb
    assert rasterize_meshes.call_count == expected_call_count
    expected = Renderer("native")(mesh, poses, camera).rgb
    assert (actual != expected).any(-1).mean((1, 2)).max() < 0.005


@requires_pytorch3d
@pytest.mark.skipif("IOI_TEST_PANDA" not in os.environ, reason="IOI_TEST_PANDA does not name a file from save_panda.py")
def test_backends_agree_on_the_panda():
    arrays = dict(np.load(os.environ["IOI_TEST_PANDA"]))
    poses = arrays.pop("poses")
    mesh = Mesh(**arrays)
    size = (48, 64)
    cameras = [build_orthographic_camera(view, mesh.compute_bounds(poses), size) for view in ORTHOGRAPHIC_VIEWS]
    camera_from_world = look_at(np.array([1.2, 0.6, 0.8]), np.array([0.2, 0, 0.4]))
    cameras.append(Camera.from_parameters([60, 60, 25, 28], camera_from_world, size))
    for camera in cameras:
        actual = Renderer("native", samples=1)(mesh, poses, camera).parts >= 0
        expected = Renderer("pytorch3d", samples=1)(mesh, poses, camera).parts >= 0
        assert actual.mean() > 0.03
        assert compute_iou(actual, expected) >= 0.99


@pytest.mark.skipif(find_spec("pytorch3d") is not None, reason="pytorch3d is installed")
def test_missing_backend_error_names_the_alternatives():
    with pytest.raises(InputError, match="guides/pytorch3d.md.*native"):
        Renderer("pytorch3d")
