"""Defaults for real recordings: automatic size and strides, the motion filter, folds, and commanded joints."""

import json
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ablations.report.folds import pool_jackknife_replicates
from experiments.config import load_preset
from experiments.reporting.statistics import JackknifeSample
from experiments.runs.planner import Planner
from ioi_lightning import InputError, Robot
from ioi_lightning.data.auto_config import find_nearest_size
from ioi_lightning.data.motion_filter import detect_moving_clips
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.scorer import Scorer
from ioi_lightning.media.video import write_mp4
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.embodiment import Embodiment
from tests.helpers import FAST_SETTINGS, make_smoke_plan
from tests.recordings.samples import SO101_JOINT_NAMES
from tests.tiny_dataset import ABLATE, URDF

FRAME_COUNT = 120


@pytest.fixture(scope="module")
def webcam_directory(tmp_path_factory):
    """Write eight 4:3 episodes at 30 Hz. The robot is idle in the first half, and lags its commands by one row."""
    directory = tmp_path_factory.mktemp("webcam")
    for number in range(8):
        blocks = np.random.default_rng(number).integers(256, size=(FRAME_COUNT, 3, 4, 3), dtype=np.uint8)
        write_mp4(directory / f"take{number}.mp4", blocks.repeat(8, 1).repeat(8, 2), 30)
        commands = number / 10 + 0.04 * np.maximum(np.arange(FRAME_COUNT) - 59, 0)
        measured = np.append(commands[0], commands[:-1]) - 0.01
        table = np.column_stack([measured, commands])
        np.savetxt(directory / f"take{number}.csv", table, delimiter=",", header="turn,goal", comments="")
    (directory / "arm.urdf").write_text(URDF)
    (directory / "ioi.yaml").write_text("robot: arm.urdf\nactions: [{joints: turn, commanded: goal, units: radians}]\n")
    return directory


def plan_run(directory, changes=None):
    return Planner()(
        load_preset("cpu").apply_overrides(FAST_SETTINGS | {"data.path": str(directory)} | (changes or {}))
    )


def test_size_and_strides_are_derived_from_the_recording_unless_set(webcam_directory):
    data = plan_run(webcam_directory).config.data
    assert (data.size, data.frame_stride, data.clip_stride, data.auto) == ((48, 64), 3, 1, ())
    explicit = plan_run(webcam_directory, {"data.size": 64, "data.frame_stride": 1, "data.clip_stride": 4}).config.data
    assert (explicit.size, explicit.frame_stride, explicit.clip_stride) == ((64, 64), 1, 4)
    assert plan_run(webcam_directory, {"data.crop": [0, 0, 0.75, 1]}).config.data.size == (64, 64)


def test_resolved_config_has_the_same_plan_id(webcam_directory):
    plan = plan_run(webcam_directory)
    assert Planner()(plan.config).id == plan.id


@pytest.mark.parametrize("seed", range(20))
def test_nearest_size_is_aligned_and_preserves_the_aspect_ratio(seed):
    rng = np.random.default_rng(seed)
    camera_count = int(rng.integers(1, 3))
    aspect_ratio = camera_count * rng.uniform(0.55, 1.8)
    height, width = find_nearest_size(aspect_ratio, 256 * 320, 16, camera_count)
    assert height % 16 == width % 16 == width % camera_count == 0
    assert 0.75 < height * width / (256 * 320) <= 1
    assert width / height == pytest.approx(aspect_ratio, rel=0.04)


def test_idle_clips_are_excluded_from_every_split(webcam_directory):
    clip_index = plan_run(webcam_directory).clip_index
    # Motion starts at row 60, which is frame 20, and exceeds the threshold of 1.5% of 2 pi within one frame.
    for split in ("train", "validation", "test"):
        assert clip_index.get_clips(split).table[:, 1].min() >= 13
    assert clip_index.get_clips("train").table[:, 1].min() == 13
    assert plan_run(webcam_directory, {"data.moving_clips": False}).clip_index.get_clips("train").table[:, 1].min() == 0


@pytest.mark.parametrize(("joint", "range_fraction", "is_moving"), [(0, 0.02, True), (5, 0.2, False), (5, 0.3, True)])
def test_gripper_has_a_higher_motion_threshold_than_other_joints(joint, range_fraction, is_moving):
    robot = Robot.from_urdf(find_urdf("so101"))
    joints = np.zeros((9, 6))
    joints[4:, joint] = range_fraction * np.ptp(robot.limits[robot.get_joint_indices(SO101_JOINT_NAMES)[joint]])
    digests = [SimpleNamespace(content=f"{joint} {range_fraction}")]
    source = SimpleNamespace(
        embodiment=Embodiment(robot, SO101_JOINT_NAMES, {}), read_joints=lambda _: joints, digests=digests, name="one"
    )
    assert detect_moving_clips(source, np.array([[0, 0]]), 9).tolist() == [is_moving]


def test_commanded_joints_lead_their_frames_and_do_not_change_the_split(webcam_directory):
    measured, commanded = (
        plan_run(webcam_directory, {"data.commanded": use_commands}).clip_index for use_commands in (False, True)
    )
    np.testing.assert_allclose(commanded.source.read_joints(2), measured.source.read_joints(2) + 0.01)
    assert commanded.segments["test"] and sorted(commanded.segments["test"]) == sorted(measured.segments["test"])


@pytest.mark.slow
def test_lerobot_commands_need_no_entry_in_the_mapping(public_data):
    changes = {"data.mapping": "so101_older", "data.cameras": "laptop", "data.commanded": True}
    assert plan_run(public_data / "so101_pick/take_b", changes).clip_index.source.sources[0].signal_names == ("action",)


def test_commands_that_the_mapping_does_not_name_are_rejected(workspace_directory, run_cli_expect_error):
    assert "Name it with 'commanded'" in run_cli_expect_error(*ABLATE, "--set", "data.commanded=true")


@pytest.mark.slow
@pytest.mark.parametrize("folds", [2, 3, 5, 12])
def test_folds_test_every_episode_once(workspace_directory, folds):
    tested = []
    for fold in range(folds):
        changes = {
            "data.path": str(workspace_directory / "data"),
            "data.future": 4,
            "data.clip_stride": 4,
            "data.split.folds": folds,
            "data.split.fold": fold,
        }
        clip_index = Planner()(make_smoke_plan().config.apply_overrides(changes)).clip_index
        assert all(clip_index.segments.values())
        segments = chain.from_iterable(clip_index.segments.values())
        assert sorted(segment.episode for segment in segments) == list(range(12))
        tested += [segment.episode for segment in clip_index.segments["test"]]
    assert sorted(tested) == list(range(12))


def test_too_many_folds_are_rejected(workspace_directory):
    with pytest.raises(InputError, match="13 folds need at least 13"):
        make_smoke_plan(changes={"data.path": str(workspace_directory / "data"), "data.split.folds": 13})


@pytest.mark.slow
def test_study_pools_its_folds_into_one_table(workspace_directory, run_cli, trained_directories):
    run_cli(*ABLATE, "--set", "data.split.folds=3")
    report = (workspace_directory / "out/report.md").read_text()
    files = (workspace_directory / "out/runs").glob("adaln*/clips.json")
    values = [clip for file in files for clip in json.loads(file.read_text())["metrics"]["psnr"]]
    assert len(trained_directories) == 3 and "pools 3 folds" in report
    assert f"{len(values)} test clips from 12 episode(s)" in report and f"{np.mean(values):.2f} ±" in report
    assert "The joints are read from turn" in report


def test_variance_of_pooled_folds_matches_independent_estimates():
    rng = np.random.default_rng(0)
    folds = [rng.normal(size=count) for count in (3, 4, 6)]
    replicates = [[np.delete(fold, index).mean() for index in range(len(fold))] for fold in folds]
    pooled = JackknifeSample(np.array([0.5]), np.array([pool_jackknife_replicates(0.5, replicates)]))
    expected = sum(fold.var(ddof=1) / len(fold) for fold in folds) / 9
    assert pooled._variance_components == [(12, pytest.approx(expected))]


def test_moving_region_is_where_the_ground_truth_changes():
    history = torch.full((1, 8, 8, 3), 100, dtype=torch.uint8)
    truth = history.repeat(2, 1, 1, 1)
    truth[1, :2] = 200
    prediction = truth + 1
    prediction[:, :2] += 9
    scorer = Scorer(["psnr"], Setup())
    assert scorer(truth, prediction, history=history)["psnr_moving"] == pytest.approx(20 * np.log10(25.5), abs=1e-3)
    assert "psnr_moving" not in scorer(truth[:1], prediction[:1], history=history)
