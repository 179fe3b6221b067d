"""Finds the files of a dataset, derives episode ids from their paths, and reports skipped files."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.episode import parse_split_name


def files_under(path: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files at or below ``path`` whose names end in one of the lowercase ``suffixes``.

    Symbolic links are followed and hidden files are skipped. The order is natural: episode2 precedes episode10.
    """
    suffixes = tuple(suffixes)
    if path.is_file():
        return [path] if path.name.lower().endswith(suffixes) else []
    files = [entry.path for entry in _walk_files(path) if entry.name.lower().endswith(suffixes)]
    return [Path(file) for file in sorted(files, key=make_natural_sort_key)]


def find_broken_links(path: Path) -> list[str]:
    """Return the symbolic links whose targets do not exist, relative to ``path``."""
    links = [entry.path for entry in _walk_files(path) if entry.is_symlink() and not Path(entry).exists()]
    return sorted(os.path.relpath(link, path) for link in links)


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[os.DirEntry[str]]:
    """Yield all entries that are not directories. Links to one of ``ancestors``, or above it, are not followed."""
    if not directory.is_dir():
        return
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in ancestors):
        return
    try:
        entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    except PermissionError:
        if directory.name == "lost+found":  # Linux file systems create it at their root.
            return
        raise InputError(f"{directory} is not readable. Change its permissions, or move it elsewhere.") from None
    for entry in entries:
        is_directory = Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
        if is_directory:
            yield from _walk_files(Path(entry.path), (*ancestors, resolved_directory))
        else:
            yield entry


def make_natural_sort_key(name: object) -> list[int | str]:
    """Return a sort key that compares runs of digits as integers."""
    tokens = re.split(r"(\d+)", str(name), flags=re.ASCII)
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def episode_id(file: Path, path: Path) -> str:
    """Return the path of ``file`` relative to the dataset at ``path``, without its suffix."""
    if file == path:
        return file.stem
    return file.relative_to(path).with_suffix("").as_posix()


def infer_task_and_split(directory: Path, root: Path) -> tuple[str, str | None]:
    """Return the task and split from the path of ``directory`` below ``root``.

    The first component that is a split name gives the split. The components that are not split names give the task.
    """
    components = directory.relative_to(root).parts if directory.is_relative_to(root) else ()
    task = "/".join(name for name in components if not parse_split_name(name))
    splits = [split for name in components if (split := parse_split_name(name))]
    return task, splits[0] if splits else None


def sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most ``max_count`` of ``items``, at a constant stride."""
    stride = max(1, math.ceil(len(items) / max_count))
    return items[::stride]


def format_depth_notes(stream_names: Iterable[str]) -> list[str]:
    """Return a note that lists the skipped depth streams, or an empty list if there are none."""
    return format_skipped_notes("depth stream(s), by name or bit depth", list(dict.fromkeys(stream_names)))


def format_skipped_notes(description: str, names: Sequence[str], max_names: int = 5) -> list[str]:
    """Return the note "Skipped <count> <description>: <names>.", or an empty list if ``names`` is empty."""
    return [f"Skipped {len(names)} {description}: {format_list(names, max_names)}."] if names else []
