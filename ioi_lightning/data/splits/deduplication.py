"""Groups episodes that are copies of each other. A duplicate group is always in one split."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ioi_lightning.data.splits.trajectory_matching import KeyframeIndex
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint, Keyframes
from ioi_lightning.recordings.source import EpisodeDigests
from ioi_lightning.runtime import progress
from ioi_lightning.storage import cache


class DuplicateGroups(NamedTuple):
    """The name of each episode's duplicate group, which is a digest of one of the group's episodes."""

    source: list[str]
    stored: list[str]


def get_exact_copy_key(digests: EpisodeDigests) -> tuple[str, str]:
    """Return a key that is equal for episodes with identical recorded signals and frames."""
    return digests.signals, digests.frames


def group_duplicates(
    source: ConcatSource, stored: Sequence[EpisodeFingerprint] = (), stored_recordings: Sequence[Hashable] = ()
) -> DuplicateGroups:
    """Group the episodes of ``source`` and the ``stored`` fingerprints, directly or through other episodes.

    Two episodes are copies if they have the same signals, the same frames, or matching joint trajectories.

    Args:
        stored_recordings: For each stored fingerprint, a key that is equal for the episodes of one recording.
    """
    fingerprints = [*source.fingerprints, *stored]
    recordings: list[Hashable] = [("source", episode.recording) for episode in source.episodes]
    recordings += [("stored", recording) for recording in stored_recordings]
    keys = _get_identifying_keys(fingerprints, recordings, _cluster_trajectories(source, stored))
    first_indices: dict[str, int] = {}
    edges = []
    for index, episode_keys in enumerate(keys):
        edges += [(index, first_indices.setdefault(key, index)) for key in episode_keys]
    labels = _label_components(len(keys), edges)
    # A group is named after its smallest leading key, so the name does not depend on the order of the episodes.
    names = {label: episode_keys[0] for episode_keys, label in sorted(zip(keys, labels), reverse=True)}
    groups = [names[label] for label in labels]
    return DuplicateGroups(groups[: len(source.episodes)], groups[len(source.episodes) :])


def _get_identifying_keys(
    fingerprints: Sequence[EpisodeFingerprint], recordings: Sequence[Hashable], clusters: dict[str, int]
) -> list[list[str]]:
    """Return each episode's keys, of which a copy shares at least one.

    A key that most of a recording shares, as when one script is replayed in new scenes, identifies nothing.
    """
    candidates = [
        (fingerprint.signals, fingerprint.frames, f"trajectory {clusters[fingerprint.signals]}")
        for fingerprint in fingerprints
    ]
    distinct = set(zip(recordings, candidates))
    recording_sizes = Counter(recording for recording, _ in distinct)
    counts = Counter((recording, key) for recording, keys in distinct for key in set(keys))
    common = {key for (recording, key), count in counts.items() if count > max(2, recording_sizes[recording] / 2)}
    return [
        [key for key in (signals, frames, f"{signals} {frames}", trajectory) if key not in common]
        for signals, frames, trajectory in candidates
    ]


def _cluster_trajectories(source: ConcatSource, stored: Sequence[EpisodeFingerprint]) -> dict[str, int]:
    """Return a label for each digest of signals. It is equal for episodes whose joint trajectories match."""
    source_signals = {fingerprint.signals for fingerprint in source.fingerprints}
    absent = [fingerprint for fingerprint in stored if fingerprint.signals not in source_signals]
    signals = dict.fromkeys(fingerprint.signals for fingerprint in [*source.fingerprints, *absent])
    indices = {digest: index for index, digest in enumerate(signals)}
    pairs = _find_matches(source, source.fingerprints) + _find_matches(source, absent)
    labels = _label_components(len(indices), [(indices[first], indices[second]) for first, second in pairs])
    return dict(zip(indices, labels))


def _find_matches(source: ConcatSource, fingerprints: Sequence[EpisodeFingerprint]) -> list[list[str]]:
    """Return pairs of signal digests: an episode of ``source``, and one of ``fingerprints`` that it matches."""
    keyframes = {fingerprint.signals: fingerprint.keyframes for fingerprint in fingerprints if fingerprint.keyframes}
    if not keyframes:
        return []
    source_keyframes = [(fingerprint.signals, fingerprint.keyframes) for fingerprint in source.fingerprints]
    memo = cache.Memo("trajectory matches", keyframes, source_keyframes)
    if "pairs" not in memo:
        memo.save({"pairs": _search_trajectories(source, keyframes)})
    return memo["pairs"]


def _search_trajectories(source: ConcatSource, encoded_keyframes: dict[str, str]) -> list[list[str]]:
    by_stride: dict[int, dict[str, Keyframes]] = defaultdict(dict)
    for signals, text in encoded_keyframes.items():
        keyframes = Keyframes.decode(text)
        if len(keyframes.tolerance) == len(source.embodiment.joint_names):
            by_stride[keyframes.stride][signals] = keyframes
    indexes = [(list(entries), KeyframeIndex(list(entries.values()))) for entries in by_stride.values()]
    episodes = {
        fingerprint.signals: episode for episode, fingerprint in enumerate(source.fingerprints) if fingerprint.keyframes
    }
    pairs = []
    for signals, episode in progress.track_progress(episodes.items(), "finding duplicate episodes", len(episodes)):
        trajectory = source.read_trajectory(episode)
        matches = [names[entry] for names, index in indexes for entry in index.find_matches(trajectory)]
        pairs += [[signals, match] for match in matches if match != signals]
    return pairs


def _label_components(node_count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """Return the connected component of each node of an undirected graph."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, columns = np.array(list(edges), int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1].tolist()
