"""Finds the local files that a plug-in imports, without running any of them."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.files import require_file

PROJECT_ROOT = Path(__file__).resolve().parents[2]
_PLUGIN_PACKAGES = ("conditioners.", "ioi_lightning.controls.builtin.", "ioi_lightning.evaluation.metrics.")
_PROJECT_PACKAGES = ("ioi_lightning", "conditioners", "experiments", "ablations")
"""Outside ``_PLUGIN_PACKAGES``, this code is identified by ``storage.revisions`` and not by its source."""


def find_local_files(path: Path) -> list[Path]:
    """Return ``path`` and every file that it imports, directly or transitively, except for installed libraries."""
    files = [require_file(path).resolve()]
    for file in files:
        try:
            imports = _parse_imports(file.read_bytes())
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{file} is not valid Python: {error}. Correct it.") from None
        for level, module_name in imports:
            root = file.parents[level - 1] if level else _find_import_root(module_name, files[0].parent)
            if root is not None:
                files += [imported for imported in _find_module_files(module_name, root) if imported not in files]
    return files


@lru_cache(256)
def _parse_imports(source: bytes) -> list[tuple[int, str]]:
    """Return the relative import level and the dotted name of everything that ``source`` imports."""
    imports = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            imports += [(node.level, prefix + alias.name) for alias in node.names]
    return imports


def _find_import_root(module_name: str, plugin_directory: Path) -> Path | None:
    """Return the directory against which an absolute import resolves, or None for a library."""
    package = module_name.partition(".")[0]
    if package in _PROJECT_PACKAGES:
        return PROJECT_ROOT if module_name.startswith(_PLUGIN_PACKAGES) else None
    if _is_library(package):
        return None
    if (plugin_directory / f"{package}.py").is_file() or (plugin_directory / package).is_dir():
        return plugin_directory
    location = _locate_package(package)
    return location and location.parent


def _locate_package(package: str) -> Path | None:
    """Return the file or directory that ``import package`` would load."""
    spec = find_spec(package)
    if spec is None:
        return None
    return Path(next(iter(spec.submodule_search_locations or ()), None) or spec.origin or "")


@cache
def _is_library(package: str) -> bool:
    if package in sys.stdlib_module_names or package == "__main__":
        return True
    location = _locate_package(package)
    if location is None:
        return False
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
    return is_installed or location.is_relative_to(sysconfig.get_path("stdlib"))


def _find_module_files(module_name: str, root: Path) -> Iterator[Path]:
    """Yield the modules along a dotted name, with each ``__init__.py`` that is not this project's."""
    path = root
    for part in module_name.split("."):
        path = path / part
        candidates = [] if root == PROJECT_ROOT else [path / "__init__.py"]
        candidates.append(path.with_name(f"{part}.py"))
        yield from (file.resolve() for file in candidates if file.is_file())
