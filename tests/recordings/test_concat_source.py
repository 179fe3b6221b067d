"""Training on several recordings, and testing on a separate one."""

import json
import shutil

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.sources import open_sources
from ioi_lightning.media.video import read_frames
from tests.tiny_dataset import ABLATE, generate_angles, write_episodes


def read_clip_results(directory):
    (file,) = directory.glob("out/runs/adaln-*/clips.json")
    return json.loads(file.read_text())


@pytest.mark.slow
@pytest.mark.usefixtures("trained_directories")
def test_recordings_use_their_own_mappings_and_are_reported_separately(workspace_directory, run_cli):
    write_episodes(workspace_directory / "tuesday", range(20, 30), degrees=True)
    run_cli(*ABLATE, "--data", "tuesday")
    clips = read_clip_results(workspace_directory)
    section = (workspace_directory / "out/report.md").read_text().partition("recording")[2]
    for name in ("data", "tuesday"):
        pairs = zip(clips["metrics"]["psnr"], clips["recording"])
        clip_means = [np.mean(psnr) for psnr, recording in pairs if recording == name]
        assert f"{np.mean(clip_means):.2f}" in section

    source = open_sources(DataSettings(path=["data", "tuesday"]))
    actual = sorted(source.read_joints(index)[0, 0] for index in range(22))
    expected = sorted(generate_angles(number)[0] for number in [*range(12), *range(20, 30)])
    assert actual == pytest.approx(expected, abs=1e-6)


def test_mapping_flags_pair_with_the_recordings(workspace_directory, run_cli, run_cli_expect_error):
    write_episodes(workspace_directory / "tuesday", range(20, 30), degrees=True)
    shutil.move(workspace_directory / "tuesday/ioi.yaml", workspace_directory / "tuesday/degrees.yaml")
    command = (*ABLATE, "--data", "tuesday", "--dry-run", "--mapping", "data/ioi.yaml")
    run_cli(*command, "--mapping", "tuesday/degrees.yaml")
    assert "--mapping" in run_cli_expect_error(*command, "--mapping", "a.yaml", "--mapping", "b.yaml")


def test_recordings_of_different_robots_are_rejected(workspace_directory, run_cli_expect_error):
    write_episodes(workspace_directory / "other", range(20, 30))
    urdf = workspace_directory / "other/arm.urdf"
    urdf.write_text(urdf.read_text().replace("0.6 0.1", "0.9 0.1"))
    assert "have different robots" in run_cli_expect_error(*ABLATE, "--data", "other")


@pytest.mark.slow
@pytest.mark.usefixtures("trained_directories")
def test_test_data_replaces_the_test_split(workspace_directory, run_cli):
    write_episodes(workspace_directory / "friday", range(20, 24))
    run_cli(*ABLATE, "--test-data", "friday")
    clips = read_clip_results(workspace_directory)
    assert set(clips["recording"]) == {"friday"}
    assert len(set(clips["episode"])) == 4
    assert "tested on friday" in (workspace_directory / "out/report.md").read_text()


def test_inspect_accepts_several_recordings_and_follows_symlinks(workspace_directory, run_cli):
    write_episodes(workspace_directory / "external", range(20, 25))
    (workspace_directory / "data/symlink").symlink_to(workspace_directory / "external")
    summary = json.loads(run_cli("inspect", "data", "external", "--json"))
    assert [recording["episodes"] for recording in summary["recordings"]] == [17, 5]
    assert summary["episodes"] == 22


def test_one_of_several_cameras_must_be_selected_and_may_be_abbreviated(workspace_directory):
    data_directory = workspace_directory / "data"
    for number in range(3):
        directory = workspace_directory / f"two_cameras/episode{number}"
        directory.mkdir(parents=True)
        shutil.copy(data_directory / f"take{number}.csv", directory / "joints.csv")
        shutil.copy(data_directory / f"take{number}.mp4", directory / "observation.images.a_wrist.mp4")
        shutil.copy(data_directory / f"take{number + 5}.mp4", directory / "observation.images.top.mp4")
    settings = DataSettings(path="two_cameras", mapping="data/ioi.yaml", size=16)
    with pytest.raises(InputError, match=r"a_wrist.*top.*--camera"):
        open_sources(settings)
    frames = open_sources(settings.replace(cameras="top")).read_episode(0).frames
    np.testing.assert_array_equal(next(iter(frames)), next(read_frames(data_directory / "take5.mp4", [0])))
