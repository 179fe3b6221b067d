"""Atomic file writes: after a crash, a file has either its old or its new content."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` if the block succeeds. Parent directories are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".part-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write ``text`` to ``path`` atomically, as UTF-8."""
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")
