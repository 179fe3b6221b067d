"""Times the native renderer against MuJoCo on OSMesa: the Panda in a perspective camera, with four samples a pixel."""

import os
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.timing import BenchmarkResult, measure_median_seconds, require_matching_outputs
from ioi_lightning.render.camera import Camera, build_intrinsics, look_at
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.render.shading import AMBIENT, LIGHT_DIRECTION
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.robot import Robot

_FRAME_COUNT = 128


def _to_quaternion(matrix: np.ndarray) -> np.ndarray:
    return Rotation.from_matrix(matrix).as_quat(scalar_first=True)


def _build_mujoco_model(mesh: Mesh, camera: Camera) -> Any:
    """Build a scene with a mocap body for each part, flat normals, and two opposed lights for two-sided shading."""
    import mujoco

    spec = mujoco.MjSpec()
    for part in np.unique(mesh.parts):
        face_mask = mesh.face_parts == part
        vertex_indices, faces = np.unique(mesh.faces[face_mask], return_inverse=True)
        asset = spec.add_mesh(name=str(part), uservert=mesh.vertices[vertex_indices].ravel(), userface=faces.ravel())
        asset.usernormal = mesh.normals[face_mask].ravel()
        asset.userfacenormal = np.arange(face_mask.sum()).repeat(3)
        asset.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
        body = spec.worldbody.add_body(mocap=True)
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=str(part), rgba=[1, 1, 1, 1], contype=0, conaffinity=0)
    height, width = camera.size
    world_from_camera = camera.rotation.T
    fovy = np.degrees(2 * np.arctan(height / 2 / camera.focal_length[1]))
    spec.worldbody.add_camera(pos=camera.position, quat=_to_quaternion(world_from_camera * (1, -1, -1)), fovy=fovy)
    for sign in (1, -1):
        direction = sign * world_from_camera @ LIGHT_DIRECTION
        light = spec.worldbody.add_light(dir=direction, castshadow=False, specular=[0, 0, 0])
        light.type = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
        light.ambient = [AMBIENT / 2] * 3
        light.diffuse = [1 - AMBIENT] * 3
    spec.visual.headlight.active = 0
    spec.visual.quality.offsamples = Renderer.samples**2
    spec.visual.global_.offwidth = width
    spec.visual.global_.offheight = height
    return spec.compile()


class _MujocoRenderer:
    """Renders ``mesh`` in ``poses`` (T, parts, 4, 4) with MuJoCo, without shadows or reflections."""

    def __init__(self, mesh: Mesh, poses: np.ndarray, camera: Camera) -> None:
        import mujoco

        self._model = _build_mujoco_model(mesh, camera)
        self._data = mujoco.MjData(self._model)
        self._update_kinematics = mujoco.mj_kinematics
        self.renderer = mujoco.Renderer(self._model, *camera.size)
        mujoco.mj_forward(self._model, self._data)
        for flag in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
            self.renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{flag}")] = 0
        parts = np.unique(mesh.parts)
        self._states = [(pose[parts, :3, 3], _to_quaternion(pose[parts, :3, :3])) for pose in poses]

    def __call__(self) -> np.ndarray:
        frames = []
        for positions, quaternions in self._states:
            self._data.mocap_pos[:] = positions
            self._data.mocap_quat[:] = quaternions
            self._update_kinematics(self._model, self._data)
            self.renderer.update_scene(self._data, 0)
            frames.append(self.renderer.render())
        return np.stack(frames)


def run(compiled: bool) -> Iterator[BenchmarkResult]:
    """Yield the seconds per frame of both renderers at two resolutions. ``compiled`` has no effect here."""
    if not find_library("OSMesa"):
        print("render_vs_osmesa needs OSMesa (Debian: libosmesa6).", file=sys.stderr)
        return
    os.environ["MUJOCO_GL"] = "osmesa"
    robot = Robot.from_urdf(find_urdf("panda"))
    mesh = replace(robot.mesh, colours=np.ones_like(robot.mesh.colours))  # MuJoCo has no per-face colours
    offsets = np.random.default_rng(0).uniform(-0.2, 0.2, (_FRAME_COUNT, 8)) * np.ptp(robot.limits, axis=1)
    poses = robot.forward_kinematics(robot.limits.mean(1) + offsets)
    camera_from_world = look_at(np.array([1.2, 0.9, 0.9]), np.array([0.15, 0, 0.45]))
    for resolution in (64, 256):
        size = resolution, resolution
        camera = Camera(build_intrinsics(1.4 * resolution, size), camera_from_world, size)
        native = partial(Renderer(background=(0, 0, 0)), mesh, poses, camera)
        baseline = _MujocoRenderer(mesh, poses, camera)
        seconds = measure_median_seconds(7, {"native": native, "baseline": baseline})
        actual = native().rgb[..., 0].astype(int)
        expected = baseline()[..., 0]
        baseline.renderer.close()
        iou = ((actual > 0) & (expected > 0)).sum() / ((actual > 0) | (expected > 0)).sum()
        error = np.abs(actual - expected)[actual > 0].mean()
        note = f"mask IoU {iou:.3f}, brightness error {error:.1f}"
        require_matching_outputs(iou > 0.95 and error < 12, note)
        yield BenchmarkResult(
            "render_vs_osmesa",
            f"{resolution} px, {len(mesh.faces)} faces",
            seconds["native"] / _FRAME_COUNT,
            seconds["baseline"] / _FRAME_COUNT,
            note,
        )
