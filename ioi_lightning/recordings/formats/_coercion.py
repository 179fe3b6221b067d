"""Coerces loosely typed metadata: floats for integers, strings for lists, bytes for strings, and nulls."""

import json
import math
from typing import Any

import numpy as np


def collect_strings(value: Any) -> list[str]:
    """Return the non-empty strings in ``value``, recursing into arrays, dictionaries, lists and tuples."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return [str(value)] if value else []
    if isinstance(value, np.ndarray):
        return collect_strings(value.tolist())
    if isinstance(value, dict):
        return collect_strings(list(value.values()))
    if isinstance(value, list | tuple):
        return [string for item in value for string in collect_strings(item)]
    return []


def to_string(value: Any) -> str:
    """Return the first non-empty string in ``value``, or an empty string."""
    return next(iter(collect_strings(value)), "")


def to_float(value: Any) -> float | None:
    """Return ``value`` as a float, or None if it is not a single finite number."""
    try:
        number = float(np.asarray(value).item())
    except TypeError, ValueError:
        return None
    return number if math.isfinite(number) else None


def to_int(value: Any) -> int | None:
    """Return ``value`` as an int, or None if it is not a single whole number."""
    number = to_float(value)
    return int(number) if number is not None and number.is_integer() else None


def to_positive_float(value: Any) -> float | None:
    """Return ``value`` as a float, or None if it is not a single finite number above zero."""
    number = to_float(value)
    return number if number is not None and number > 0 else None


def to_dict(value: Any) -> dict[str, Any]:
    """Return ``value`` if it is a dictionary, parse it if it is a JSON object, and otherwise return an empty one."""
    if not isinstance(value, dict):
        value = try_parse_json(to_string(value))
    return value if isinstance(value, dict) else {}


def try_parse_json(text: str) -> Any:
    """Return the parsed ``text``, or ``text`` itself if it is not valid JSON."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
