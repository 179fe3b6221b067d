"""The columns of ``metrics.rollout_chunks``, for arms and reference rows."""

import json

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

from ablations.execution.job import run_job
from ioi_lightning import InputError
from tests.helpers import make_job, make_smoke_plan

ROLLOUTS = {"metrics.rollout_chunks": 2, "trainer.max_steps": 2, "model.head_size": 8}


def score_row(directory, scheme):
    plan = make_smoke_plan(scheme, ROLLOUTS)
    assert run_job(make_job(plan, directory)).status == "done"
    return plan, json.loads((directory / "clips.json").read_text())["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["adaln", "warp_residual", "kinematic_warp", "codec"])
def test_the_first_chunk_of_a_rollout_is_the_test_clip(tmp_path, scheme):
    plan, metrics = score_row(tmp_path, scheme)
    clip_starts = plan.clip_index.get_clips("test").table[:, 1]
    assert [values is not None for values in metrics["rollout_psnr"]] == (clip_starts + 17 <= 45).tolist()
    for index in np.flatnonzero(clip_starts + 17 <= 45):
        assert len(metrics["rollout_psnr"][index]) == 16
        assert metrics["rollout_psnr"][index][:8] == pytest.approx(metrics["psnr"][index], abs=0.05)
        first_chunk, _ = metrics["rollout_psnr_robot"][index]
        assert first_chunk == pytest.approx(metrics["psnr_robot"][index], abs=0.05)
    assert "rollout_action_gain" not in metrics
    assert "rollout_psnr" in json.loads((tmp_path / "result.json").read_text())["columns"]


@pytest.mark.slow
def test_later_chunks_see_no_true_frame(tmp_path):
    plan, metrics = score_row(tmp_path, "repeat_last_frame")
    index = plan.clip_index.list_rollout_clips(2)[0]
    episode, start = plan.clip_index.get_clips("test").table[index].tolist()
    frames = plan.clip_index.store.read_frames(episode)
    expected = peak_signal_noise_ratio(frames[start + 16], frames[start])
    assert metrics["rollout_psnr"][index][-1] == pytest.approx(expected, abs=1e-3)


def test_rollouts_change_the_scores_id_and_must_fit_in_an_episode():
    plan = make_smoke_plan("adaln")
    rollout_plan = make_smoke_plan("adaln", {"metrics.rollout_chunks": 2})
    assert rollout_plan.weights_id == plan.weights_id and rollout_plan.id != plan.id
    with pytest.raises(InputError, match="Use at most"):
        make_smoke_plan("adaln", {"metrics.rollout_chunks": 6})
