"""Simplifies a mesh to the detail that a frame can show, by vertex clustering."""

import numpy as np

from ioi_lightning.render.mesh import Mesh


def cluster_vertices(mesh: Mesh, cell_size: float) -> Mesh:
    """Merge each part's vertices within a grid cell of ``cell_size`` metres, and drop the faces that collapse."""
    cells = np.c_[mesh.parts, np.floor(mesh.vertices / cell_size).astype(np.int64)]
    cells -= cells.min(0)
    cell_keys = np.ravel_multi_index(tuple(cells.T), tuple(cells.max(0) + 1))
    _, first_indices, clusters, counts = np.unique(cell_keys, True, True, True)
    vertices = np.stack([np.bincount(clusters, coordinates) / counts for coordinates in mesh.vertices.T], 1)
    faces = clusters[mesh.faces]
    sorted_faces = np.sort(faces, 1)
    is_kept = np.zeros(len(faces), bool)
    is_kept[np.unique(sorted_faces, True, axis=0)[1]] = True
    is_kept &= np.diff(sorted_faces).all(1)
    return Mesh(
        vertices.astype(np.float32), faces[is_kept].astype(np.int32), mesh.colours[is_kept], mesh.parts[first_indices]
    )
