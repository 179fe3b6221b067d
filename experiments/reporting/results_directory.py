"""Select the output directory of a command whose results cannot be regenerated, without overwriting other results."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from ioi_lightning.errors import InputError
from ioi_lightning.storage.manifest import OutputManifest


def claim_results_directory(
    requested_path: str | Path | None, default_name: str, has_same_request: Callable[[Path], bool]
) -> OutputManifest:
    """Return the manifest of a directory that is empty, or that contains the results of the same request.

    Args:
        requested_path: The user's ``--out``. If None, use the first suitable directory among ``<default_name>``,
            ``<default_name>-2``, and so on.
        has_same_request: Returns whether a directory's results come from the current request.
    """

    def is_usable(directory: Path) -> bool:
        is_empty = not directory.is_file() and all(path.name.startswith(".") for path in directory.glob("*"))
        return is_empty or has_same_request(directory)

    if requested_path is None:
        candidates = (Path(f"{default_name}-{number}" if number > 1 else default_name) for number in count(1))
        directory = next(filter(is_usable, candidates))
    else:
        directory = Path(requested_path).expanduser()
        if not is_usable(directory):
            raise InputError(f"{directory} already contains other files or earlier results. Use another --out.")
    manifest = OutputManifest(directory)
    manifest.check_writable(*manifest.list_written())
    return manifest
