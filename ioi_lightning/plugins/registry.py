"""The one lookup for every kind of plug-in. A bundled part is named after its file, and a user's by its path."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.plugins.imports import PROJECT_ROOT
from ioi_lightning.plugins.loader import find_only_subclass, import_file, is_plugin, load_plugin
from ioi_lightning.runtime.files import require_file


@dataclass(frozen=True)
class Registry:
    """The plug-ins of one kind.

    Args:
        kind: The noun for one of them, as in error messages.
        package: The dotted name of the package that holds the bundled ones, one per file.
    """

    kind: str
    package: str

    @property
    def directory(self) -> Path:
        """The directory of ``package``."""
        return PROJECT_ROOT.joinpath(*self.package.split("."))

    def list_names(self) -> list[str]:
        """Return the names of the bundled parts. Files that start with an underscore hold shared code."""
        return sorted(path.stem for path in self.directory.glob("[!_]*.py"))

    def find_file(self, name: str, other_names: Iterable[str] = ()) -> Path:
        """Return the file of a bundled name or a path. An unknown name's error also lists ``other_names``."""
        if is_plugin(name):
            return require_file(Path(name))
        if name not in self.list_names():
            raise make_unknown_name_error(self.kind, name, [*self.list_names(), *other_names, "FILE.py"])
        return self.directory / f"{name}.py"

    def load_module(self, name: str, other_names: Iterable[str] = ()) -> ModuleType:
        """Import the file that ``find_file`` returns."""
        path = self.find_file(name, other_names)
        if is_plugin(name):
            return load_plugin(path)
        if "." in self.package:
            return import_module(f"{self.package}.{name}")
        # A top-level package is imported by path, since the working directory may hold a package of the same name.
        package = import_file(f"ioi_{self.package}", self.directory / "__init__.py")
        return import_module(f"{package.__name__}.{name}")

    def load_class[T](self, name: str, base: type[T], other_names: Iterable[str] = ()) -> type[T]:
        """Return the one subclass of ``base`` that the file of ``name`` defines."""
        return find_only_subclass(self.load_module(name, other_names), base)


SCHEMES = Registry("scheme", "conditioners")
CONTROLS = Registry("control", "ioi_lightning.controls.builtin")
METRICS = Registry("metric", "ioi_lightning.evaluation.metrics")
READERS = Registry("reader", "ioi_lightning.recordings.formats")
