"""Selects episodes by id or glob pattern, as ``data.include`` and ``data.exclude`` specify."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ioi_lightning.errors import InputError, format_list

MAX_LISTED_EPISODES = 200
"""The largest number of omitted episodes that one warning names."""


def match_episode(pattern: str, recording: str, episode_id: str) -> bool:
    """Return whether ``pattern`` matches ``episode_id``, alone or after the last components of the path ``recording``.

    The prefix is matched component by component, so that a wildcard in the id cannot match a directory name.
    """
    directories = Path(recording).absolute().parts
    components = pattern.split("/")
    for prefix_length in range(min(len(components), len(directories) + 1)):
        suffix = directories[len(directories) - prefix_length :]
        id_pattern = "/".join(components[prefix_length:])
        is_prefix_match = all(map(_match_name, suffix, components[:prefix_length], strict=True))
        if is_prefix_match and _match_name(episode_id, id_pattern):
            return True
    return False


def _match_name(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


class EpisodeSelection:
    """The patterns of ``data.include`` and ``data.exclude``, applied to the episode ids of one recording.

    Args:
        is_test_data: Whether the recording is in ``data.test_path``. If no ``include`` pattern matches one of its
            episodes, all of them are included.
    """

    def __init__(
        self,
        recording: str,
        episode_ids: Sequence[str],
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        is_test_data: bool = False,
    ) -> None:
        self.recording = recording
        self.episode_ids = list(episode_ids)
        self.matched_patterns: set[str] = set()
        included = self._find_matches(include)
        excluded = self._find_matches(exclude)
        if not include or (is_test_data and not included):
            included = set(episode_ids)
        self.omitted = {
            episode_id: "data.exclude" if episode_id in excluded else "data.include"
            for episode_id in episode_ids
            if episode_id in excluded or episode_id not in included
        }
        """For each episode that is not selected, the setting that omits it."""

    def _find_matches(self, patterns: Sequence[str]) -> set[str]:
        matches: set[str] = set()
        for pattern in patterns:
            if episode_ids := {name for name in self.episode_ids if match_episode(pattern, self.recording, name)}:
                self.matched_patterns.add(pattern)
                matches |= episode_ids
        return matches

    def format_notes(self) -> list[str]:
        """Return a warning for each setting that omits episodes."""
        notes = []
        for setting, verb in (("data.include", "does not match"), ("data.exclude", "matches")):
            if episode_ids := [name for name, cause in self.omitted.items() if cause == setting]:
                names = format_list(episode_ids, MAX_LISTED_EPISODES)
                notes.append(f"Excluded {len(episode_ids)} episode(s) that {setting} {verb}: {names}.")
        return notes


def check_patterns(include: Sequence[str], exclude: Sequence[str], selections: Sequence[EpisodeSelection]) -> None:
    """Raise ``InputError``, with the nearest episode id, if a pattern matches no episode of any recording."""
    for setting, patterns in (("data.include", include), ("data.exclude", exclude)):
        for pattern in patterns:
            if any(pattern in selection.matched_patterns for selection in selections):
                continue
            episode_ids = [name for selection in selections for name in selection.episode_ids]
            prefixed_ids = [
                f"{Path(selection.recording).absolute().name}/{name}"
                for selection in selections
                for name in selection.episode_ids
            ]
            nearest = difflib.get_close_matches(pattern, episode_ids + prefixed_ids, n=1, cutoff=0)
            recordings = format_list(selection.recording for selection in selections)
            raise InputError(
                f"{setting}: '{pattern}' matches no episode of {recordings}. The nearest id is "
                f"'{format_list(nearest)}'. Correct the pattern or remove it."
            )
