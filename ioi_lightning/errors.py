"""The exception for invalid input, and helpers that format its messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid input. The message names the file or key, the cause and the remedy, and the CLI prints no traceback."""


def format_list(names: Iterable[object], max_count: int = 16) -> str:
    """Join ``names`` with commas. Names after the first ``max_count`` are replaced by their count."""
    texts = [str(name) for name in names]
    if len(texts) > max_count:
        return f"{', '.join(texts[:max_count])} and {len(texts) - max_count} more"
    return ", ".join(texts) or "none"


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str], location: object = "") -> InputError:
    """Return the error for a misspelled ``name`` of a ``kind`` of thing, with the closest of ``valid_names``.

    Args:
        location: The file, key or flag in which the name was given.
    """
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    prefix = f"{location}: " if location else ""
    return InputError(f"{prefix}unknown {kind} '{name}'.{hint} Choose from: {format_list(choices)}.")
