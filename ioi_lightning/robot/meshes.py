"""Converts a URDF's visual elements to triangle meshes. Mesh files are decimated once and then cached."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from lxml import etree

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS, build_orthographic_camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot import materials
from ioi_lightning.robot.assets import list_mesh_files, resolve_urdf_uri
from ioi_lightning.robot.urdf import Surface, Visual, pose_to_matrix
from ioi_lightning.runtime.files import require_file
from ioi_lightning.storage import cache, revisions

if TYPE_CHECKING:
    import trimesh

MAX_FACES = 1500
MAX_MESH_BYTES = 2**30
_MAX_SILHOUETTE_ERROR = 0.05
_DEFAULT_COLOUR = (0.8, 0.8, 0.8)
_STL_HEADER_BYTES = 84
_MAX_EMPTY_MESH_BYTES = 4096

type _Submesh = tuple[np.ndarray, np.ndarray, np.ndarray]
type _SubmeshReader = Callable[[list[str]], list[_Submesh]]
"""Takes a list to which it appends the names of missing files."""


class _Triangles(NamedTuple):
    vertices: np.ndarray
    faces: np.ndarray
    colours: np.ndarray
    """(faces, 3), NaN where the file specifies none."""
    uv: np.ndarray
    """(faces, 2), NaN where the file specifies none."""


def find_mesh(visual: Visual, link: str) -> Path:
    """Return the mesh file of ``visual``. Raises ``InputError``, naming ``link``, if it is missing or too large."""
    file, _ = resolve_urdf_uri(visual.filename, visual.urdf)
    if file is None:
        raise InputError(
            f"{visual.urdf}: the mesh '{visual.filename}' of link '{link}' was not found. Restore it, add its "
            "package's parent directory to ROS_PACKAGE_PATH, or select the links to draw ('draw' in a mapping, --draw "
            "for 'ioi render')."
        )
    if file.stat().st_size > MAX_MESH_BYTES:
        raise InputError(f"{file} is over the limit of 1 GiB for a mesh. Simplify it, or do not draw it.")
    return require_file(file) if file.stat().st_size else file


def list_visual_files(visual: Visual, link: str) -> list[Path]:
    """Return the mesh, material and texture files on which ``visual`` depends."""
    files = list_mesh_files(find_mesh(visual, link)) if visual.shape == "mesh" else []
    texture = _find_texture(visual)
    return [*files, texture] if texture else files


def load_visual(visual: Visual, link: str, link_index: int, max_faces: int, notes: list[str]) -> Mesh:
    """Return the triangles of ``visual`` in the frame of ``link``.

    Args:
        max_faces: The target face count to which a mesh file is decimated.
        notes: Warnings about missing or empty files are appended to this list.
    """
    if visual.shape == "mesh":
        vertices, faces, colours, uv = _load_mesh_file(visual, link, max_faces, notes)
        vertices = vertices * visual.size
    elif visual.surface is not None:
        vertices, faces, colours, uv = _load_surface(visual.surface, max_faces)
    else:
        primitive = _create_primitive(visual)
        vertices = primitive.vertices
        faces = primitive.faces
        colours = np.full((len(faces), 3), np.nan)
        uv = materials.get_face_uv(primitive)
    urdf_colours = _get_urdf_colours(visual, uv, notes)
    # The mesh file's colours take precedence over the URDF's, unless they are an exporter's default.
    if urdf_colours is not None and materials.is_exporter_default(colours):
        colours = urdf_colours
    colours = np.where(np.isnan(colours), _DEFAULT_COLOUR if urdf_colours is None else urdf_colours, colours)
    link_from_visual = pose_to_matrix(visual.origin)
    vertices = vertices @ link_from_visual[:3, :3].T + link_from_visual[:3, 3]
    return Mesh.from_triangles(vertices, faces, colours, link_index)


def _find_texture(visual: Visual) -> Path | None:
    return resolve_urdf_uri(visual.texture, visual.urdf)[0] if visual.texture else None


def _get_urdf_colours(visual: Visual, uv: np.ndarray, notes: list[str]) -> np.ndarray | None:
    """Return the colours (faces, 3) or (3,) of the URDF's material, or None if it has none."""
    file = _find_texture(visual)
    if file and (image := materials.read_texture(file)):
        return materials.sample_texture(image, uv)
    if visual.texture:
        notes.append(f"{visual.urdf}: the texture '{visual.texture}' is missing or unreadable, and is not drawn.")
    return np.clip(visual.colour, 0, 1) if visual.colour else None


def _load_mesh_file(visual: Visual, link: str, max_faces: int, notes: list[str]) -> _Triangles:
    file = find_mesh(visual, link)
    _, is_exact_match = resolve_urdf_uri(visual.filename, visual.urdf)
    if not is_exact_match:
        notes.append(f"{visual.urdf}: some mesh paths do not exist. The files were found in {file.parent}.")
    digest = cache.digest_files(list_mesh_files(file))
    triangles, missing_files = _load_decimated(digest, max_faces, partial(_read_submeshes, file))
    if missing_files:
        notes.append(
            f"{file} references {format_list(missing_files)}, which is missing or unreadable. The URDF's colour is "
            "used instead."
        )
    if not len(triangles.faces):
        notes.append(f"{file} is empty, so link '{link}' is drawn without it.")
    return triangles


def _load_surface(surface: Surface, max_faces: int) -> _Triangles:
    submesh = (*surface, np.full((len(surface.colours), 2), np.nan))
    triangles, _ = _load_decimated(surface.digest, max_faces, lambda missing_files: [submesh])
    return triangles


def _load_decimated(digest: str, max_faces: int, read: _SubmeshReader) -> tuple[_Triangles, list[str]]:
    """Return the decimated mesh whose content has ``digest``, and the missing files. ``read`` runs on a cache miss."""
    key = cache.compute_digest(digest, max_faces, revisions.RENDERING)
    directory = cache.get_or_build("meshes", key, partial(_write_cache_entry, read, max_faces))
    with np.load(directory / "mesh.npz") as arrays:
        return _Triangles(*(arrays[name] for name in _Triangles._fields)), arrays["missing"].tolist()


def _create_primitive(visual: Visual) -> trimesh.Trimesh:
    from trimesh import creation

    if visual.shape == "box":
        return creation.box(visual.size)
    if visual.shape == "sphere":
        return creation.icosphere(2, visual.size[0])
    if visual.shape == "ellipsoid":
        return creation.icosphere(2).apply_scale(visual.size)
    radius, length = visual.size
    if visual.shape == "cylinder":
        return creation.cylinder(radius, length)
    return creation.capsule(length, radius, [12, 12])


def _write_cache_entry(read: _SubmeshReader, max_faces: int, directory: Path) -> None:
    missing_files: list[str] = []
    if submeshes := read(missing_files):
        face_vertices, colours, uv = (np.concatenate(arrays) for arrays in zip(*submeshes))
        triangles = _decimate_mesh(face_vertices, colours, uv, max_faces)
    else:
        triangles = _Triangles(np.empty((0, 3)), np.empty((0, 3), int), np.empty((0, 3)), np.empty((0, 2)))
    np.savez(directory / "mesh.npz", **triangles._asdict(), missing=np.array(sorted(set(missing_files)), str))


def _read_submeshes(file: Path, missing_files: list[str]) -> list[_Submesh]:
    """Return, for each submesh, its vertices (faces, 3, 3) in metres, its colours and its texture coordinates."""
    import trimesh

    if not file.stat().st_size:
        return []
    submeshes = []
    try:
        scene = trimesh.load_scene(file, resolver=materials.make_texture_resolver(file, missing_files), process=False)
        metres_per_unit = _read_metres_per_unit(file)
        for node in scene.graph.nodes_geometry:
            transform, name = scene.graph[node]
            mesh = scene.geometry[name]
            if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces):
                face_vertices = trimesh.transform_points(mesh.vertices, transform)[mesh.faces] * metres_per_unit
                submeshes.append((face_vertices, materials.get_face_colours(mesh), materials.get_face_uv(mesh)))
        cause = "it may be truncated"
    except Exception as error:  # trimesh propagates the arbitrary exceptions of its parsers.
        submeshes = []
        cause = str(error)
    if not submeshes and not _is_valid_empty_mesh(file):
        raise InputError(f"{file} contains no readable triangles ({cause}). Export it again as STL, DAE, OBJ or GLB.")
    return submeshes


def _is_valid_empty_mesh(file: Path) -> bool:
    """Return whether ``file`` is intact but has no faces. CAD exporters write such files for links without geometry."""
    if file.stat().st_size > _MAX_EMPTY_MESH_BYTES:
        return False
    content = file.read_bytes()
    suffix = file.suffix.lower()
    if suffix == ".stl" and content.lstrip().startswith(b"solid") and b"endsolid" in content:
        return b"facet" not in content
    if suffix == ".stl":
        return len(content) <= _STL_HEADER_BYTES and not any(content[80:])
    if suffix == ".dae":
        return b"</COLLADA>" in content and b"<p>" not in content
    return suffix == ".obj" and not re.search(rb"^\s*(f\s|<)", content, re.MULTILINE)


def _decimate_mesh(face_vertices: np.ndarray, colours: np.ndarray, uv: np.ndarray, max_faces: int) -> _Triangles:
    """Apply quadric decimation. Each new face takes the colour of the nearest original face."""
    import fast_simplification
    from scipy.spatial import KDTree

    vertices, faces = np.unique(face_vertices.reshape(-1, 3).astype(np.float32), axis=0, return_inverse=True)
    faces = faces.reshape(-1, 3)
    scale = np.ptp(vertices, axis=0).max()  # The thresholds of fast_simplification are absolute.
    # Thin parts collapse at a low face count, so the target grows until the silhouettes are preserved.
    target_count = max_faces
    while len(faces) > target_count:
        new_vertices, new_faces = fast_simplification.simplify(vertices / scale, faces, target_count=target_count)
        new_vertices = new_vertices * scale
        if _has_same_silhouettes((vertices, faces), (new_vertices, new_faces)):
            _, nearest = KDTree(face_vertices.mean(1)).query(new_vertices[new_faces].mean(1))
            return _Triangles(new_vertices, new_faces, colours[nearest], uv[nearest])
        target_count *= 4
    return _Triangles(vertices, faces, colours, uv)


def _has_same_silhouettes(original: tuple[np.ndarray, np.ndarray], decimated: tuple[np.ndarray, np.ndarray]) -> bool:
    """Compare two (vertices, faces) pairs in each orthographic view."""
    vertices, _ = original
    bounds = np.stack([vertices.min(0), vertices.max(0) + 1e-6])
    meshes = [Mesh.from_triangles(*arrays, _DEFAULT_COLOUR, 0) for arrays in (original, decimated)]
    renderer = Renderer(samples=1)
    for view in ORTHOGRAPHIC_VIEWS:
        camera = build_orthographic_camera(view, bounds, (128, 128))
        expected, actual = (renderer(mesh, np.eye(4)[None, None], camera).parts == 0 for mesh in meshes)
        if (expected ^ actual).sum() > _MAX_SILHOUETTE_ERROR * expected.sum():
            return False
    return True


def _read_metres_per_unit(file: Path) -> float:
    """Return the length unit that a COLLADA file declares, which trimesh does not apply. Other formats give 1."""
    if file.suffix.lower() != ".dae":
        return 1.0
    with file.open("rb") as stream:
        open_tags = []
        for event, element in etree.iterparse(stream, ("start", "end"), huge_tree=True, resolve_entities=False):
            if event == "start":
                open_tags.append(element.tag.rpartition("}")[2])
            elif open_tags.pop() == "asset" and len(open_tags) == 1:
                unit = element.find("{*}unit")
                return 1.0 if unit is None else float(unit.get("meter", 1))
    return 1.0
