"""The bundled demo model."""

import shutil

import numpy as np
import pytest

from experiments.config import bundle, load_preset
from experiments.packing import pack_export
from experiments.policies.color_detector import ColorDetector
from experiments.runs.planner import Planner
from ioi_lightning import InputError, SimEnv, WorldModelEnv
from ioi_lightning.env.loading import compute_model_digest, open_held_out_episodes, open_model
from ioi_lightning.sim.expert import path_to_commands
from ioi_lightning.sim.tasks import TASKS
from ioi_lightning.storage.exports import DEMO_DIRECTORY, StoredModel, find_model


def test_bundled_weights_fit_in_12_megabytes_and_contain_no_pickles():
    paths = [path for path in DEMO_DIRECTORY.rglob("*") if path.is_file()]
    assert {path.suffix for path in paths} == {".json", ".safetensors", ".npz"}
    assert sum(path.stat().st_size for path in paths) < 12_000_000


@pytest.mark.slow
def test_demo_model_matches_its_preset_and_test_split():
    plan = Planner()(load_preset("demo"))
    record = StoredModel(DEMO_DIRECTORY).record
    assert record.arguments.conditioner == plan.config.scheme
    assert record.arguments.data == plan.config.data
    assert record.arguments.settings == plan.config.model
    assert record.backbone_fingerprint == plan.backbone_id
    assert sorted(open_held_out_episodes(open_model("demo")).segments) == sorted(plan.clip_index.segments["test"])


def test_local_model_directory_named_demo_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert find_model("demo") == DEMO_DIRECTORY
    shutil.copy(DEMO_DIRECTORY / "model.json", tmp_path / "demo")
    assert find_model("demo").resolve() == (tmp_path / "demo").resolve()


def test_repacking_preserves_the_model_digest(tmp_path):
    pack_export("demo", tmp_path / "repacked")
    assert compute_model_digest(open_model(tmp_path / "repacked")) == compute_model_digest(open_model("demo"))


def test_bundled_backbone_is_rejected_if_it_was_trained_on_a_test_task():
    with pytest.raises(InputError, match="was trained on data.split.test_tasks"):
        bundle.check_bundled_backbone(load_preset("demo").apply_overrides({"data.split.test_tasks": ["lift_cube"]}))


@pytest.mark.slow
@pytest.mark.parametrize(("grasp_offset", "is_lifted"), [(0.0, True), (0.09, False)])
def test_cube_is_lifted_only_if_it_is_between_the_fingers(grasp_offset, is_lifted):
    scene = TASKS["lift_cube"](
        np.random.default_rng([3, list(TASKS).index("lift_cube"), 0]), np.array([grasp_offset, 0])
    )
    poses = [waypoint.pose for waypoint in scene.waypoints]
    for env_class in (SimEnv, WorldModelEnv):
        env = env_class.from_run("demo")
        observation, _ = env.reset(seed=0, options={"task": "lift_cube"})
        robot = env.vector_env.backend.embodiment.robot
        knots = np.concatenate([[observation["agent_pos"]], path_to_commands(robot, np.array(poses))])
        joints = np.stack([np.interp(np.arange(1, 25), [0, 8, 14, 16, 22], joint_knots) for joint_knots in knots.T], 1)
        detector = ColorDetector(observation["pixels"][None])
        final_detections = detector.detect_objects(env.step(joints)[0]["pixels"][None])
        rise_pixels = 64 * (detector.initial_detections - final_detections)[0, 0, 1]
        if is_lifted:
            assert rise_pixels > 12
        else:
            assert abs(rise_pixels) < 2
