"""Finds the joint positions in CSV exports of ROS's JointState messages, whose joint names are data and not headers."""

import re
from collections.abc import Sequence

_NAME_COLUMN_PATTERN = re.compile(r"(?:.*[./])?name[._\[/]?(\d*)\]?", re.IGNORECASE)
_POSITION_COLUMN_PATTERN = re.compile(r"(?:.*[./])?position[._\[/]?(\d*)\]?", re.IGNORECASE)
_NAMED_POSITION_PATTERN = re.compile(r".*/([^/]+)/position")
_JOINT_NAME_PATTERN = re.compile(r"(?!nan$|inf$)[^\W\d][\w./-]*")
_ECHO_PREFIX = ("sec", "nanosec", "frame_id")


def infer_echo_header(cells: Sequence[str]) -> list[str] | None:
    """Return the header that ``ros2 topic echo --csv`` omits, if ``cells`` are one of its rows."""
    fields = cells[len(_ECHO_PREFIX) :]
    joint_count = next((index for index, cell in enumerate(fields) if not _JOINT_NAME_PATTERN.fullmatch(cell)), 0)
    if not joint_count or len(fields) < 2 * joint_count or not (cells[0].isdecimal() and cells[1].isdecimal()):
        return None
    arrays = ("name", "position", "velocity", "effort")
    return [*_ECHO_PREFIX, *(f"{array}{index}" for array in arrays for index in range(joint_count))][: len(cells)]


def extract_joint_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Return the position cells of each joint by its name. A cell is empty if the row's message lacks the joint.

    The arrays ``name`` and ``position`` have a column per element, as from ``rostopic echo -p``, or a list in one
    cell, as from bagpy. PlotJuggler has the columns ``TOPIC/JOINT/position`` instead.
    """
    name_indices = _find_array_columns(header, _NAME_COLUMN_PATTERN)
    position_indices = _find_array_columns(header, _POSITION_COLUMN_PATTERN)
    if name_indices and position_indices:
        messages = [dict(zip(_read_array(row, name_indices), _read_array(row, position_indices))) for row in rows]
    else:
        matches = {
            index: match for index, name in enumerate(header) if (match := _NAMED_POSITION_PATTERN.fullmatch(name))
        }
        if len({match[1] for match in matches.values()}) < len(matches):  # Several topics have the same joints.
            return {}
        messages = [{match[1]: row[index] for index, match in matches.items() if index < len(row)} for row in rows]
    # In a message with fewer joints than the header, the positions are shifted into the columns of the names.
    messages = [message if all(map(_JOINT_NAME_PATTERN.fullmatch, message)) else {} for message in messages]
    names = dict.fromkeys(name for message in messages for name in message)
    return {name: [message.get(name, "") for message in messages] for name in names}


def _find_array_columns(header: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    """Return the indices of the columns that match ``pattern`` in element order, or none if they form two arrays."""
    matches = [(int(match[1] or 0), index) for index, name in enumerate(header) if (match := pattern.fullmatch(name))]
    return [index for _, index in sorted(matches)] if len(dict(matches)) == len(matches) else []


def _read_array(row: Sequence[str], indices: list[int]) -> list[str]:
    cells = [row[index] if index < len(row) else "" for index in indices]
    if len(cells) > 1:
        return cells
    text = re.sub(r"^array\(('\w', )?", "", cells[0])
    return re.findall(r"[^\s,;'\"()\[\]]+", text) if text.startswith(("[", "(")) else cells
