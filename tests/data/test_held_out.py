"""A model is never evaluated on its training episodes, even if the dataset changes after training."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ioi_lightning import WorldModelEnv
from tests.helpers import read_rows
from tests.tiny_dataset import ABLATE, FIT, generate_angles, write_episodes

pytestmark = pytest.mark.slow


def parse_episode_numbers(names):
    return {int("".join(filter(str.isdigit, name.rpartition("/")[2]))) for name in names}


def read_split(run_directory, split):
    members = json.loads((run_directory / "split.json").read_text())["members"]
    return parse_episode_numbers(member["name"] for member in members if split in member["spans"])


def read_evaluated_episodes(directory):
    return parse_episode_numbers(json.loads((directory / "clips.json").read_text())["episode"])


def run_rollouts(run_cli, *flags):
    """Roll out all held-out episodes, and return their numbers."""
    run_cli("rollout", "run", "--episodes", 99, "--out", "rollouts", *flags)
    return parse_episode_numbers(row["episode"] for row in read_rows(Path("rollouts/errors.csv")))


def find_test_directory(workspace_directory):
    (directory,) = workspace_directory.glob("run/test*")
    return directory


@pytest.mark.parametrize("pretrained", [False, True])
def test_added_episodes_do_not_change_the_test_split(workspace_directory, run_cli, wan22, pretrained):
    backbone_flags = ["--backbone.pretrained", wan22, "--data.size", 32] if pretrained else []
    run_cli(*FIT, *backbone_flags)
    held_out = read_split(workspace_directory / "run", "test")
    assert len(held_out) >= 2 and not held_out & read_split(workspace_directory / "run", "train")
    write_episodes(
        workspace_directory / "data", range(20, 23), name="a{}"
    )  # These names sort before the existing ones.

    run_cli("test", "--out", "run")
    assert read_evaluated_episodes(find_test_directory(workspace_directory)) == held_out
    assert run_rollouts(run_cli) == held_out
    env = WorldModelEnv.from_run("run/model")
    initial_angles = {round(float(env.reset(seed=seed)[0]["agent_pos"][0]), 5) for seed in range(8)}
    assert initial_angles == {round(float(generate_angles(number)[0]), 5) for number in held_out}


def test_moved_and_renamed_dataset_gives_the_same_metrics(workspace_directory, run_cli):
    run_cli(*FIT)
    run_cli("test", "--out", "run")
    expected = json.loads((workspace_directory / "run/test/result.json").read_text())
    shutil.rmtree(workspace_directory / "run/test")
    shutil.rmtree(workspace_directory / "data")
    write_episodes(workspace_directory / "moved", range(12), name="day{}x")

    run_cli("test", "--out", "run", "--data", "moved")
    actual = json.loads((find_test_directory(workspace_directory) / "result.json").read_text())
    assert actual["metrics"] == expected["metrics"]
    assert run_rollouts(run_cli, "--data", "moved") == read_split(workspace_directory / "run", "test")


def test_rollouts_on_other_data_use_test_episodes_and_new_episodes(workspace_directory, run_cli):
    run_cli(*FIT)
    write_episodes(workspace_directory / "copy", [*range(12), 50], name="copy{}")
    test_episodes = read_split(workspace_directory / "run", "test")
    assert run_rollouts(run_cli, "--data", "copy") == test_episodes | {50}


def test_training_episode_is_rolled_out_but_not_evaluated(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    training_episode = min(read_split(workspace_directory / "run", "train"))
    assert "not scored" in run_cli("rollout", "run", "--episode", f"take{training_episode}", "--out", "rollouts")
    assert (
        list(workspace_directory.glob("rollouts/*.mp4")) and not (workspace_directory / "rollouts/errors.csv").exists()
    )
    write_episodes(workspace_directory / "seen", [training_episode], name="other{}")
    assert "contains no test episode" in run_cli_expect_error("rollout", "run", "--data", "seen")
    assert "Every episode of --test-data" in run_cli_expect_error("test", "--out", "run", "--test-data", "seen")


def test_study_keeps_its_splits_when_the_dataset_grows(workspace_directory, run_cli, trained_directories):
    run_cli(*ABLATE)
    (first,) = workspace_directory.glob("out/runs/adaln-*")
    write_episodes(workspace_directory / "data", range(12, 24))
    run_cli(*ABLATE)
    (second,) = set(workspace_directory.glob("out/runs/adaln-*")) - {first}
    for split in ("train", "validation", "test"):
        assert read_split(first, split) == read_split(second, split) & set(range(12))


def test_nothing_is_fitted_on_held_out_episodes(workspace_directory, run_cli):
    run_cli(*FIT)
    rig = WorldModelEnv.from_run("run").model.rig
    angles = np.concatenate([generate_angles(number) for number in read_split(workspace_directory / "run", "train")])
    assert rig.fitted["joints"]["mean"] == pytest.approx(angles.mean(), abs=1e-6)
    assert rig.fitted["joints"]["std"] == pytest.approx(angles.std(), abs=1e-6)

    # With its stored split and an empty cache, the run gives identical weights after its test episodes are deleted.
    expected_weights = (workspace_directory / "run/model/trained.safetensors").read_bytes()
    shutil.rmtree(workspace_directory / "run/model")
    (workspace_directory / "run/last.ckpt").unlink()
    for number in read_split(workspace_directory / "run", "test"):
        for file in workspace_directory.glob(f"data/take{number}.*"):
            file.unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IOI_CACHE", str(workspace_directory / "empty"))
        run_cli("fit", "--out", "run")
    assert (workspace_directory / "run/model/trained.safetensors").read_bytes() == expected_weights
