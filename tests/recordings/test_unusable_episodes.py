"""Skipping of unusable episodes, and selection by ``data.include`` and ``data.exclude``."""

import json

import av
import numpy as np
import pytest
import yaml

from ioi_lightning import InputError
from ioi_lightning.config.settings import DataSettings, SimSettings
from ioi_lightning.data.sources import get_source_settings, open_sources
from ioi_lightning.media.video import write_mp4
from ioi_lightning.recordings.mapping import BUNDLED_MAPPINGS_DIRECTORY
from ioi_lightning.recordings.recorded_source import RecordedSource
from tests.recordings import samples


def open_dataset(path, mapping="panda", **settings):
    return open_sources(get_source_settings(DataSettings(path=path, mapping=mapping, **settings)))


def get_episode_ids(source):
    return [episode.id for episode in source.episodes]


def write_joints(directory, joints, episode=1):
    np.savez(directory / f"take{episode}.npz", joints=joints, joint_names=samples.PANDA_JOINT_NAMES)


def set_joint_values(directory, frame_indices, value, episode=1):
    joints = samples.make_panda_joints(episode)
    joints[frame_indices, 1] = value
    write_joints(directory, joints, episode)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def freeze_video(directory, first_frame, episode=1):
    frames = samples.make_frames(episode)
    frames[first_frame:] = frames[first_frame]
    write_mp4(directory / f"take{episode}.mp4", frames, 10)


def write_calibration(directory, episode_ids):
    """Write the mapping ``panda`` with a camera pose for ``episode_ids``, and return its path."""
    station = {"episodes": episode_ids, "intrinsics": [50, 50, 32, 24]}
    station["camera_from_world"] = samples.HEAD_EXTRINSICS.tolist()
    mapping = yaml.safe_load((BUNDLED_MAPPINGS_DIRECTORY / "panda.yaml").read_text())
    mapping["calibration"] = {"camera": {"stations": [station]}}
    path = directory / "calibrated.yaml"
    path.write_text(yaml.safe_dump(mapping))
    return str(path)


@pytest.fixture
def dataset(tmp_path):
    return samples.write_plain_files(tmp_path / "monday")


FAULTS = {
    "take1.mp4 is damaged or truncated": lambda path: truncate_file(path / "take1.mp4"),
    "take1.mp4 is empty": lambda path: (path / "take1.mp4").write_bytes(b""),
    "take1.mp4 has 15 frames": lambda path: write_mp4(path / "take1.mp4", samples.make_frames(1)[:15], 10),
    "take1.npz is damaged": lambda path: truncate_file(path / "take1.npz"),
    "frame 7: panda_joint2 is NaN": lambda path: set_joint_values(path, 7, np.nan),
    "far outside its range": lambda path: set_joint_values(path, slice(None), 3.0),
    "is black from frame 0": lambda path: write_mp4(path / "take1.mp4", 0 * samples.make_frames(1), 10),
    "is frozen from frame 8": lambda path: freeze_video(path, 8),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", FAULTS)
def test_unusable_episode_is_skipped_and_reported(cause, dataset, invoke_cli):
    intact = open_dataset(dataset)
    FAULTS[cause](dataset)
    source = open_dataset(dataset)
    assert get_episode_ids(source) == ["take0", "take2", "take3"]
    assert source.digests == [intact.digests[index] for index in (0, 2, 3)]
    assert source.fingerprints == [intact.fingerprints[index] for index in (0, 2, 3)]
    np.testing.assert_allclose(source.read_trajectory(1), samples.make_panda_joints(2))
    (note,) = source.notes
    assert "take1: " in note and cause in note and str(dataset) not in note
    assert cause in source.explain_absence("take1")

    (dataset / "ioi.yaml").write_text((BUNDLED_MAPPINGS_DIRECTORY / "panda.yaml").read_text())
    status, output = invoke_cli("inspect", dataset, "--json")
    (problem,) = json.loads(output)["problems"]
    assert status == 2 and problem.startswith("take1 is unusable") and cause in problem
    assert invoke_cli("inspect", dataset, "--exclude", "take1")[0] == 0


def test_damaged_packet_between_sampled_frames_is_found(dataset):
    frame_count = 241
    frames = np.tile(samples.make_frames(1), (13, 1, 1, 1))[:frame_count]
    frames[:, :8] = np.arange(frame_count)[:, None, None, None]
    video_path = dataset / "take1.mp4"
    samples.write_video(video_path, frames, options={"g": "2"})
    write_joints(dataset, np.linspace(*samples.make_panda_joints(1)[[0, -1]], frame_count))
    assert "take1" in get_episode_ids(open_dataset(dataset))

    with av.open(str(video_path)) as container:
        offset = list(container.demux(video=0))[50].pos
    content = bytearray(video_path.read_bytes())
    content[offset : offset + 8] = b"\xff" * 8
    video_path.write_bytes(content)
    assert "is damaged" in open_dataset(dataset).explain_absence("take1")


@pytest.mark.parametrize(
    ("write_dataset", "mapping", "file", "episode_id"),
    [
        (samples.write_droid, None, "annotation/train/0.json", "train/0"),
        (lambda path: samples.write_lerobot(path, "v2.1"), "so101_degrees", "data/*/*0.parquet", "episode_0"),
    ],
    ids=["droid", "lerobot"],
)
def test_damaged_table_does_not_stop_the_reader(write_dataset, mapping, file, episode_id, tmp_path):
    (table_path,) = write_dataset(tmp_path).glob(file)
    truncate_file(table_path)
    source = open_dataset(tmp_path, mapping)
    assert len(source.episodes) == 3
    assert table_path.name in source.explain_absence(episode_id)


def test_damaged_hdf5_file_does_not_stop_the_reader(tmp_path):
    samples.write_hdf5_demos(tmp_path, libero=False)
    (tmp_path / "other.hdf5").write_bytes((tmp_path / "lift_demo.hdf5").read_bytes()[:5000])
    source = open_dataset(tmp_path, None)
    assert len(source.episodes) == 4
    assert "other.hdf5 is damaged" in source.explain_absence("other")


def test_screening_results_are_memoised_until_a_file_changes(dataset, monkeypatch):
    freeze_video(dataset, 0)
    set_joint_values(dataset, 7, np.nan, episode=3)
    expected_notes = open_dataset(dataset).notes
    with monkeypatch.context() as patch:
        patch.setattr(RecordedSource, "_summarize_episode", lambda *_: pytest.fail("an episode was screened again"))
        assert open_dataset(dataset, size=32, frame_stride=2).notes == expected_notes
    write_joints(dataset, samples.make_panda_joints(3), episode=3)
    assert get_episode_ids(open_dataset(dataset)) == ["take0", "take2", "take3"]


def test_unusable_majority_is_rejected_with_valid_hints(dataset):
    for episode in (0, 1, 2):
        freeze_video(dataset, 0, episode)
    with pytest.raises(InputError, match=r"(?s)3 of 4 episodes are unusable.*take2: .*frozen.*keep_static_video"):
        open_dataset(dataset)
    assert get_episode_ids(open_dataset(dataset, exclude="take[0-2]")) == ["take3"]
    assert len(open_dataset(dataset, keep_static_video=True).episodes) == 4


def test_repeated_limit_violations_reject_the_mapping_and_spikes_do_not(dataset):
    for episode in (1, 3):
        set_joint_values(dataset, slice(None), 3.0, episode)
    with pytest.raises(InputError, match="2 of 4 episodes contradict the mapping.*panda_joint2"):
        open_dataset(dataset)
    for episode in (1, 3):
        set_joint_values(dataset, 7, 3.0, episode)
    assert get_episode_ids(open_dataset(dataset)) == ["take0", "take2"]


def test_episode_without_camera_pose_is_skipped_if_most_have_one(dataset, invoke_cli):
    mapping = write_calibration(dataset.parent, ["take1", "take2", "take3"])
    source = open_dataset(dataset, mapping)
    assert get_episode_ids(source) == ["take1", "take2", "take3"]
    assert source.calibrated and source.calibration_problem is None
    assert source.read_episode(0).calibration is not None
    assert "take0: the calibration has no camera pose" in source.notes[0]
    status, output = invoke_cli(
        "inspect", dataset, "--mapping", mapping, "--out", dataset.parent / "sheet.png", "--json"
    )
    assert (status, json.loads(output)["notes"]) == (0, source.notes)


def test_minority_calibration_keeps_all_episodes_and_gives_a_valid_hint(dataset):
    mapping = write_calibration(dataset.parent, ["take1", "take2"])
    source = open_dataset(dataset, mapping)
    assert len(source.episodes) == 4 and not source.calibrated
    assert "only 2 of 4 episodes" in source.calibration_problem
    patterns = source.calibration_problem.partition("--include ")[2].partition(", or")[0]
    selected = open_dataset(dataset, mapping, include=patterns)
    assert selected.calibrated and get_episode_ids(selected) == ["take1", "take2"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"exclude": "take[1-3]"}, ["monday/take0", "tuesday/take0"]),
        ({"include": "monday/take1,tues*/take[02]"}, ["monday/take1", "tuesday/take0", "tuesday/take2"]),
        ({"include": "tuesday/*", "exclude": "*0,take1"}, ["tuesday/take2", "tuesday/take3"]),
    ],
)
def test_patterns_select_episodes_with_or_without_the_recording_prefix(settings, expected, dataset):
    source = open_dataset([dataset, samples.write_plain_files(dataset.with_name("tuesday"))], **settings)
    assert get_episode_ids(source) == expected
    assert "monday: Excluded" in source.notes[0] and "take3" in " ".join(source.notes)


def test_test_data_is_fully_included_unless_a_pattern_matches_it(dataset):
    test_path = samples.write_plain_files(dataset.with_name("friday"))
    source = open_dataset(dataset, test_path=test_path, include="monday/take0", exclude="friday/take[12]")
    assert get_episode_ids(source) == ["monday/take0", "friday/take0", "friday/take3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": "take_2"}, "data.exclude: 'take_2' matches no episode.*nearest id is 'take2'"),
        ({"include": "mon*"}, "data.include: 'mon\\*' matches no episode"),
        ({"exclude": "*"}, "leave no episode"),
    ],
)
def test_invalid_selection_is_rejected(settings, message, dataset):
    with pytest.raises(InputError, match=message):
        open_dataset(dataset, **settings)


def test_simulated_episodes_keep_their_identity_under_selection():
    settings = DataSettings(sim=SimSettings(episodes=3))
    unfiltered = open_sources(settings)
    selected = open_sources(settings.replace(exclude="push_cube/*"))
    assert selected.digests == unfiltered.digests[1:]


def test_flags_set_the_patterns(dataset, invoke_cli):
    flags = ["--data", dataset, "--include", "take*", "--exclude", "take0,take1", "--exclude", "take2"]
    _, output = invoke_cli("fit", "--preset", "smoke", "--print_config", *flags)
    data = yaml.safe_load(output)["data"]
    assert (data["include"], data["exclude"]) == (["take*"], ["take0", "take1", "take2"])
