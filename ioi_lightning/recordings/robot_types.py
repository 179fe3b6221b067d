"""What a dataset's ``robot_type``, as LeRobot records it, implies about its robot and its units."""

import re
from typing import Literal

_BUNDLED_ROBOT_PATTERNS = {
    "so101": r"((bi|dual)_)?so(_?10[01])?(_follower)?(_bimanual)?",
    "panda": r"franka|panda|franka(_emika)?_panda",
}
_PERCENT_PATTERN = r"(bi_)?(so10[01]|koch|omx)_follower"
_DEGREES_PATTERN = r"(bi_)?so_follower|(so10[01]|koch)(_bimanual)?"


def _matches(pattern: str, robot_type: str) -> bool:
    return re.fullmatch(pattern, re.sub(r"\W+", "_", robot_type.lower())) is not None


def infer_robot_name(robot_type: str) -> str | None:
    """Return the bundled robot that ``robot_type`` denotes, if any. An SO-100 is rendered as an SO-101."""
    return next((name for name, pattern in _BUNDLED_ROBOT_PATTERNS.items() if _matches(pattern, robot_type)), None)


def infer_default_units(robot_type: str) -> Literal["percent", "degrees"] | None:
    """Return the default units of revolute joints in the LeRobot releases that write ``robot_type``, if known."""
    if _matches(_PERCENT_PATTERN, robot_type):
        return "percent"
    return "degrees" if _matches(_DEGREES_PATTERN, robot_type) else None
