"""Custom readers are run and validated, and ``files_under`` follows symbolic links."""

from pathlib import Path

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.recordings.formats import files_under, open_recording
from tests.recordings import samples

EXAMPLE_READER = Path(__file__).parents[3] / "docs/examples/own_reader.py"


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "dataset").mkdir()
    for episode in range(2):
        np.savez(
            tmp_path / f"dataset/episode{episode}.npz",
            frames=samples.make_frames(episode),
            joints=samples.make_panda_joints(episode),
        )
    return str(tmp_path / "dataset")


def test_example_reader_returns_matching_frames_and_signals(dataset):
    recording = open_recording(dataset, str(EXAMPLE_READER))[1]
    episode = recording.episodes[1]
    assert (episode.id, episode.length, episode.fps) == ("episode1", samples.EPISODE_LENGTH, 10)
    assert np.array_equal(list(episode.cameras["front"].read(range(3, 9, 2))), samples.make_frames(1)[3:9:2])
    assert np.array_equal(episode.signals()["joints"], samples.make_panda_joints(1))
    assert EXAMPLE_READER in recording.metadata  # An edit to it must invalidate the cache.


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("def read(", "def load(", r"no function read\(path\)"),
        ('".npz"', '".bag"', "not in its format"),
        ('Recording("npz_episodes", episodes)', "episodes", "must return a Recording, not list"),
        ('archive["joints"]', 'archive["angles"]', r"line \d+, failed while reading .*KeyError"),
        ("Episode(name,", 'Episode("same",', "these repeat: same"),
        ('lambda: {"joints": joints}', '{"joints": joints}', "must be a function"),
        ('{"joints": joints}', '{"joints": joints.T}', "'joints' has 8 rows, but length is 20"),
        ("[frame_indices]", "[frame_indices] / 255", "must be a uint8 array"),
        ("[frame_indices]", "", "more than 2 frames"),
        ("[frame_indices]", "[frame_indices][1:]", "yielded 1 frames, expected 2"),
        ("fps=10", 'split="dev"', "split must be"),
    ],
)
def test_invalid_reader_raises_a_specific_error(original, replacement, message, dataset, tmp_path):
    (tmp_path / "reader.py").write_text(EXAMPLE_READER.read_text().replace(original, replacement))

    def read_all():
        episode = open_recording(dataset, str(tmp_path / "reader.py"))[1].episodes[0]
        return episode.signals(), list(episode.cameras["front"].read(range(2)))

    with pytest.raises(InputError, match=f"reader.py.*{message}"):
        read_all()


def test_directory_links_are_followed_and_cycles_and_broken_links_are_skipped(tmp_path):
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/day1").symlink_to(samples.write_plain_files(tmp_path / "disk"))
    (tmp_path / "dataset/day2").symlink_to(tmp_path / "unmounted")
    (tmp_path / "dataset/above").symlink_to(tmp_path)
    (tmp_path / "disk/back").symlink_to(tmp_path / "dataset")
    assert files_under(tmp_path / "dataset", [".csv"]) == [tmp_path / f"dataset/day1/take{n}.csv" for n in (0, 2)]
    recording = open_recording(str(tmp_path / "dataset"))[1]
    assert [episode.fps for episode in recording.episodes] == [10] * samples.EPISODE_COUNT
    assert recording.notes == ["Skipped 1 broken symbolic link(s): day2."]
