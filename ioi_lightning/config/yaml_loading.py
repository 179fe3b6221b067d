"""Parses users' YAML, and rejects documents that PyYAML would misread or expand without bound."""

from pathlib import Path
from typing import Any

import yaml

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.files import read_text, require_file

MAX_YAML_BYTES = 16 * 2**20
MAX_ALIASED_VALUES = 100_000


class _StrictLoader(yaml.SafeLoader):
    """Rejects duplicate keys, recursive aliases and excessive alias expansion. Dates are kept as strings."""

    def construct_document(self, node: yaml.Node) -> Any:
        sizes: dict[yaml.Node, int | None] = {}
        if _count_expanded_values(node, sizes) > len(sizes) + MAX_ALIASED_VALUES:
            raise yaml.MarkedYAMLError(problem=f"its aliases repeat over {MAX_ALIASED_VALUES} values, the limit")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, LookupError:  # such as 0x_, or a word with the tag !!int
            type_name = node.tag.rpartition(":")[2]
            problem = f"'{str(node.value)[:40]}' is not a valid {type_name}; quote it if it is a string"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


_StrictLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _count_expanded_values(node: yaml.Node, sizes: dict[yaml.Node, int | None]) -> int:
    """Count the values in ``node`` after alias expansion. ``sizes`` is the memo, with None for the node's ancestors."""
    if node not in sizes:
        sizes[node] = None
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _check_keys(node)
            children = [child for pair in node.value for child in pair]
        sizes[node] = 1 + sum(_count_expanded_values(child, sizes) for child in children)
    size = sizes[node]
    if size is None:
        raise yaml.MarkedYAMLError(problem="an alias refers to its own anchor", problem_mark=node.start_mark)
    return size


def _check_keys(node: yaml.MappingNode) -> None:
    names = set()
    for key, _ in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
        if key.value in names:
            raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
        names.add(key.value)


def parse_yaml(text: str, location: object) -> Any:
    """Parse ``text``. Errors name ``location`` and the line."""
    try:
        return yaml.load(text, _StrictLoader)
    except RecursionError:
        raise InputError(f"{location} is nested hundreds of levels deep. Flatten it.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{location}{line}: {getattr(error, 'problem', error)}. Correct the YAML.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse the file ``path``, whose top level must be a mapping."""
    if require_file(path).stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_YAML_BYTES >> 20} MiB for YAML. Split it.")
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold 'key: value' lines.")
    return content
