"""Parses a URDF's XML. It tolerates the same defects as ROS, unless they could drop a part of the robot."""

import itertools
import re
import shlex
from pathlib import Path
from typing import Any

from lxml import etree

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.files import MAX_TEXT_BYTES, require_file

Element = Any

_RECOVERABLE_ERRORS = re.compile(
    "NS_ERR_.*|ERR_(HYPHEN_IN_COMMENT|RESERVED_XML_NAME|INVALID_ENCODING|SPACE_REQUIRED|VERSION_MISSING|UNKNOWN_VERSION)"
)
"""The libxml2 errors after which every element is still parsed. A truncated file causes other errors."""
_STRUCTURAL_TAGS = ("link", "joint", "visual", "geometry", "origin", "axis", "limit", "mimic")


def read_xml(path: Path) -> tuple[Element, list[str]]:
    """Return the root element with namespaces removed, and the names of its unexpanded xacro tags."""
    if require_file(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for a URDF.")
    parser = etree.XMLParser(recover=True, resolve_entities="internal", remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(path.read_bytes().lstrip(), parser)
    except etree.XMLSyntaxError:
        root = None
    errors = parser.error_log.filter_from_errors()
    errors = [error for error in errors if not _RECOVERABLE_ERRORS.fullmatch(error.type_name)]
    if errors or root is None:
        cause = f"line {errors[0].line}: {errors[0].message.strip()}" if errors else "it has no elements"
        raise InputError(f"{path} is not valid XML ({cause}). Correct it.")
    xacro_elements = []
    for element in root.iter(etree.Element):
        namespace, name = re.fullmatch(r"(.*[}:])?(.*)", element.tag).groups("")  # type: ignore[union-attr]
        is_xacro = ("xacro" in namespace and element.prefix is not None) or namespace == "xacro:"
        element.tag = f"xacro.{name}" if is_xacro else name
        if is_xacro:
            xacro_elements.append(element)
    if root.tag not in ("robot", "mujoco"):
        raise InputError(
            f"{path} is not a URDF or MJCF: its root element is <{root.tag}>, expected <robot> or <mujoco>."
        )
    if xacro_elements and (path.suffix == ".xacro" or _has_structural_tags(xacro_elements)):
        raise make_xacro_error(path)
    return root, list(dict.fromkeys(element.tag.replace(".", ":", 1) for element in xacro_elements))


def _has_structural_tags(xacro_elements: list[Element]) -> bool:
    """Return whether expanding ``xacro_elements`` would change the robot. Macros that are never called are ignored."""
    called_names = {element.tag.removeprefix("xacro.") for element in xacro_elements}
    for element in xacro_elements:
        is_unused_macro = element.tag == "xacro.macro" and element.get("name") not in called_names
        if not is_unused_macro and next(element.iter(*_STRUCTURAL_TAGS), None) is not None:
            return True
    return False


def make_xacro_error(path: Path) -> InputError:
    """Return the error for the xacro template ``path``, with a command that expands it to an unused file name."""
    stem = path.name.partition(".")[0]
    candidates = (path.with_name(f"{stem}_expanded{index or ''}.urdf") for index in itertools.count())
    output_path = next(candidate for candidate in candidates if not candidate.exists())
    command = shlex.join(["xacro", str(path), "-o", str(output_path)])
    return InputError(f"{path} is a xacro template. Expand it first: {command} (pip install xacro).")
