"""Copies that are trimmed, rounded or re-encoded are detected, and different episodes are not."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.sources import open_sources
from ioi_lightning.data.splits.deduplication import group_duplicates
from ioi_lightning.data.splits.trajectory_matching import KeyframeIndex
from ioi_lightning.media.video import read_frames, write_mp4
from ioi_lightning.recordings.fingerprint import Keyframes
from tests.tiny_dataset import generate_angles, write_episodes


def generate_trajectory(rng):
    """Return a smooth (T, 6) motion that starts and ends with a pause at the home pose, like every other one."""
    frame_count = rng.integers(60, 600)
    motion = gaussian_filter1d(rng.normal(size=(frame_count, 6)), frame_count / 20, axis=0)
    envelope = np.sin(np.linspace(0, np.pi, frame_count))[:, None]
    return np.pad(envelope * motion / motion.std(), ((15, 15), (0, 0))) / 2


def build_index(trajectories):
    """Return a function that lists the trajectories which a query matches, through their stored keyframes."""
    entries = [Keyframes.decode(Keyframes.from_trajectory(joints).encode()) for joints in trajectories]
    members = {entry.stride: [] for entry in entries}
    for index, entry in enumerate(entries):
        members[entry.stride].append(index)
    indexes = [(indices, KeyframeIndex([entries[index] for index in indices])) for indices in members.values()]
    return lambda query: [indices[match] for indices, index in indexes for match in index.find_matches(query)]


@pytest.mark.slow
@pytest.mark.parametrize("step", [1e-6, 0.01, np.radians(1), 0.1])
def test_a_trimmed_and_rounded_copy_matches_its_original_and_no_other_episode(step):
    rng = np.random.default_rng(0)
    originals = [generate_trajectory(rng) for _ in range(60)]
    find_matches = build_index(originals)
    for index, joints in enumerate(originals):
        start, end = rng.integers(0, len(joints) // 6, 2)
        copy = np.round(joints[start : len(joints) - end] / step) * step
        assert find_matches(copy) == [index]
    assert not any(find_matches(generate_trajectory(rng)) for _ in range(60))


def test_episodes_that_share_their_first_half_or_do_not_move_are_not_copies():
    original = generate_trajectory(np.random.default_rng(1))
    diverging = original + np.clip(np.linspace(-1, 1, len(original)), 0, None)[:, None]
    at_rest = np.zeros((100, 6))
    find_matches = build_index([original, at_rest])
    assert find_matches(diverging) == find_matches(at_rest) == []


@pytest.mark.slow
@pytest.mark.parametrize(("start", "stop", "decimals"), [(0, 12, 9), (2, 13, 9), (0, 13, 2), (1, 12, 2)])
def test_a_copy_on_disk_is_grouped_with_its_original_and_with_its_stored_fingerprint(tmp_path, start, stop, decimals):
    write_episodes(tmp_path / "originals", range(8))
    write_episodes(tmp_path / "copies", [20, 21])
    frames = np.stack(list(read_frames(tmp_path / "originals/take3.mp4", range(start, stop))))
    write_mp4(tmp_path / "copies/copy.mp4", frames // 2, 10)
    np.savetxt(tmp_path / "copies/copy.csv", generate_angles(3)[start:stop].round(decimals), header="turn", comments="")
    originals = open_sources(DataSettings(path=str(tmp_path / "originals")))
    copies = open_sources(DataSettings(path=str(tmp_path / "copies")))

    combined = open_sources(DataSettings(path=[originals.name, copies.name]))
    groups = dict(zip((episode.id for episode in combined.episodes), group_duplicates(combined).source))
    assert groups["copies/copy"] == groups["originals/take3"] and len(set(groups.values())) == 10

    groups = group_duplicates(copies, originals.fingerprints, ["originals"] * 8)
    assert set(groups.source) & set(groups.stored) == {groups.stored[3]} == {groups.source[0]}
