"""Convert user-supplied text to a part of a file name."""

import re

_MAX_LENGTH = 120


def slugify(text: str) -> str:
    """Replace each run of unsafe characters with an underscore, and truncate. The result is never empty."""
    return re.sub(r"[^A-Za-z0-9_=.,+-]+", "_", text).strip("._-")[:_MAX_LENGTH] or "_"
