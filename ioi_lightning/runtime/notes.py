"""Notes are caveats on a result. The code that produces the result captures them, to store or to print them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_handlers: list[Callable[[str], None]] = []


def emit_note(text: str) -> None:
    """Pass ``text`` to the innermost ``capture_notes`` handler, or log it as a warning if there is none."""
    if _handlers:
        _handlers[-1](text)
    else:
        logging.getLogger("ioi_lightning").warning("Note: %s", text)


@contextmanager
def capture_notes(handler: Callable[[str], None]) -> Iterator[None]:
    """Call ``handler`` with each note that is emitted in the block."""
    _handlers.append(handler)
    try:
        yield
    finally:
        _handlers.pop()
