"""Dataset readers, one per module. Each defines ``read(path)``, which returns None if ``path`` has another format.

Readers are tried in increasing order of their module's ``RANK``, which defaults to 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ioi_lightning.errors import InputError
from ioi_lightning.plugins.registry import READERS
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.formats._custom_reader import run_custom_reader
from ioi_lightning.recordings.formats._diagnostics import explain_missing_episodes
from ioi_lightning.recordings.formats._files import episode_id, files_under, find_broken_links, format_skipped_notes
from ioi_lightning.recordings.formats._hub import open_hub_lerobot
from ioi_lightning.storage import hub

__all__ = ["episode_id", "files_under", "format_skipped_notes", "open_recording"]


def open_recording(name: str, reader: str | None = None, cameras: Sequence[str] = ()) -> tuple[Path, Recording]:
    """Detect the format of a dataset, and return its local path and its episodes.

    Args:
        name: A directory, a file, or the id of a dataset on the Hugging Face Hub.
        reader: A Python file that defines ``read(path)``, to use instead of the bundled readers.
        cameras: The full or short names of the cameras that will be read, if known. For a LeRobot dataset on the Hub,
            only their videos are downloaded.

    Raises:
        InputError: If no episode can be read.
    """
    # A name such as "data/typo" also has the form of a Hub id.
    has_local_parent = Path(name).parent != Path() and Path(name).parent.is_dir()
    if not hub.is_hub_id(name) or has_local_parent:
        path = Path(name).expanduser()
    elif not reader and (hub_dataset := open_hub_lerobot(name, cameras)):
        return hub_dataset
    else:
        path = hub.download_snapshot(name, kind="dataset")
    if not path.exists():
        raise InputError(f"{name}: no such file or directory. Check the path.")

    recording = run_custom_reader(Path(reader).expanduser(), path) if reader else _try_bundled_readers(path)
    link_notes = format_skipped_notes("broken symbolic link(s)", find_broken_links(path))
    if recording and recording.unreadable and not recording.episodes:
        raise InputError(next(iter(recording.unreadable.values())))
    if recording is None or not recording.episodes:
        raise InputError(" ".join([explain_missing_episodes(path, recording), *link_notes]))
    return path, replace(recording, notes=recording.notes + link_notes)


def _try_bundled_readers(path: Path) -> Recording | None:
    readers = {name: READERS.load_module(name) for name in READERS.list_names()}
    for name in sorted(readers, key=lambda name: getattr(readers[name], "RANK", 0)):
        try:
            recording: Recording | None = readers[name].read(path)
        except KeyError as error:
            raise InputError(
                f"{path} looks like a {name} dataset, but lacks {error}. See docs/reference/formats.md for the layout."
            ) from None
        if recording:
            return recording
    return None
