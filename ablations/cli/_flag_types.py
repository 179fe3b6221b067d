"""Parsers for the values of flags. They raise ``ArgumentTypeError``, whose message argparse prints."""

from argparse import ArgumentTypeError

from ioi_lightning.errors import InputError


def parse_names(text: str) -> list[str]:
    """Split ``text`` at commas, and drop whitespace and empty items."""
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_integers(text: str) -> list[int]:
    """Parse comma-separated integers."""
    return [_parse_integer(item) for item in parse_names(text)]


def parse_positive_integers(text: str) -> list[int]:
    """Parse comma-separated integers that are at least 1."""
    return [parse_positive_int(item) for item in parse_names(text)]


def parse_floats(text: str) -> list[float]:
    """Parse comma-separated floats."""
    try:
        return [float(item) for item in parse_names(text)]
    except ValueError:
        raise ArgumentTypeError(f"expected comma-separated numbers, got '{text}'") from None


def parse_positive_int(text: str) -> int:
    """Parse an integer that is at least 1."""
    return _parse_integer(text, minimum=1)


def parse_non_negative_int(text: str) -> int:
    """Parse an integer that is at least 0."""
    return _parse_integer(text, minimum=0)


def broadcast_values(values: list[str], recording_count: int, flag: str) -> list[str | None]:
    """Return one value of a repeatable ``flag`` per recording. A single value applies to all, and none gives None."""
    if len(values) not in (0, 1, recording_count):
        raise InputError(
            f"{flag} is passed {len(values)} times for {recording_count} recording(s). "
            "Pass it once, or once per recording."
        )
    return [values[index % len(values)] if values else None for index in range(recording_count)]


def _parse_integer(text: str, minimum: int | None = None) -> int:
    try:
        value = int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected an integer, got '{text}'") from None
    if minimum is not None and value < minimum:
        raise ArgumentTypeError(f"must be at least {minimum}, got {value}")
    return value
