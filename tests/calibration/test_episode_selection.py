from pathlib import Path

import pytest

from ioi_lightning.calibration.episode_selection import select_robot_subsets
from ioi_lightning.calibration.episodes import SourceEpisode
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.fingerprint import hash_to_unit_interval


def make_episodes(splits, recording="take"):
    episodes = [Episode(str(index), 10, Path(), dict, {}, split=split) for index, split in enumerate(splits)]
    return [SourceEpisode(f"/{recording}", recording, episode) for episode in episodes]


def list_names(episodes):
    return [source.name for source in episodes]


def select_subsets(episodes, used_digests=()):
    """Each episode's name serves as the digest of its signals."""
    return select_robot_subsets(episodes, {name: name for name in list_names(episodes)}, used_digests)


@pytest.mark.parametrize(("episode_count", "expected_count"), [(1, 1), (2, 1), (7, 3), (100, 8)])
def test_subset_has_at_most_half_of_the_episodes_and_at_most_eight(episode_count, expected_count):
    assert len(select_subsets(make_episodes([None] * episode_count))[0]) == expected_count


def test_each_recording_contributes_its_highest_hashes_below_the_validation_range():
    recordings = [make_episodes([None] * 100, name) for name in ("b", "c")]
    subset = select_subsets(recordings[0] + recordings[1])[0]
    expected_names = set()
    for episodes in recordings:
        training_names = [name for name in list_names(episodes) if hash_to_unit_interval(name) <= 0.94]
        assert len(training_names) < len(episodes)
        expected_names |= set(sorted(training_names, key=hash_to_unit_interval)[-4:])
    assert set(list_names(subset)) == expected_names


def test_declared_test_and_validation_episodes_are_never_selected():
    subsets = select_subsets(make_episodes(["test", "train", "validation"] * 4))
    assert {source.episode.split for subset in subsets for source in subset} == {"train"}
    with pytest.raises(InputError, match="training episodes"):
        select_subsets(make_episodes(["test", "validation"]))


def test_episodes_of_an_earlier_calibration_are_preferred():
    episodes = make_episodes([None] * 30)
    lowest_name = min(list_names(episodes), key=hash_to_unit_interval)
    assert lowest_name not in list_names(select_subsets(episodes)[0])
    assert lowest_name in list_names(select_subsets(episodes, {lowest_name})[0])
