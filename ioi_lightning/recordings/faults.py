"""The causes for which an episode is unusable, and the limits beyond which a recording is rejected."""

import shlex
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES

MAX_MISMATCH_FRACTION = 0.1
"""If more than one episode and more than this fraction contradict the mapping, the mapping is the likely cause."""
_MAX_CAUSES_IN_ERROR = 5


class MappingMismatchError(InputError):
    """An episode's signals are intact but contradict the mapping. Either of the two may be wrong."""


class UnitMismatchError(MappingMismatchError):
    """An episode's values are impossible in the mapping's units, so the other episodes are misread too."""


class Fault(NamedTuple):
    """Why an episode is unusable."""

    kind: Literal["damaged", "unit_mismatch", "mapping_mismatch", "static_video", "no_camera_pose"]
    message: str

    @classmethod
    def from_error(cls, error: InputError) -> Fault:
        """Classify ``error`` as a unit mismatch, as another mapping mismatch or as damage."""
        if isinstance(error, UnitMismatchError):
            return cls("unit_mismatch", str(error))
        return cls("mapping_mismatch" if isinstance(error, MappingMismatchError) else "damaged", str(error))


def format_fault_notes(faults: Mapping[str, Fault]) -> list[str]:
    """Return warnings that name each episode in ``faults`` with its cause. Episodes with one cause share a warning."""
    episode_ids = list(faults)
    ids_by_message: dict[str, list[str]] = {}
    for episode_id in episode_ids[:MAX_LISTED_EPISODES]:
        ids_by_message.setdefault(faults[episode_id].message, []).append(episode_id)
    notes = [
        f"Skipped {len(names)} unusable episode(s), {', '.join(names)}: {message}"
        for message, names in ids_by_message.items()
    ]
    if unlisted_count := len(episode_ids[MAX_LISTED_EPISODES:]):
        notes.append(f"Skipped {unlisted_count} more unusable episode(s), which 'ioi inspect --json' lists.")
    return notes


def explain_rejection(recording: str, faults: Mapping[str, Fault], episode_count: int) -> str | None:
    """Return why ``recording`` cannot be used without the episodes in ``faults``, or None if it can."""
    if ids := [name for name, fault in faults.items() if fault.kind == "unit_mismatch"]:
        return (
            f"{recording}: the mapping has the wrong units. {faults[ids[0]].message} If only these episodes differ, "
            f"omit them with --exclude: {format_list(ids)}."
        )
    mismatches = {name: fault for name, fault in faults.items() if fault.kind == "mapping_mismatch"}
    if len(mismatches) > max(1, MAX_MISMATCH_FRACTION * episode_count):
        return (
            f"{recording}: {len(mismatches)} of {episode_count} episodes contradict the mapping, so the mapping is "
            f"probably wrong. {next(iter(mismatches.values())).message} If the mapping is correct, omit these episodes "
            f"with --exclude: {format_list(mismatches)}."
        )
    if 2 * len(faults) <= episode_count:
        return None
    lines = [f"{recording}: {len(faults)} of {episode_count} episodes are unusable, which is the majority."]
    lines += [f"  {name}: {fault.message}" for name, fault in list(faults.items())[:_MAX_CAUSES_IN_ERROR]]
    lines.append(
        f"'ioi inspect {shlex.quote(recording)}' lists them. Correct the files or the mapping, or select the usable "
        "episodes with --include or --exclude."
    )
    if any(fault.kind == "static_video" for fault in faults.values()):
        lines.append("If the camera works and the robot is out of its view, set data.keep_static_video=true.")
    return "\n".join(lines)
