"""Triangle meshes with face colours, made of rigid parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Mesh:
    """An articulated mesh. The field names are keys of exported models and of cache digests, so must not change."""

    vertices: np.ndarray
    """(vertices, 3) float32, each in its part's frame."""
    faces: np.ndarray
    """(faces, 3) int32 vertex indices."""
    colours: np.ndarray
    """(faces, 3) float32 RGB in [0, 1]."""
    parts: np.ndarray
    """(vertices,) int32 index of the part that each vertex belongs to."""
    chosen_backdrop: np.ndarray = field(default_factory=lambda: np.empty(0))
    """(3,) RGB value of ``background_colour``, or empty to derive that from the mesh's brightness."""

    @classmethod
    def from_triangles(
        cls, vertices: np.ndarray, faces: np.ndarray, colours: np.ndarray | Sequence[float], part: int
    ) -> Mesh:
        """Build a mesh whose vertices all belong to ``part``. ``colours`` is (faces, 3) or (3,)."""
        return cls(
            np.ascontiguousarray(vertices, np.float32),
            np.ascontiguousarray(faces, np.int32),
            np.array(np.broadcast_to(colours, (len(faces), 3)), np.float32, order="C"),
            np.full(len(vertices), part, np.int32),
        )

    @classmethod
    def concatenate(cls, meshes: Sequence[Mesh]) -> Mesh:
        """Merge ``meshes`` into one. Part indices are unchanged."""
        vertex_offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes])
        return cls(
            np.concatenate([mesh.vertices for mesh in meshes]),
            np.concatenate([mesh.faces + int(offset) for mesh, offset in zip(meshes, vertex_offsets)]),
            np.concatenate([mesh.colours for mesh in meshes]),
            np.concatenate([mesh.parts for mesh in meshes]),
        )

    @cached_property
    def _area_vectors(self) -> np.ndarray:
        a, b, c = self.vertices[self.faces].transpose(1, 0, 2)
        return np.cross(b - a, c - a)

    @cached_property
    def normals(self) -> np.ndarray:
        """(faces, 3) unit normals."""
        return self._area_vectors / np.maximum(np.linalg.norm(self._area_vectors, axis=1, keepdims=True), 1e-20)

    @cached_property
    def centroids(self) -> np.ndarray:
        """(faces, 3) mean of each face's vertices."""
        return self.vertices[self.faces].mean(1)

    @cached_property
    def areas(self) -> np.ndarray:
        """(faces,) areas in square metres."""
        return np.linalg.norm(self._area_vectors, axis=1) / 2

    @cached_property
    def background_colour(self) -> tuple[float, ...]:
        """``chosen_backdrop`` if it is set. Otherwise dark grey for a bright mesh, and light grey for a dark one."""
        if len(self.chosen_backdrop):
            return tuple(self.chosen_backdrop.tolist())
        is_bright = self.areas @ self.colours.max(1) > 0.6 * self.areas.sum()
        return (0.25, 0.25, 0.25) if is_bright else (0.85, 0.85, 0.85)

    @cached_property
    def face_parts(self) -> np.ndarray:
        """(faces,) index of the part that each face belongs to."""
        return self.parts[self.faces[:, 0]]

    @cached_property
    def _support_vertices(self) -> tuple[np.ndarray, np.ndarray]:
        """Each part's extreme vertices along 124 directions, and their part indices."""
        directions = np.stack(np.meshgrid(*[np.arange(-2.0, 3.0)] * 3), -1).reshape(-1, 3)
        extreme_indices = []
        for part in np.unique(self.parts):
            vertex_indices = np.flatnonzero(self.parts == part)
            extreme_indices.append(vertex_indices[(self.vertices[vertex_indices] @ directions.T).argmax(0)])
        indices = np.unique(extreme_indices)
        return self.vertices[indices], self.parts[indices]

    def compute_bounds(self, world_from_part: np.ndarray) -> np.ndarray:
        """Return the (2, 3) axis-aligned bounding box over poses (T, parts, 4, 4), to within 3% of a part's size."""
        vertices, parts = self._support_vertices
        poses = world_from_part[:, parts]
        points = np.einsum("tvij,vj->tvi", poses[..., :3, :3], vertices) + poses[..., :3, 3]
        return np.stack([points.min((0, 1)), points.max((0, 1))])
