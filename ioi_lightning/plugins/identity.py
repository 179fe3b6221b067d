"""The identity of a plug-in's code, which is part of the id of every run and cache entry that depends on it.

A user's file is identified by its source. A bundled part has a permanent identity in ``identities.json``, beside a hash
of the source for which that identity holds. Any other source, such as an edit in a clone, gets a new identity.

After refactoring a bundled part, run ``python -m ioi_lightning.plugins.identity`` to keep its identity. After changing
its results, add its key, such as ``scheme/adaln``, to that command. ``tests/plugins`` checks the choice.
"""

import hashlib
import json
import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.plugins.imports import find_local_files
from ioi_lightning.plugins.registry import CONTROLS, METRICS, SCHEMES
from ioi_lightning.plugins.source_hash import normalize_identifiers, strip_comments
from ioi_lightning.storage.atomic import write_text

_MANIFEST = Path(__file__).with_name("identities.json")
_REGISTRIES = {registry.directory: registry for registry in (SCHEMES, CONTROLS, METRICS)}


def compute_identity(path: Path) -> str:
    """Return a digest that changes with the behaviour of the file ``path`` and of the local files that it imports."""
    files = find_local_files(path)
    if key := _get_manifest_key(files[0]):
        source_hash = _hash_bundled_source(files)
        entry = _read_manifest().get(key)
        return entry["identity"] if entry and entry["source"] == source_hash else source_hash
    texts = [compute_identity(file) if _get_manifest_key(file) else strip_comments(file.read_bytes()) for file in files]
    return _hash_text("\0".join(filter(None, texts)))


def build_manifest(changed_keys: Collection[str] = ()) -> dict[str, dict[str, str]]:
    """Return the manifest for the current source. New parts, and those in ``changed_keys``, get a new identity."""
    previous = {key: entry["identity"] for key, entry in _read_manifest().items() if key not in changed_keys}
    manifest = {}
    for registry in _REGISTRIES.values():
        for name in registry.list_names():
            key = f"{registry.kind}/{name}"
            source_hash = _hash_bundled_source(find_local_files(registry.find_file(name)))
            manifest[key] = {"identity": previous.get(key, source_hash), "source": source_hash}
    for key in set(changed_keys) - manifest.keys():
        raise make_unknown_name_error("part", key, manifest)
    return manifest


def _get_manifest_key(path: Path) -> str | None:
    registry = _REGISTRIES.get(path.parent)
    return f"{registry.kind}/{path.stem}" if registry else None


@cache
def _read_manifest() -> dict[str, dict[str, str]]:
    return json.loads(_MANIFEST.read_text())


def _hash_bundled_source(files: list[Path]) -> str:
    return _hash_text(normalize_identifiers(tuple(file.read_bytes() for file in files)))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


if __name__ == "__main__":
    write_text(_MANIFEST, json.dumps(build_manifest(sys.argv[1:]), indent=2) + "\n")
