"""Validate and instantiate the entries of ``trainer.callbacks`` and ``trainer.loggers``.

The parameter ``key`` is ``"callbacks"`` or ``"loggers"``. Lightning and jsonargparse are imported lazily, because most
configs have no such entries.
"""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.config import ClassSpec, split_class_path
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.loader import find_only_subclass, is_plugin, load_plugin

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser, Namespace


def validate_class_spec(spec: ClassSpec, key: str) -> None:
    """Raise ``InputError`` if ``spec`` is invalid. Do not instantiate it, since a logger may open a connection."""
    if key == "loggers" and "save_dir" in list_parameter_names(find_logger_class(spec)):
        spec = spec.replace(init_args={"save_dir": "."} | spec.init_args)  # The run provides it.
    _parse_class_spec(spec, key)


def instantiate_class_spec(spec: ClassSpec, key: str) -> Any:
    """Return an instance of ``spec``."""
    parser, namespace = _parse_class_spec(spec, key)
    try:
        return parser.instantiate(namespace)["instance"]
    except ImportError as error:
        raise _make_error(spec, key, error) from None


def find_logger_class(spec: ClassSpec) -> type:
    """Return the class of a logger's ``spec``, or ``object`` if there is no such class."""
    from pydoc import locate

    class_path = _resolve_class_path(spec, "loggers")
    logger_class = locate(class_path if "." in class_path else f"lightning.pytorch.loggers.{class_path}")
    return logger_class if inspect.isclass(logger_class) else object


def list_parameter_names(logger_class: type) -> list[str]:
    """Return the names of the constructor's parameters."""
    return list(inspect.signature(logger_class).parameters)


def get_class_spec_identity(spec: ClassSpec) -> object:
    """Return the input of a run id for ``spec``. A user's file is identified by its source hash, not by its path."""
    path, class_name = split_class_path(spec.class_path)
    identity = compute_identity(Path(path)) if is_plugin(path) else path
    return [identity, class_name, spec.init_args]


def _get_base_class(key: str) -> type:
    from lightning.pytorch import Callback
    from lightning.pytorch.loggers import Logger

    return Callback if key == "callbacks" else Logger


def _resolve_class_path(spec: ClassSpec, key: str) -> str:
    """Return the name or the import path of the class, after importing a user's file."""
    class_path, class_name = split_class_path(spec.class_path)
    if not is_plugin(class_path):
        return class_path
    module = load_plugin(Path(class_path))
    return f"{module.__name__}.{class_name or find_only_subclass(module, _get_base_class(key)).__name__}"


def _parse_class_spec(spec: ClassSpec, key: str) -> tuple[ArgumentParser, Namespace]:
    from jsonargparse import ArgumentError, ArgumentParser

    content: dict[str, Any] = {"class_path": _resolve_class_path(spec, key), "init_args": dict(spec.init_args)}
    # A logger such as W&B's forwards further keyword arguments to its library, so they cannot be validated.
    if key == "loggers" and "kwargs" in (names := list_parameter_names(find_logger_class(spec))):
        content["dict_kwargs"] = {name: content["init_args"].pop(name) for name in spec.init_args if name not in names}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--instance", type=_get_base_class(key))
    try:
        return parser, parser.parse_object({"instance": content})
    except ArgumentError as error:
        raise _make_error(spec, key, error) from None


def _make_error(spec: ClassSpec, key: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())
    return InputError(f"trainer.{key}: {spec.class_path} cannot be instantiated. {cause} Check its name and init_args.")
