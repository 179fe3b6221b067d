"""The action swap of ``action_gain`` changes a clip's actions and keeps its camera."""

import numpy as np
import pytest
import torch

from experiments.config import load_preset
from experiments.runs.planner import Planner
from experiments.runs.preparation import prepare_run
from ioi_lightning.batch import Prediction
from ioi_lightning.data.action_swap import NO_DONOR, select_donor_indices
from ioi_lightning.data.tracks import Track
from ioi_lightning.evaluation.accumulator import SplitAccumulator
from tests.helpers import make_smoke_plan


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 2, 3], [2, 3, 0, 1]),
        ([0, 1, 0, 1], [3, 0, 1, 2]),
        ([0, 0, 1e-6, 5], [3, 3, 3, 1]),
        ([7, 7, 7], [NO_DONOR] * 3),
        ([7], [NO_DONOR]),
    ],
)
def test_donor_is_first_clip_from_midpoint_with_different_actions(values, expected):
    actions = np.broadcast_to(np.array(values, float)[:, None, None], (len(values), 4, 2))
    assert select_donor_indices(actions).tolist() == expected


def test_action_gain_does_not_apply_if_all_clips_have_equal_actions(workspace_directory):
    for file in workspace_directory.glob("data/*.csv"):
        np.savetxt(file, np.zeros(13), header="turn", comments="")
    overrides = {
        "scheme": "adaln",
        "data.path": str(workspace_directory / "data"),
        "metrics.test": ["psnr", "action_gain"],
    }
    data = prepare_run(Planner()(load_preset("tiny.yaml").apply_overrides(overrides)))[1]
    batch = data.get_evaluation_batch("test", np.arange(2))
    frames = batch.context_frames.repeat_interleave(4, 1)
    accumulator = SplitAccumulator(data, "test")
    accumulator.add(batch, Prediction(frames, frames))
    assert "psnr" in accumulator.compute() and "action_gain" not in accumulator.compute()


@pytest.mark.slow
def test_swapped_control_keeps_the_clips_calibrated_camera():
    overrides = {"data.sim.moving_camera": True, "data.sim.episodes": 6, "data.split.test": 0.4, "data.test_clips": 2}
    overrides |= {"backbone.small.steps": 1, "backbone.adaptation.steps": 0}
    data = prepare_run(make_smoke_plan("perspective", overrides))[1]
    table = data.clip_index.get_clips("test").table
    episode, first_frame = table[0].tolist()
    donor_episode, donor_first_frame = table[len(table) // 2].tolist()
    clip_length = data.clip_index.settings.clip_length
    joints = data.clip_index.store.read_joints(donor_episode)[donor_first_frame : donor_first_frame + clip_length]
    camera = data.clip_index.store.read_calibration(episode).rows(slice(first_frame, first_frame + clip_length))
    ((name, control),) = data.controls.parts.items()
    expected = data._encoder.get_video_encoding().encode(control.compute_track(joints, camera)[None])

    swapped = getattr(data.get_evaluation_batch("test", np.arange(1)).other_controls, name)
    donor = getattr(data.get_evaluation_batch("test", np.array([len(table) // 2])).controls, name)
    torch.testing.assert_close(swapped[:, 0], torch.from_numpy(expected).float(), atol=1e-2, rtol=1e-2)
    assert (swapped - donor).abs().max() > 0.1


def test_swapped_control_infers_the_camera_from_the_clips_own_history():
    class InferredCameraControl:
        """Outputs the joints and the brightness of the history, as a stub for the inferred camera."""

        infers_camera = True
        calibrated = False
        reads_history = False

        def resolve_camera(self, frames, joints, recorded):
            return frames.mean()

        def compute_track(self, joints, camera, history):
            return joints, camera

    clip_index = make_smoke_plan("none").clip_index
    track = Track(clip_index)
    track._control = InferredCameraControl()
    track.depends_on_clip = True
    clip, *_, donor = map(tuple, clip_index.get_clips("test").table.tolist())
    joints, camera = track.compute_swapped_clip(clip, donor)
    assert not track.can_use_donor_track(clip, donor)
    assert camera == track.read_clip_inputs(clip).camera != track.read_clip_inputs(donor).camera
    np.testing.assert_array_equal(joints, track.read_clip_inputs(donor).joints)


def test_swap_revision_changes_the_score_id_and_not_the_weights_id(monkeypatch):
    def get_ids(metrics):
        plan = Planner()(make_smoke_plan("adaln", {"metrics.test": metrics}).config)
        return plan.weights_id, plan.id

    weights_id, score_id = get_ids(["action_gain"])
    psnr_ids = get_ids(["psnr"])
    monkeypatch.setattr("experiments.config.plan._ACTION_SWAP_REVISION", 0)
    new_weights_id, new_score_id = get_ids(["action_gain"])
    assert new_weights_id == weights_id and new_score_id != score_id
    assert get_ids(["psnr"]) == psnr_ids
