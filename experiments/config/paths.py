"""Resolve the relative paths in config overrides, from a file or from the command line."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from experiments.config.overrides import Overrides, flatten_config
from ioi_lightning.config.settings import parse_name_list
from ioi_lightning.config.yaml_loading import parse_yaml
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.storage.hub import is_hub_id

_PATH_KEYS = ("data.mapping", "data.reader", "backbone.pretrained", "metrics.i3d_weights")
_RECORDING_KEYS = ("data.path", "data.test_path")
_PLUGIN_LIST_KEYS = (
    "metrics.test",
    "metrics.validation",
    "conditioner.controls",
    "trainer.callbacks",
    "trainer.loggers",
)


def resolve_paths(overrides: Mapping[str, Any], base_directory: Path, location: object = "") -> Overrides:
    """Flatten ``overrides``, and make its paths absolute. Hub ids and the names of bundled plug-ins are unchanged.

    Args:
        overrides: Config values, nested or by dotted key.
        base_directory: The directory that relative paths start from.
        location: The file or flag that ``overrides`` came from, for error messages.
    """
    flat = flatten_config(overrides, location)
    return {key: _resolve_value(key, value, base_directory) for key, value in flat.items()}


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """Parse the ``KEY=VALUE`` arguments of ``--set``. Values are YAML, and paths start from the working directory."""
    overrides = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as trainer.max_steps=100.")
        key = key.strip()
        overrides[key] = text if key == "backbone.prompt" else parse_yaml(text, f"--set {key}")
    return resolve_paths(overrides, Path(), "--set")


def split_class_path(class_path: str) -> tuple[str, str]:
    """Split ``FILE.py:Class`` into the file and the class name. Return ``(class_path, "")`` for any other text."""
    file, _, class_name = class_path.rpartition(":")
    return (file, class_name) if is_plugin(file) else (class_path, "")


def _resolve_value(key: str, value: Any, base_directory: Path) -> Any:
    if key in _RECORDING_KEYS and isinstance(value, list | tuple):
        return [_resolve_recording(entry, base_directory) for entry in value]
    if key in _PATH_KEYS + _RECORDING_KEYS:
        return _resolve_path(value, base_directory)
    if key == "scheme":
        return _resolve_plugin(value, base_directory)
    if key in _PLUGIN_LIST_KEYS:
        entries = parse_name_list(value)
        if isinstance(entries, list | tuple):
            return [_resolve_plugin(entry, base_directory) for entry in entries]
    return value


def _resolve_path(value: Any, base_directory: Path) -> Any:
    if not isinstance(value, str | Path):
        return value
    path = base_directory / Path(value).expanduser()
    if path.exists() or (path.suffix and not is_hub_id(str(value))):
        return str(path.resolve())
    return str(value)


def _resolve_recording(entry: Any, base_directory: Path) -> Any:
    if not isinstance(entry, dict):
        return _resolve_path(entry, base_directory)
    return entry | {key: _resolve_path(entry[key], base_directory) for key in ("path", "mapping") if key in entry}


def _resolve_plugin(entry: Any, base_directory: Path) -> Any:
    if isinstance(entry, dict) and "class_path" in entry:
        return entry | {"class_path": _resolve_plugin(entry["class_path"], base_directory)}
    if not isinstance(entry, str | Path):
        return entry
    file, class_name = split_class_path(str(entry))
    if not is_plugin(file):
        return str(entry)
    path = (base_directory / Path(file).expanduser()).resolve()
    return f"{path}:{class_name}" if class_name else str(path)
