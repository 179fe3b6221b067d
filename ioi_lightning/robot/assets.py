"""Resolves the mesh, material and texture files that a URDF or a mesh file references."""

import mmap
import os
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

_MAX_ANCESTOR_COUNT = 4
_TEXTURE_DIRECTORIES = (".", "textures", "../textures", "../materials/textures", "../../materials/textures", "..")
_REFERENCE_PATTERNS = {
    ".dae": rb"<init_from>(?:\s*<ref>)?([^<]+\.\w+)\s*<",
    ".obj": rb"mtllib[ \t]+([^\r\n]+)",
    ".mtl": rb"(?i:map_kd)[ \t]+([^\r\n]+)",
    ".gltf": rb'"uri"\s*:\s*"(?!data:)([^"]+)"',
    ".glb": rb'"uri"\s*:\s*"(?!data:)([^"]+)"',
    ".ply": rb"TextureFile[ \t]+([^\r\n]+)",
}


def resolve_urdf_uri(uri: str, urdf: Path) -> tuple[Path | None, bool]:
    """Find the file that ``uri`` references in the file ``urdf``.

    Returns:
        The file or None, and whether it is an exact match. Otherwise only a suffix of its path matches ``uri``.
    """
    directory = urdf.absolute().parent
    ancestors = [directory, *directory.parents]
    ros_paths = [Path(entry) for entry in os.environ.get("ROS_PACKAGE_PATH", "").split(os.pathsep) if entry]
    scheme, path = _split_uri(uri)
    if scheme in ("package", "model"):
        candidates = [base / path for base in ancestors + ros_paths]
        # The package's directory may have another name, as is usual for a downloaded archive.
        path_in_package = path.partition("/")[2]
        candidates += [base / path_in_package for base in ancestors[:3]]
    else:
        candidates = [directory / path, directory / unquote(path)]
    if file := _find_first_file(candidates):
        return file, True
    # Visual and collision meshes often share a file name, so a suffix includes at least one directory.
    components = [component for component in PurePosixPath(unquote(path)).parts if component not in ("/", "..")]
    suffixes = ["/".join(components[start:]) for start in range(len(components) - 1)]
    bases = ancestors[:_MAX_ANCESTOR_COUNT] + ros_paths
    return _find_first_file([base / suffix for suffix in suffixes for base in bases]), False


def resolve_mesh_reference(uri: str, mesh: Path) -> Path | None:
    """Find the material or texture that the file ``mesh`` references as ``uri``.

    Exporters often write absolute paths, so the conventional texture directories are also searched for the file name.
    """
    _, path = _split_uri(uri)
    spellings = [path, unquote(path)]
    file_names = [PurePosixPath(spelling).name for spelling in spellings]
    file_names += path.split()[-1:]  # In an MTL file, options such as '-s 1 1 1' precede the name.
    candidates = [mesh.parent / spelling for spelling in spellings]
    candidates += [mesh.parent / directory / name for name in file_names for directory in _TEXTURE_DIRECTORIES]
    return _find_first_file(candidates)


def list_mesh_files(mesh: Path) -> list[Path]:
    """Return ``mesh`` and the existing material and texture files that it references, transitively."""
    files = [mesh]
    for file in files:
        for uri in _read_references(file):
            dependency = resolve_mesh_reference(uri, mesh)
            if dependency and dependency.resolve() not in map(Path.resolve, files):
                files.append(dependency)
    return files


def _read_references(file: Path) -> list[str]:
    pattern = _REFERENCE_PATTERNS.get(file.suffix.lower())
    if pattern is None or not file.stat().st_size:
        return []
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [os.fsdecode(uri) for uri in dict.fromkeys(re.findall(pattern, content))]


def _split_uri(uri: str) -> tuple[str, str]:
    scheme, _, path = uri.strip().replace("\\", "/").rpartition("://")
    return scheme, path


def _find_first_file(candidates: list[Path]) -> Path | None:
    """Return the first candidate that exists. Fall back to ignoring case, for URIs that were written on Windows."""
    for candidate in candidates:
        if os.path.isfile(candidate):  # noqa: PTH113, because it never raises
            return candidate
    return next(filter(None, map(_find_ignoring_case, candidates)), None)


def _find_ignoring_case(path: Path) -> Path | None:
    try:
        siblings = sorted(path.parent.iterdir())
    except OSError, ValueError:
        return None
    return next((file for file in siblings if file.name.casefold() == path.name.casefold() and file.is_file()), None)
