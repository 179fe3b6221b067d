"""Describe each config key by its type, default and attribute docstring, for ``--help`` and the manual."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from experiments.config import RunConfig
from ioi_lightning.config.base import StrictModel


class SettingDescription(NamedTuple):
    key: str
    """Dotted key, such as ``trainer.max_steps``."""
    type_name: str
    """Type of the value as it is written in YAML, such as ``list[str]``."""
    default: Any
    """JSON-compatible default of the settings class. A preset may override it."""
    description: str
    """The attribute's docstring on one line, or an empty string if it has none."""


def describe_settings(settings_class: type[StrictModel] = RunConfig, prefix: str = "") -> Iterator[SettingDescription]:
    """Yield a description of each setting in ``settings_class`` and its sections, in declaration order.

    The source is parsed on each call. Pydantic's ``use_attribute_docstrings`` would parse it on every import.

    Args:
        settings_class: The root of the config tree.
        prefix: Text to prepend to each key, such as ``"trainer."``.
    """
    docstrings = _parse_attribute_docstrings(settings_class)
    defaults = settings_class().model_dump(mode="json")
    for name, field in settings_class.model_fields.items():
        annotation = field.annotation
        if inspect.isclass(annotation) and issubclass(annotation, StrictModel):
            yield from describe_settings(annotation, f"{prefix}{name}.")
        else:
            yield SettingDescription(prefix + name, _format_type(annotation), defaults[name], docstrings.get(name, ""))


def _parse_attribute_docstrings(settings_class: type[StrictModel]) -> dict[str, str]:
    """Return the docstring of each annotated attribute of ``settings_class`` and its base classes, by name."""
    docstrings = {}
    for base in reversed(settings_class.__mro__):
        if not issubclass(base, StrictModel):
            continue
        source = textwrap.dedent(inspect.getsource(base))
        (definition,) = ast.parse(source).body
        assert isinstance(definition, ast.ClassDef)
        for statements in pairwise(definition.body):
            match statements:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


def _format_type(annotation: Any) -> str:
    """Return the name of the type ``annotation`` in YAML terms: tuples are lists, and ``None`` is ``null``."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is Literal:
        return " | ".join(map(repr, arguments))
    if origin is Union:
        return " | ".join(map(_format_type, arguments))
    if origin is list or (origin is tuple and arguments[-1] is Ellipsis):
        return f"list[{_format_type(arguments[0])}]"
    if origin is tuple:
        return f"[{', '.join(map(_format_type, arguments))}]"
    if origin is dict:
        return "mapping"
    if annotation is NoneType:
        return "null"
    if inspect.isclass(annotation) and issubclass(annotation, StrictModel):
        return f"{{{', '.join(annotation.model_fields)}}}"
    return annotation.__name__
