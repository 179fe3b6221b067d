"""Validates and fingerprints each episode once, and memoises the result by the content of its files."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.faults import Fault
from ioi_lightning.runtime import progress
from ioi_lightning.runtime.files import require_file
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.storage import cache

SCREENING_VERSION = 4
"""Part of the memo's keys and of no run id. Increment it when a check or ``EpisodeSummary`` changes."""

# These strings are stored in existing caches.
_MEMO_NAME = "episode surveys"
_SUMMARY_KEY = "survey"
_FAULT_KEY = "fault"


class EpisodeSummary(NamedTuple):
    """The memoised properties of a readable episode."""

    signals_digest: str
    frames_digest: str
    joints_digest: str
    keyframes: str
    video_hashes: list[str]
    cameras_with_pose: list[str]
    """The cameras for which the episode itself records a valid pose."""
    static_video: str
    """A message that locates black or frozen video while the joints move, or an empty string."""
    frame_sizes: dict[str, list[int]]
    """The height and width of each camera's first frame."""
    value_summaries: list[list[list[float]]]
    """For each action, the result of ``summarize_values`` for the columns that it reads."""
    commands_equal_joints: bool
    """Whether ``data.commanded`` selects other signals, which nevertheless give the same joints."""


class Screening:
    """The ``summaries`` of the readable ``episodes`` and the ``faults`` of the others, both by episode id.

    Args:
        recording: The recording's path or hub id.
        context: A digest of all inputs of ``summarize_episode`` other than the episode's own files.
        summarize_episode: Takes an episode and the hashes of its videos. It raises ``InputError`` for a fault.
    """

    def __init__(
        self,
        recording: str,
        episodes: Sequence[Episode],
        cameras: Sequence[str],
        context: str,
        summarize_episode: Callable[[Episode, list[str]], EpisodeSummary],
    ) -> None:
        self.summaries: dict[str, EpisodeSummary] = {}
        self.faults: dict[str, Fault] = {}
        self._memo = cache.Memo(_MEMO_NAME, str(Path(recording).absolute()))

        video_files = {episode.id: _list_video_files(episode, cameras) for episode in episodes}
        all_files = [file for episode in episodes for file in (episode.file, *video_files[episode.id])]
        hashes, file_errors = _hash_files(all_files)
        keys = {}
        for episode in episodes:
            files = [episode.file, *video_files[episode.id]]
            if errors := [file_errors[file] for file in files if file in file_errors]:
                self.faults[episode.id] = Fault("damaged", shorten_paths(errors[0], recording))
            else:
                file_hashes = [hashes[file] for file in files]
                keys[episode.id] = cache.compute_digest(SCREENING_VERSION, context, episode.id, file_hashes)

        def compute_entry(episode: Episode) -> dict[str, Any]:
            try:
                return {_SUMMARY_KEY: summarize_episode(episode, [hashes[file] for file in video_files[episode.id]])}
            except InputError as error:
                return {_FAULT_KEY: Fault.from_error(error)._replace(message=shorten_paths(str(error), recording))}

        uncached = [episode for episode in episodes if episode.id in keys and keys[episode.id] not in self._memo]
        entries = progress.track_progress(parallel_map(compute_entry, uncached), "checking episodes", len(uncached))
        new_entries = {keys[episode.id]: entry for episode, entry in zip(uncached, entries, strict=True)}
        self._memo.save({key: entry for key, entry in new_entries.items() if _SUMMARY_KEY in entry})
        self._new_faults = {key: entry for key, entry in new_entries.items() if _FAULT_KEY in entry}
        for episode_id, key in keys.items():
            entry = new_entries.get(key) or self._memo[key]
            if _FAULT_KEY in entry:
                self.faults[episode_id] = Fault(*entry[_FAULT_KEY])
            else:
                self.summaries[episode_id] = EpisodeSummary(*entry[_SUMMARY_KEY])

    def save_faults(self) -> None:
        """Memoise the faults too. Skip this for a rejected recording, since the cause may be a missing video codec."""
        self._memo.save(self._new_faults)


def shorten_paths(message: str, recording: str) -> str:
    """Make the paths in ``message`` relative to ``recording``, so that a report does not depend on its location."""
    path = Path(recording).expanduser()
    directory = path if path.is_dir() else path.parent
    prefix = f"{directory}{os.sep}"
    return message.removeprefix(prefix).replace(f" {prefix}", " ")


def _list_video_files(episode: Episode, cameras: Sequence[str]) -> list[Path]:
    return [file for camera in cameras for file in episode.cameras[camera].files]


def _hash_files(files: Iterable[Path]) -> tuple[dict[Path, str], dict[Path, str]]:
    """Return the hash of each readable file, and an error message for each other file."""
    readable = []
    errors = {}
    for file in dict.fromkeys(files):
        try:
            readable.append(require_file(file))
        except InputError as error:
            errors[file] = str(error)
        except PermissionError:
            errors[file] = f"{file} is not readable. Change its permissions."
    return cache.hash_files(readable), errors
