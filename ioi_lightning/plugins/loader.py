"""Imports a Python file that the user names: a scheme, control, metric, reader, callback, policy or judge."""

import hashlib
import importlib
import inspect
import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from ioi_lightning.errors import InputError
from ioi_lightning.plugins.imports import find_local_files

_plugin_directories: set[str] = set()
"""The entries that this module has added to ``sys.path``."""


def is_plugin(name: str) -> bool:
    """Return whether ``name`` is the path of a user's file, and not the name of a bundled part."""
    return name.endswith(".py")


def load_plugin(path: Path) -> ModuleType:
    """Import the file ``path``. It is executed again after it, or a local file that it imports, has changed."""
    files = tuple(find_local_files(path))
    digest = hashlib.sha256(b"\0".join([bytes(files[0]), *(file.read_bytes() for file in files)]))
    try:
        return _import_with_siblings(f"ioi_plugin_{digest.hexdigest()[:16]}", files)
    except Exception as error:
        raise InputError(f"{path} cannot be imported: {type(error).__name__}: {error}") from error


@cache
def _import_with_siblings(module_name: str, files: tuple[Path, ...]) -> ModuleType:
    directory = files[0].parent
    for sibling in files[1:]:  # sys.modules may hold an earlier version, or another directory's module of this name
        if sibling.is_relative_to(directory):
            sibling_name = ".".join(sibling.relative_to(directory).with_suffix("").parts)
            sys.modules.pop(sibling_name.removesuffix(".__init__"), None)
    _add_import_directory(str(directory))
    previous_flag = sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # the bytecode cache can miss an edit made within the same second
    try:
        return import_file(module_name, files[0])
    finally:
        sys.dont_write_bytecode = previous_flag


def _add_import_directory(directory: str) -> None:
    """Insert ``directory`` into ``sys.path`` before other plug-ins, and after the libraries, which it must not hide."""
    if directory in _plugin_directories and directory in sys.path:
        sys.path.remove(directory)
    plugin_indices = [index for index, entry in enumerate(sys.path) if entry in _plugin_directories]
    sys.path.insert(min(plugin_indices, default=len(sys.path)), directory)
    _plugin_directories.add(directory)
    importlib.invalidate_caches()


@cache
def import_file(module_name: str, path: Path) -> ModuleType:
    """Execute the file ``path`` as the module ``module_name``."""
    spec = spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    return module


def find_subclasses[T](module: ModuleType, base: type[T]) -> list[type[T]]:
    """Return the subclasses of ``base`` that ``module`` defines, without those that it imports."""
    classes = [member for _, member in inspect.getmembers(module, inspect.isclass)]
    return [member for member in classes if member.__module__ == module.__name__ and issubclass(member, base)]


def find_only_subclass[T](module: ModuleType, base: type[T]) -> type[T]:
    """Return the subclass of ``base`` that ``module`` defines. Raise ``InputError`` unless there is exactly one."""
    classes = find_subclasses(module, base)
    if len(classes) != 1:
        raise InputError(
            f"{module.__file__} defines {len(classes)} subclasses of {base.__name__}. It must define exactly one."
        )
    return classes[0]
