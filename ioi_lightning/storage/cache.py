"""A content-addressed cache of derived data. An entry's key is a digest of everything that determines its content."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from filelock import FileLock, Timeout

from ioi_lightning.runtime.files import hash_file
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.storage.atomic import write_text

KINDS = (
    "meshes",
    "episodes",
    "rigs",
    "latents",
    "texts",
    "backbones",
    "policies",
    "features",
    "weights",
    "digests",
    "outputs",
)
"""The subdirectories of the cache."""
_KEY_LENGTH = 16
_CHECKSUM_FILE = "complete"
"""Lists an entry's files. It is written last, and so marks the entry as complete."""
_TIMESTAMP_RESOLUTION_SECONDS = 2


def get_root() -> Path:
    """Return the cache directory: ``$IOI_CACHE``, or else the platform's cache directory for the user."""
    directory = os.environ.get("IOI_CACHE") or platformdirs.user_cache_dir("ioi-lightning")
    return Path(directory).expanduser().absolute()


def compute_digest(*values: object) -> str:
    """Return a short hexadecimal digest of JSON-serializable ``values``."""
    # The constant 1 must not change: stored run ids and backbone fingerprints depend on it.
    text = json.dumps([1, values], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]


def digest_bytes(*contents: bytes) -> str:
    """Return a short digest of ``contents``, in this order."""
    return compute_digest([hashlib.sha256(content).hexdigest() for content in contents])


class Memo(dict[str, Any]):
    """A persistent dictionary of small values that are slow to compute. It starts empty if its file is damaged.

    Args:
        key: JSON-serializable values that identify the memo.
    """

    def __init__(self, *key: object) -> None:
        self._path = get_root() / "digests" / compute_digest(*key) / "memo.json"
        with contextlib.suppress(OSError, ValueError, TypeError):
            self.update(json.loads(self._path.read_text()))

    def save(self, values: dict[str, Any]) -> None:
        """Add ``values``, and write the memo to disk if any of them is new."""
        if any(self.get(name) != value for name, value in values.items()):
            self.update(values)
            write_text(self._path, json.dumps(self))


def hash_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Return each file's SHA-256. A file is read again only if its size, inode or timestamps have changed."""
    absolute_names = {path: str(path.absolute()) for path in paths}
    memo = Memo("files", [str(path.absolute().parent) for path in islice(absolute_names, 1)])

    def get_signature_and_hash(name: str) -> list[Any]:
        stat = Path(name).stat()
        signature = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]
        if name in memo and memo[name][0] == signature:
            return memo[name]
        # A file that was just written could change again without a new timestamp, so its signature is not stored.
        is_stable = time.time() - stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS
        return [signature if is_stable else [], hash_file(Path(name))]

    names = absolute_names.values()
    entries = dict(zip(names, parallel_map(get_signature_and_hash, names)))
    memo.save(entries)
    return {path: entries[name][1] for path, name in absolute_names.items()}


def digest_files(paths: Iterable[Path]) -> str:
    """Return a short digest of the files' contents, in this order."""
    ordered_paths = list(paths)
    hashes = hash_files(ordered_paths)
    return compute_digest([hashes[path] for path in ordered_paths])


def find_entry(kind: str, key: str) -> Path | None:
    """Return the directory of an entry, or None if it is missing, incomplete or damaged."""
    directory = get_root() / kind / key
    return directory if _is_intact(directory) else None


def get_or_build(kind: str, key: str, build: Callable[[Path], None]) -> Path:
    """Return the directory of an entry. If it is missing or damaged, first call ``build(directory)`` under a lock.

    The files of an interrupted ``build`` are kept, so that it can resume.
    """
    directory = get_root() / kind / key
    if _is_intact(directory):
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    with _make_lock(directory):
        if not _is_intact(directory):
            if (directory / _CHECKSUM_FILE).exists():
                shutil.rmtree(directory)
            directory.mkdir(exist_ok=True)
            build(directory)
            _write_checksums(directory)
    return directory


def _write_checksums(directory: Path) -> None:
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != _CHECKSUM_FILE]
    checksums = {path.relative_to(directory).as_posix(): [*_get_signature(path), hash_file(path)] for path in paths}
    write_text(directory / _CHECKSUM_FILE, json.dumps(checksums))


def _get_signature(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns]


def _is_intact(directory: Path) -> bool:
    """Return whether the entry matches its checksums. Only files with a new size or timestamp are read."""
    try:
        checksums = dict(json.loads((directory / _CHECKSUM_FILE).read_text()))
        for name, (*signature, expected_hash) in checksums.items():
            if _get_signature(directory / name) != signature and hash_file(directory / name) != expected_hash:
                return False
    except OSError, ValueError, TypeError:
        return False
    return True


def _make_lock(directory: Path, timeout: float = -1) -> FileLock:
    return FileLock(directory.with_suffix(".lock"), timeout=timeout)


class Usage(NamedTuple):
    """The disk usage of one kind of entry."""

    kind: str
    entry_count: int
    byte_count: int


def _list_entries(kind: str) -> list[Path]:
    return [path for path in (get_root() / kind).glob("[0-9a-f]" * _KEY_LENGTH) if path.is_dir()]


def measure_usage() -> list[Usage]:
    """Return the disk usage of each of ``KINDS``."""
    usages = []
    for kind in KINDS:
        directories = _list_entries(kind)
        files = [path for directory in directories for path in directory.rglob("*") if path.is_file()]
        usages.append(Usage(kind, len(directories), sum(path.stat().st_size for path in files)))
    return usages


def clear(kinds: Iterable[str] = KINDS) -> int:
    """Delete the entries of ``kinds`` that are not being built, and return their count. Other files are kept."""
    deleted_count = 0
    for kind in kinds:
        for directory in _list_entries(kind):
            with contextlib.suppress(Timeout), _make_lock(directory, timeout=0):
                (directory / _CHECKSUM_FILE).unlink(missing_ok=True)
                shutil.rmtree(directory)
                deleted_count += 1
    return deleted_count
