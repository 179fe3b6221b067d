"""Renders meshes with either rasterizer backend."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.shading import shade_faces
from ioi_lightning.runtime.parallel import parallel_map

BACKENDS = ("native", "pytorch3d")
_FRAMES_PER_TASK = 16


class RenderOutput(NamedTuple):
    """Rendered frames and their segmentation."""

    rgb: np.ndarray
    """(T, H, W, 3) uint8."""
    parts: np.ndarray
    """(T, H, W) int16 index of the part at each pixel, or -1 for the background."""

    @classmethod
    def allocate(cls, frame_count: int, size: tuple[int, int]) -> RenderOutput:
        """Return uninitialized arrays for ``frame_count`` frames of ``size``."""
        return cls(np.empty((frame_count, *size, 3), np.uint8), np.empty((frame_count, *size), np.int16))


@dataclass(frozen=True)
class Renderer:
    """A flat-shaded mesh renderer with supersampling."""

    backend: str = "native"
    """One of ``BACKENDS``."""
    samples: int = 2
    """Supersampling factor: each pixel is the mean of ``samples`` x ``samples`` points."""
    background: tuple[float, float, float] | None = None
    """RGB in [0, 1]. Defaults to ``Mesh.background_colour``."""

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise make_unknown_name_error("renderer", self.backend, BACKENDS)
        if self.backend == "pytorch3d" and find_spec("pytorch3d") is None:
            raise InputError(
                "pytorch3d is not installed. Build it from source as docs/guides/pytorch3d.md describes, or use the "
                "renderer 'native', which produces the same images."
            )

    def rasterize(self, mesh: Mesh, camera_from_part: np.ndarray, camera: Camera) -> np.ndarray:
        """Return (T, H, W) indices of the nearest face at each pixel center, or -1. See ``native.rasterize``."""
        return import_module(f"ioi_lightning.render.{self.backend}").rasterize(mesh, camera_from_part, camera)

    def __call__(self, mesh: Mesh, world_from_part: np.ndarray, camera: Camera) -> RenderOutput:
        """Render ``mesh`` in the poses ``world_from_part`` (T, parts, 4, 4), with one camera or a batch of T."""
        frame_count = len(world_from_part)
        height, width = camera.size
        supersampled = camera.resize((height * self.samples, width * self.samples)).broadcast(frame_count)
        background = np.array(self.background or mesh.background_colour, float)
        output = RenderOutput.allocate(frame_count, camera.size)
        # The native backend runs chunks on parallel threads. pytorch3d parallelizes a whole batch by itself.
        chunk_size = _FRAMES_PER_TASK if self.backend == "native" else max(frame_count, 1)

        def render_chunk(start: int) -> None:
            frames = slice(start, start + chunk_size)
            chunk_camera = supersampled.select(frames)
            camera_from_part = chunk_camera.transform_poses(world_from_part[frames])
            face_indices = self.rasterize(mesh, camera_from_part, chunk_camera)
            shade_faces(
                face_indices, mesh.normals, mesh.colours, mesh.face_parts, camera_from_part, background,
                output.rgb[frames], output.parts[frames],
            )  # fmt: skip

        list(parallel_map(render_chunk, range(0, frame_count, chunk_size)))
        return output
