"""Open Optuna's trial storage: a journal file or a database."""

import fcntl
import os
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend

from ioi_lightning.errors import InputError


class _JournalLock:
    """An flock on the journal, which the kernel releases if the process dies. Optuna's lock file would remain."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def acquire(self) -> bool:
        self._file = self._path.open("a+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        # A full disk can leave a partial last line, which would corrupt the next entry.
        size = self._file.seek(0, os.SEEK_END)
        if size and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.truncate(self._path.read_bytes().rfind(b"\n") + 1)
        return True

    def release(self) -> None:
        self._file.close()


def open_storage(location: str) -> optuna.storages.BaseStorage:
    """Open the storage at ``location``, which is a database URL or the path of a journal file."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if "://" not in location:
        lock: Any = _JournalLock(Path(location))
        return optuna.storages.JournalStorage(JournalFileBackend(location, lock))
    try:
        return optuna.storages.RDBStorage(location)
    except Exception as error:  # Each driver has its own exception types, whose messages may contain the password.
        raise InputError(
            f"--storage: the database cannot be opened ({type(error).__name__}). Check its URL and driver."
        ) from None
