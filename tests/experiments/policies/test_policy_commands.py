import json

import numpy as np
import pytest

from ablations.cli import main
from experiments.policies.evaluation import Protocol, evaluate_policies
from experiments.policies.reconstruction import reconstruct_videos
from ioi_lightning import InputError, SimEnv
from ioi_lightning.env.loading import open_model
from ioi_lightning.recordings.formats import open_recording
from tests.helpers import read_rows

pytestmark = pytest.mark.slow

SMALL_PROTOCOL_FLAGS = ["--rollouts", "3", "--demonstrations", "3", "--tasks", "press_button,lift_cube"]

# The leading "=" checks that CSV cells are escaped against evaluation as spreadsheet formulas.
IDLE_POLICY_FILENAME = "=idle.py"
IDLE_POLICY_SOURCE = """
from ioi_lightning.env.policy import Policy

class IdlePolicy(Policy):
    def act(self, observation):
        return observation["agent_pos"][:, None].repeat(8, 1)

policy = IdlePolicy()
"""

INTERRUPTING_POLICY_SOURCE = """
from pathlib import Path
from ioi_lightning.env.policy import Policy

class InterruptingPolicy(Policy):
    def reset(self, env):
        counter_path = Path(__file__).with_name("reset_count.txt")
        reset_count = int(counter_path.read_text()) + 1
        counter_path.write_text(str(reset_count))
        if reset_count == 3:
            raise KeyboardInterrupt

    def act(self, observation):
        return observation["agent_pos"][:, None].repeat(40, 1)

policy = InterruptingPolicy()
"""


@pytest.fixture(scope="module")
def evaluation_directory(toy_run, tmp_path_factory):
    """The output of a blind evaluation of two policies. Its siblings are the idle policy's file and ``dataset``."""
    root = tmp_path_factory.mktemp("policy")
    policy_path = root / IDLE_POLICY_FILENAME
    policy_path.write_text(IDLE_POLICY_SOURCE)
    argv = ["evaluate-policy", str(toy_run), *SMALL_PROTOCOL_FLAGS, "--policies", f"adept,{policy_path}", "--blind"]
    assert main([*argv, "--out", str(root / "out"), "--lerobot", str(root / "dataset")]) == 0
    return root / "out"


def read_trials(directory):
    return json.loads((directory / "evaluation.json").read_text())["trials"]


def test_each_policy_runs_from_the_same_seeds_in_both_environments(evaluation_directory):
    rows = read_rows(evaluation_directory / "episodes.csv")
    assert len({(row["world"], row["policy"], row["task"], row["start"]) for row in rows}) == len(rows) == 2 * 2 * 2 * 3
    assert {row["start"] for row in rows} == {"0", "1", "2"}
    assert {row["true"] for row in rows if row["world"] != "simulator"} == {""}
    assert {row["true"] for row in rows if (row["world"], row["policy"]) == ("simulator", "'=idle")} == {"False"}
    row_names = [row["world"] for row in read_rows(evaluation_directory / "judge_agreement.csv")]
    assert row_names == ["simulator, by the judge", "mkai_anchored", "simulator, decoded"]


def test_exported_dataset_stores_the_judges_labels(evaluation_directory):
    _, recording = open_recording(str(evaluation_directory.with_name("dataset")))
    expected_labels = [trial["judged"] for trial in read_trials(evaluation_directory) if trial["world"] != "simulator"]
    assert [bool(episode.signals()["next.success"][-1, 0]) for episode in recording.episodes] == expected_labels


def test_custom_judge_labels_all_environments(run_cli, toy_run, evaluation_directory, tmp_path):
    judge_path = tmp_path / "judge.py"
    judge_path.write_text("def judge(videos, task):\n    return [task == 'lift_cube'] * len(videos)")
    flags = "--policies", evaluation_directory.with_name(IDLE_POLICY_FILENAME), "--judge", judge_path
    run_cli("evaluate-policy", toy_run, toy_run, *SMALL_PROTOCOL_FLAGS, *flags, "--out", tmp_path / "out")
    rows = read_rows(tmp_path / "out/judge_agreement.csv")
    assert [(row["gap"], row["episodes"]) for row in rows] == [("0.5", "0.5")] * 4


def test_resumed_evaluation_repeats_only_the_interrupted_batch(invoke_cli, toy_run, tmp_path):
    policy_path = tmp_path / "interrupting.py"
    policy_path.write_text(INTERRUPTING_POLICY_SOURCE)
    counter_path = tmp_path / "reset_count.txt"
    counter_path.write_text("0")
    output_directory = tmp_path / "out"
    flags = *SMALL_PROTOCOL_FLAGS, "--policies", policy_path, "--blind", "--out", output_directory
    assert invoke_cli("evaluate-policy", toy_run, *flags)[0] == 130
    assert invoke_cli("evaluate-policy", toy_run, *flags)[0] == 0
    assert int(counter_path.read_text()) == 2 * 2 + 1  # Two tasks in two environments, and the interrupted batch.
    assert len(read_trials(output_directory)) == len(list(output_directory.glob("blind/*.mp4"))) == 12
    assert not list(output_directory.glob(".unfinished*"))


def test_moving_camera_is_rejected_for_fixed_camera_policies(toy_run, tmp_path):
    model = open_model(toy_run)
    model.data = model.data.replace(sim=model.data.sim.replace(moving_camera=True))
    with pytest.raises(InputError, match="need a fixed camera: adept.*sighted"):
        evaluate_policies([model], Protocol(policies=["adept", "sighted"]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_reconstruction_preserves_the_first_frame_and_the_frame_order():
    model = open_model("demo")
    env = SimEnv(model.data, 6).batched(1, record=True)
    observation, _ = env.reset(seed=0)
    actions = observation["agent_pos"][:, None].repeat(6, 1).astype(float)
    actions[0, :, 0] -= 0.08 * np.arange(1, 7) * np.sign(actions[0, 0, 0])
    env.step(actions)
    reconstruction = reconstruct_videos(model, env.video)[0].astype(float)
    pairwise_errors = np.square(reconstruction[:, None] - env.video[0]).mean((2, 3, 4))
    assert pairwise_errors.argmin(1).tolist() == list(range(7))
    assert pairwise_errors[0, 0] == 0 < pairwise_errors[1, 1]


def test_blind_clips_do_not_reveal_their_order(evaluation_directory):
    sheet_rows = read_rows(evaluation_directory / "blind/sheet.csv")
    clip_paths = sorted(evaluation_directory.glob("blind/*.mp4"))
    filenames_in_trial_order = [f"{trial['clip']}.mp4" for trial in read_trials(evaluation_directory)]
    assert list(sheet_rows[0]) == ["clip", "task", "success"]
    assert [row["clip"] for row in sheet_rows] == [path.name for path in clip_paths] == sorted(filenames_in_trial_order)
    assert filenames_in_trial_order != sorted(filenames_in_trial_order)
    assert len({path.stat().st_mtime for path in clip_paths}) == 1


def test_blind_evaluation_is_not_overwritten(run_cli_expect_error, toy_run, evaluation_directory):
    message = run_cli_expect_error("evaluate-policy", toy_run, *SMALL_PROTOCOL_FLAGS, "--out", evaluation_directory)
    assert "mapping from blind clips to trials" in message


def test_ratings_use_the_majority_vote(run_cli, run_cli_expect_error, evaluation_directory, tmp_path):
    def get_key(trial):
        return trial["policy"], trial["task"], trial["start"]

    trials = read_trials(evaluation_directory)
    true_labels = {get_key(trial): trial["true"] for trial in trials if trial["world"] == "simulator"}

    def write_sheet(filename, is_inverted):
        rows = [f"{trial['clip']}.mp4,x,{true_labels[get_key(trial)] != is_inverted}" for trial in trials[1:]]
        (tmp_path / filename).write_text("\n".join(["clip,task,success", *rows]))
        return tmp_path / filename

    correct_sheet = write_sheet("a.csv", is_inverted=False)
    inverted_sheet = write_sheet("b.csv", is_inverted=True)
    output = run_cli("ratings", evaluation_directory, correct_sheet, inverted_sheet, write_sheet("c.csv", False))
    assert "between raters is 33%" in output
    assert "1 unrated and 0 tied" in output
    rows = read_rows(evaluation_directory / "raters_agreement.csv")
    assert {(row["absolute_gap"], row["episodes"]) for row in rows} == {("0.0", "1.0")}
    assert "twice" in run_cli_expect_error("ratings", evaluation_directory, correct_sheet, correct_sheet)
    assert "23 tied" in run_cli("ratings", evaluation_directory, correct_sheet, inverted_sheet)
