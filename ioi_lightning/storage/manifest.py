"""Protects users' files: a command overwrites only files that this package wrote and that are unmodified since."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.files import hash_file
from ioi_lightning.storage import cache
from ioi_lightning.storage.atomic import atomic_write, write_text

MANIFEST_FILE = ".ioi-files.json"


class OutputManifest:
    """Writes files into ``directory``, and records their hashes. Methods take file names relative to ``directory``.

    Args:
        manifest_path: Where the hashes are stored. By default they are in ``directory``, and so move with it.
    """

    def __init__(self, directory: Path, manifest_path: Path | None = None) -> None:
        self.directory = directory
        self._manifest_path = manifest_path or directory / MANIFEST_FILE

    @classmethod
    def for_file(cls, path: Path) -> OutputManifest:
        """Return a manifest for one output file. It is stored in the cache, so that the directory gains no other."""
        key = cache.compute_digest(str(path.resolve()))
        return cls(path.parent, cache.get_root() / "outputs" / key / MANIFEST_FILE)

    def _read_hashes(self) -> dict[str, list[str]]:
        try:
            return dict(json.loads(self._manifest_path.read_text()))
        except OSError, ValueError, TypeError:  # without a manifest, no file may be overwritten
            return {}

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file exists with the content that this package wrote."""
        path = self.directory / name
        return path.is_file() and hash_file(path) in self._read_hashes().get(name, [])

    def check_writable(self, *names: str) -> None:
        """Raise ``InputError`` if writing ``names`` would overwrite a file that a user created or edited."""
        for directory in (self.directory, *self.directory.parents):
            if directory.is_file():
                raise InputError(f"{directory} is a file, where a directory is needed. Give another --out.")
        for name in names:
            path = self.directory / name
            if (path.exists() or path.is_symlink()) and not self.is_unmodified(name):
                was_written = name in self._read_hashes()
                cause = "has been edited since ioi wrote it" if was_written else "was not written by ioi"
                raise InputError(f"{path} {cause}, and would be replaced. Move it, or give another --out.")

    def check_patterns_writable(self, *patterns: str) -> None:
        """Apply ``check_writable`` to every existing file that matches one of the glob ``patterns``."""
        self.check_writable(*self._glob(patterns))

    def _glob(self, patterns: Iterable[str]) -> list[str]:
        paths = [path for pattern in patterns for path in self.directory.glob(pattern)]
        return [path.relative_to(self.directory).as_posix() for path in paths]

    def register_existing(self, *patterns: str) -> None:
        """Create the manifest from the files that match ``patterns``, if there is none. Format 1 had no manifest."""
        if not self._manifest_path.exists():
            names = [name for name in self._glob(patterns) if (self.directory / name).is_file()]
            write_text(self._manifest_path, json.dumps({name: [hash_file(self.directory / name)] for name in names}))

    @contextmanager
    def atomic_write(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which is recorded and renamed to ``name`` if the block succeeds."""
        path = self.directory / name
        with atomic_write(path) as temp_path:
            yield temp_path
            self.check_writable(name)
            # The previous hash stays valid, in case the process is killed before the rename.
            hashes = [hash_file(path)] if path.exists() else []
            hashes.append(hash_file(temp_path))
            write_text(self._manifest_path, json.dumps(self._read_hashes() | {name: hashes}))

    def write(self, name: str, content: str | bytes) -> None:
        """Write and record one file."""
        with self.atomic_write(name) as temp_path:
            temp_path.write_bytes(content.encode() if isinstance(content, str) else content)

    def list_written(self) -> list[str]:
        """Return the name of every recorded file, including edited and deleted ones."""
        return list(self._read_hashes())

    def list_unmodified(self) -> list[str]:
        """Return the names of the recorded files that still have their recorded content."""
        return [name for name in self._read_hashes() if self.is_unmodified(name)]
