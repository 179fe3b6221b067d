"""Selects the episodes on which the robot is fitted, and records the episodes that a calibration used.

No table tests on an episode on which the robot was fitted, so these are few, and are taken from the training split.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched, zip_longest

from ioi_lightning.calibration.episodes import SourceEpisode
from ioi_lightning.config.settings import SplitSettings
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.content_hash import compute_fingerprint
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint, hash_to_unit_interval
from ioi_lightning.recordings.mapping import CalibrationEpisodes

MAX_ROBOT_EPISODES = 8
MAX_SUBSETS = 3


def select_robot_subsets(
    episodes: Sequence[SourceEpisode], digests: Mapping[str, str], used_digests: Collection[str] = ()
) -> list[list[SourceEpisode]]:
    """Return disjoint subsets of ``episodes`` on which to fit the robot. Each is a fallback for the one before it.

    A subset has at most ``MAX_ROBOT_EPISODES`` episodes, and at most half of ``episodes`` if there are several.

    Args:
        digests: From ``screen_signals``.
        used_digests: Those of episodes that an earlier calibration used. They are preferred, as no table tests on them.
    """
    episodes_by_recording = defaultdict(list)
    for source in episodes:
        episodes_by_recording[source.recording_path].append(source)
    hashes = {source.name: hash_to_unit_interval(digests[source.name]) for source in episodes}
    # If no hash is in the validation range, the episode with the highest hash validates.
    min_validation_hash = min(1 - SplitSettings().validation, max(hashes.values(), default=1.0))
    rankings = [_rank_episodes(group, hashes, min_validation_hash) for group in episodes_by_recording.values()]
    ranked = [source for same_rank in zip_longest(*rankings) for source in same_rank if source is not None]
    if not ranked:
        raise InputError(
            "Every readable episode is declared as test or validation data. Add a recording with training episodes."
        )
    ranked.sort(key=lambda source: digests[source.name] not in used_digests)
    subset_size = min(MAX_ROBOT_EPISODES, max(len(episodes) // 2, 1))
    return [list(subset) for subset in batched(ranked, subset_size, strict=False)][:MAX_SUBSETS]


def _rank_episodes(
    episodes: Sequence[SourceEpisode], hashes: Mapping[str, float], min_validation_hash: float
) -> list[SourceEpisode]:
    """Order one recording's episodes by default split: training, validation, then the most likely test episode.

    Episodes that the recording declares as held out are omitted, unless all of its episodes are in that one split.
    """
    if len({source.episode.split for source in episodes}) > 1:
        episodes = [source for source in episodes if source.episode.split not in ("test", "validation")]
    descending = sorted(episodes, key=lambda source: -hashes[source.name])
    return sorted(descending[:-1], key=lambda source: hashes[source.name] >= min_validation_hash) + descending[-1:]


def record_episodes(
    robot_episodes: Iterable[SourceEpisode],
    pose_episodes: Iterable[SourceEpisode],
    inherited: CalibrationEpisodes,
    cameras: Sequence[str],
    converter: ActionConverter,
) -> CalibrationEpisodes:
    """Return the mapping's ``fitted_on``: the fingerprints of these episodes, merged with the ``inherited`` ones."""

    def compute_fingerprints(episodes: Iterable[SourceEpisode]) -> Iterator[EpisodeFingerprint]:
        for source in episodes:
            available_cameras = [name for name in cameras if name in source.episode.cameras]
            with source.wrap_read_errors():
                fingerprint = compute_fingerprint(source.episode, available_cameras, converter)
            yield fingerprint

    robot = {entry.signals: entry for entry in (*inherited.robot, *compute_fingerprints(robot_episodes))}
    poses = {entry.signals: entry for entry in (*inherited.camera_pose, *compute_fingerprints(pose_episodes))}
    return CalibrationEpisodes(
        robot=tuple(robot.values()),
        camera_pose=tuple(entry.replace(keyframes="") for digest, entry in poses.items() if digest not in robot),
    )
