"""No table tests on an episode that its backbone, search, calibration or generated data learned from."""

import json
import shutil

import numpy as np
import pytest
import yaml

from experiments.config import load_preset
from experiments.runs.planner import Planner
from ioi_lightning import InputError
from ioi_lightning.backbone.source import BackboneSource
from tests.tiny_dataset import ABLATE, FIT, SEARCH, TINY, write_episodes

pytestmark = pytest.mark.slow

FOLDS = ("--set", "data.split.folds=3")


def read_tested_episodes(output_directory):
    files = output_directory.glob("runs/adaln*/clips.json")
    return {episode for file in files for episode in json.loads(file.read_text())["episode"]}


def read_split(path, *splits):
    return {
        member["name"] for member in json.loads(path.read_text())["members"] if member["spans"].keys() & set(splits)
    }


def read_seen_episodes(directory):
    return {episode["name"] for episode in json.loads((directory / "seen_episodes.json").read_text())["episodes"]}


def plan_run(changes=None):
    return Planner()(
        load_preset("tiny.yaml").apply_overrides({"data.path": "data", "scheme": "adaln"} | (changes or {}))
    )


def list_episodes(plan, split):
    return {plan.clip_index.source.episodes[segment.episode].id for segment in plan.clip_index.segments[split]}


def test_folds_exclude_the_pretraining_episodes_of_the_backbone(
    workspace_directory, run_cli, run_cli_expect_error, trained_directories
):
    run_cli("pretrain", *TINY, "--out", "backbone")
    seen = read_seen_episodes(workspace_directory / "backbone")
    assert seen == list_episodes(plan_run(), "train")

    run_cli(*ABLATE, "--backbone", "backbone", *FOLDS)
    assert read_tested_episodes(workspace_directory / "out") == {f"take{number}" for number in range(12)} - seen
    report = (workspace_directory / "out/report.md").read_text()
    assert "that the backbone backbone learned from" in report and "has no record" not in report

    write_episodes(workspace_directory / "new", range(30, 36))
    write_episodes(workspace_directory / "seen", [int(name.removeprefix("take")) for name in seen], name="renamed{}")
    flags = "--preset", "tiny.yaml", "--backbone", "backbone", "--data", "new", "--test-data", "seen"
    assert "too few test episodes are left" in run_cli_expect_error("ablate", "smoke", *flags, "--out", "other")

    (workspace_directory / "backbone/seen_episodes.json").unlink()
    run_cli(*ABLATE[:-1], "unrecorded", "--backbone", "backbone")
    assert "no record of its training episodes" in (workspace_directory / "unrecorded/report.md").read_text()


def test_an_exported_adaptation_records_its_episodes(workspace_directory, run_cli, wan21):
    run_cli(*FIT, "--backbone.pretrained", wan21, "--data.size", 32)
    expected = read_split(workspace_directory / "run/split.json", "train")
    assert read_seen_episodes(workspace_directory / "run/model/backbone") == expected
    assert BackboneSource(str(wan21)).seen_episodes.episodes == ()


def test_backbone_of_a_split_by_time_allows_testing_on_episode_ends_only(workspace_directory, run_cli):
    by_time = {"data.split.by_time": True, "data.future": 4, "data.path": None, "data.sim.episodes": 3}
    plan = plan_run(by_time)
    record = plan.clip_index.split_manifest.get_seen_episodes("train").replace(artifact="the backbone")
    assert Planner()(plan.config, upstream=[record]).test_set_id == plan.test_set_id
    with pytest.raises(InputError, match="the backbone learned from"):
        Planner()(plan.config.apply_overrides({"data.split.by_time": False}), upstream=[record])


def test_tuned_folds_never_test_on_the_episodes_of_the_search(workspace_directory, run_cli, trained_directories):
    run_cli(*SEARCH, *FOLDS)
    run_cli(*ABLATE, "--tuned", "search", *FOLDS)
    search_split = next(workspace_directory.glob("search/trials/*/split.json"))
    assert read_tested_episodes(workspace_directory / "out") == read_split(search_split, "test")
    assert "Fold(s) 1, 2 are not run, because the search" in (workspace_directory / "out/report.md").read_text()


def test_a_calibration_excludes_its_episodes_and_reports_poses_from_test_video(workspace_directory):
    plan = plan_run({"data.split.test": 0.5})
    tested = sorted(list_episodes(plan, "test"))
    fingerprints = {fingerprint.name: fingerprint.to_dict() for fingerprint in plan.clip_index.source.fingerprints}
    fitted_on = {"robot": [fingerprints[tested[0]]], "camera_pose": [fingerprints[tested[1]]]}
    with (workspace_directory / "data/ioi.yaml").open("a") as file:
        yaml.safe_dump({"fitted_on": fitted_on}, file)

    calibrated = plan_run({"data.split.test": 0.5})
    assert list_episodes(calibrated, "test") == set(tested[1:]) and calibrated.weights_id == plan.weights_id
    assert f"pose was fitted to the video of 1 test episode(s): {tested[1]}." in " ".join(calibrated.notes)


def test_exported_rollouts_have_the_models_frame_rate_and_never_leak_into_a_test_set(workspace_directory, run_cli):
    run_cli(*FIT)
    tested = read_split(workspace_directory / "run/split.json", "test")
    run_cli("rollout", "run", "--episodes", 3, "--lerobot", "default", "--out", "first")
    training_episodes = read_split(workspace_directory / "run/split.json", "train")
    assert read_seen_episodes(workspace_directory / "default/meta") == training_episodes
    assert json.loads((workspace_directory / "default/meta/info.json").read_text())["fps"] == 10

    run_cli("rollout", "run", "--split", "test", "--lerobot", "from_test", "--out", "second")
    (source,) = read_seen_episodes(workspace_directory / "from_test/meta") & tested
    for name, expected in {"default": tested, "from_test": tested - {source}}.items():
        shutil.copy(workspace_directory / "data/arm.urdf", workspace_directory / name)
        mapping = "robot: arm.urdf\nactions: [{read: observation.state, joints: turn, units: radians}]\n"
        (workspace_directory / name / "ioi.yaml").write_text(mapping)
        plan = plan_run({"data.path": ["data", name]})
        assert list_episodes(plan, "test") == {f"data/{episode}" for episode in expected}
        assert any(episode.startswith(name) for episode in list_episodes(plan, "train"))


@pytest.mark.parametrize("seed", range(5))
def test_every_episode_is_tested_once_when_episodes_are_added_between_folds(workspace_directory, seed):
    rng = np.random.default_rng(seed)
    first_fold = int(rng.integers(3))
    first = plan_run({"data.split.folds": 3, "data.split.fold": first_fold})
    first_splits = {split: list_episodes(first, split) for split in ("train", "validation", "test")}
    added = range(20, 20 + rng.integers(1, 6))
    write_episodes(workspace_directory / "data", added)

    planner = Planner([first.clip_index.split_manifest])
    plans = [planner(first.config.apply_overrides({"data.split.fold": fold})) for fold in range(3)]
    tested = [episode for plan in plans for episode in list_episodes(plan, "test")]
    assert sorted(tested) == sorted(f"take{number}" for number in [*range(12), *added])
    assert all(episodes <= list_episodes(plans[first_fold], split) for split, episodes in first_splits.items())
