"""Reads users' files, with errors that name the file and the remedy."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ioi_lightning.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20


def require_file(path: Path) -> Path:
    """Return ``path``. Raise ``InputError`` if it is missing, empty or a Git LFS pointer."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    with path.open("rb") as file:
        header = file.read(40)
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run 'git lfs pull' in its repository.")
    if not header:
        raise InputError(f"{path} is empty. Copy or download it again.")
    return path


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    if require_file(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for text files. Split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    """Read and parse a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore or download it again.") from None


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file ``path``."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
