"""Convert between nested config dictionaries and flat dictionaries with dotted keys."""

from collections.abc import Mapping
from typing import Any

from ioi_lightning.errors import InputError

Overrides = dict[str, Any]
"""Config values by dotted key, such as ``{"trainer.max_steps": 100}``."""


def flatten_config(tree: Mapping[str, Any], location: object = "", prefix: str = "") -> Overrides:
    """Return the leaves of ``tree`` by dotted key.

    Args:
        tree: A nested dictionary, whose keys may themselves contain dots.
        location: The file or flag that ``tree`` came from, for error messages.
        prefix: Text to prepend to each key.
    """
    flat: Overrides = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            leaves = flatten_config(value, location, f"{prefix}{key}.")
        else:
            leaves = {f"{prefix}{key}": value}
        if duplicate_keys := leaves.keys() & flat.keys():
            raise InputError(
                f"{location}: '{min(duplicate_keys)}' is given twice, as a dotted key and in a section. Remove one."
            )
        flat |= leaves
    return flat


def unflatten_config(flat: Overrides, location: object) -> dict[str, Any]:
    """Invert ``flatten_config``. ``location`` names the source of ``flat`` in error messages."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise InputError(f"{location}: '{section}' is a value and not a section, so '{key}' cannot be set.")
        node[name] = value
    return tree
