"""Measures and reports the fraction of episodes for which a calibration has a camera pose."""

import shlex
from collections.abc import Sequence

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.episode import Footage
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES
from ioi_lightning.recordings.source import Source

CALIBRATION_HINT = "'ioi calibrate' finds the camera pose from the video, and writes it into a mapping."


def is_rigid_transform(extrinsics: np.ndarray) -> bool:
    """Return whether each matrix in ``extrinsics`` (..., 4, 4) starts with a rotation matrix."""
    rotation = extrinsics[..., :3, :3]
    return bool(np.allclose(rotation @ rotation.mT, np.eye(3), atol=0.02) and (np.linalg.det(rotation) > 0).all())


def has_recorded_pose(footage: Footage) -> bool:
    """Return whether the recording itself contains a valid camera pose for ``footage``."""
    if footage.calibration is None:
        return False
    try:
        _, extrinsics = footage.calibration()
    except InputError, np.linalg.LinAlgError:
        return False
    return is_rigid_transform(extrinsics)


def count_calibrated_episodes(source: Source) -> int:
    """Return the number of usable episodes of ``source`` that have a camera pose."""
    return len(source.episodes) - len(source.episodes_without_pose)


def is_mostly_calibrated(sources: Sequence[Source]) -> bool:
    """Return whether most selected episodes are usable and have a camera pose, and each recording has some that do."""
    if any(source.episodes and not count_calibrated_episodes(source) for source in sources):
        return False
    selected_count = sum(len(source.episodes) + len(source.faults) for source in sources)
    return 2 * sum(map(count_calibrated_episodes, sources)) > selected_count


def explain_missing_calibration(sources: Sequence[Source], prefixes: Sequence[str]) -> str:
    """Return a message with the number of episodes that have a camera pose, and a hint.

    Args:
        prefixes: For each source, the text that precedes its episode ids in reports.
    """
    if errors := [f"{source.name}: {error}" for source in sources for error in source.calibration_errors]:
        return f"{errors[0]} Alternatively, {CALIBRATION_HINT}"
    calibrated_count = sum(map(count_calibrated_episodes, sources))
    episode_count = sum(len(source.episodes) for source in sources)
    counts = f"The calibration has a camera pose for only {calibrated_count} of {episode_count} episodes"
    uncalibrated = [source.name for source in sources if source.episodes and not count_calibrated_episodes(source)]
    if not calibrated_count:
        return f"No episode of {format_list(uncalibrated)} has a camera pose. {CALIBRATION_HINT}"
    if uncalibrated:
        return f"{counts}, and for none of {format_list(uncalibrated)}. Omit or calibrate that data: {CALIBRATION_HINT}"
    patterns = []
    for source, prefix in zip(sources, prefixes):
        without_pose = set(source.episodes_without_pose)
        patterns += [prefix + episode.id for episode in source.episodes if episode.id not in without_pose]
    selection = f"--include {shlex.quote(','.join(patterns))}"
    if len(patterns) > MAX_LISTED_EPISODES:
        selection = "--include and the ids that the mapping's stations list"
    return f"{counts}. Select those for all arms with {selection}, or add stations for the others to the mapping."
