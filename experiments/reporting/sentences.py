"""Join phrases into an English enumeration."""

from collections.abc import Sequence


def join_phrases(phrases: Sequence[str], conjunction: str = "and", max_count: int | None = None) -> str:
    """Join ``phrases`` as "a, b and c". If there are more than ``max_count``, a count replaces the last ones."""
    if max_count and len(phrases) > max_count:
        phrases = [*phrases[: max_count - 1], f"{len(phrases) - max_count + 1} more"]
    return f"{', '.join(phrases[:-1])} {conjunction} {phrases[-1]}" if len(phrases) > 1 else phrases[0]
