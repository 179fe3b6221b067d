"""Progress events. Long operations report them, and their caller decides how to display them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

Listener = Callable[[str, int, int], None]
"""Takes the label of the operation, its completed steps and its total steps."""

_listeners: list[Listener] = []


@contextmanager
def capture_progress(listener: Listener) -> Iterator[None]:
    """Call ``listener`` with each progress event in the block."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report_progress(label: str, completed: int, total: int) -> None:
    """Send a progress event to all listeners."""
    for listener in _listeners:
        listener(label, completed, total)


def track_progress[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield ``items``, and report progress after each one."""
    report_progress(label, 0, total)
    for completed, item in enumerate(items, 1):
        yield item
        report_progress(label, completed, total)
