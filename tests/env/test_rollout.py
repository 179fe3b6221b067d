"""Rollouts give the model the same inputs as training does, however the actions are divided among calls."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

from experiments.runs.run import Run
from ioi_lightning import InputError
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.loading import open_model
from ioi_lightning.env.rollout import Rollout
from ioi_lightning.predictor import Episode, make_batch
from ioi_lightning.storage.exports import find_model
from tests.helpers import get_training_batch, make_smoke_plan

LONG_CONTEXT = {"data.memory": 3, "data.history": 5, "data.future": 4, "data.clip_stride": 4}
FLOAT16_TOLERANCE = {"atol": 2e-3, "rtol": 2e-3}
"""The latent cache stores float16."""


@pytest.fixture(scope="module")
def model(toy_run):
    return open_model(toy_run)


@pytest.fixture(scope="module")
def episode():
    return make_smoke_plan().clip_index.source.read_episode(0)


@pytest.fixture(scope="module")
def initial_state(episode):
    return InitialState(episode.frames[:1], episode.joints[:1])


@pytest.fixture(scope="module")
def joints(episode):
    return episode.joints[None, 1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "control"),
    [
        ("adaln", None),
        ("perspective", None),
        ("additive", "hand_pose"),
        ("channels", "depth"),
        ("mkai", "skeleton"),
        ("warp_residual", None),
    ],
)
def test_teacher_forced_rollout_gives_the_model_the_training_clips(tmp_path, monkeypatch, scheme, control):
    overrides = {"conditioner.controls": control} if control else {}
    run = Run(make_smoke_plan(scheme, LONG_CONTEXT | overrides), tmp_path)
    clip_index = run.data.clip_index
    generate_frames = run.model.generate_frames
    calls = []
    monkeypatch.setattr(run.model, "generate_frames", lambda *inputs: calls.append(inputs) or generate_frames(*inputs))
    episode = clip_index.source.read_episode(clip_index.get_clips("train").table[0, 0])
    state = InitialState(episode.frames[:5], episode.joints[:5], episode.calibration.rows(slice(5)))
    Rollout(run.model, [state]).extend(episode.joints[None, 5:29], truth=episode.frames[None, 5:29])
    batch = run.data.get_batch("train", np.arange(6), range(6))
    assert clip_index.get_clips("train").table[:6, 1].tolist() == [0, 4, 8, 12, 16, 20]
    assert get_clip_frame_indices(np.array([20]), clip_index.settings).tolist() == [[0, 12, 16, *range(20, 29)]]
    latents, context_frames, controls, *_ = zip(*calls)
    torch.testing.assert_close(torch.cat(latents), batch.latents[:, :, :5], **FLOAT16_TOLERANCE)
    assert torch.equal(torch.cat(context_frames), batch.context_frames)
    (name,) = batch.controls
    actual_control = torch.cat([chunk_controls[name] for chunk_controls in controls])
    torch.testing.assert_close(actual_control, batch.controls[name], **FLOAT16_TOLERANCE)
    if batch.head:
        all_images = torch.cat([inputs[-1].images for inputs in calls])
        assert torch.equal(all_images[torch.arange(6)[:, None], batch.head.future_indices], batch.head.images)


def test_memory_frames_joints_are_aligned_with_their_latent_frames(tmp_path):
    model = Run(make_smoke_plan("adaln", LONG_CONTEXT), tmp_path).model
    frame_indices = torch.tensor([model.geometry.get_control_frame_indices(model.data)])
    expected = [[0] * 4, [1] * 4, [2] * 4, [3] * 4, [4, 5, 6, 7], [8, 9, 10, 11]]
    assert model.conditioner.spec.by_latent_frame(frame_indices)[0].tolist() == expected


def test_history_noise_changes_neither_the_first_frame_nor_the_future_noise(tmp_path, monkeypatch):
    inputs = []
    for level in (0, 0.5):
        run = Run(make_smoke_plan("adaln", LONG_CONTEXT | {"model.history_noise": level}), tmp_path)
        monkeypatch.setattr(run.model.backbone, "forward", lambda x, *_: inputs.append(x) or x[:, :, 5:])
        run.model.compute_loss(get_training_batch(run.data))
    changed = (inputs[0] != inputs[1]).any(dim=(0, 1, 3, 4))
    assert changed.tolist() == [False, True, True, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_complete_chunks_do_not_depend_on_how_actions_are_divided(model, initial_state, joints, seed):
    single_call = Rollout(model, [initial_state])
    incremental = single_call.fork()
    expected = single_call.extend(joints[:, :16])["frames"]
    boundaries = np.sort(np.random.default_rng(seed).choice(np.arange(1, 12), 4, replace=False))
    lengths = [incremental.extend(part)["frames"].shape[1] for part in np.split(joints[:, :12], boundaries, 1)]
    assert lengths == np.diff([0, *boundaries, 12]).tolist()
    assert np.array_equal(incremental.extend(joints[:, 12:16])["frames"], expected[:, 12:])


@pytest.mark.slow
def test_later_chunks_are_conditioned_on_generated_frames(model, initial_state, joints):
    autoregressive = Rollout(model, [initial_state])
    forced = autoregressive.fork()
    inverted = autoregressive.fork()
    first_chunk = autoregressive.extend(joints[:, :4])["frames"]
    forced.extend(joints[:, :4], truth=first_chunk)
    inverted.extend(joints[:, :4], truth=255 - first_chunk)
    second_chunk, same, other = (
        rollout.extend(joints[:, 4:8])["frames"] for rollout in (autoregressive, forced, inverted)
    )
    assert np.array_equal(second_chunk, same) and not np.array_equal(second_chunk, other)


@pytest.mark.slow
def test_history_of_the_wrong_dtype_is_rejected(model, initial_state):
    with pytest.raises(InputError, match="The history is float64"):
        Rollout(model, [initial_state._replace(frames=initial_state.frames / 255)])


@pytest.mark.slow
def test_memory_usage_does_not_grow_with_rollout_length(model, initial_state, joints):
    rollout = Rollout(model, [initial_state])
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        rollout.extend(joints)
        gc.collect()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
        sizes.append(sum(trace.size for trace in arrays.traces))
    tracemalloc.stop()
    assert 0 < sizes[2] < sizes[0] + initial_state.frames.nbytes


@pytest.mark.slow
def test_model_loads_from_a_run_directory_an_export_or_a_checkpoint(toy_run, tmp_path, initial_state, joints):
    assert {find_model(toy_run / name) for name in (".", "model", "last.ckpt")} == {toy_run / "model"}
    (tmp_path / "last.ckpt").write_bytes((toy_run / "last.ckpt").read_bytes())
    exported, unfinished = (Rollout(open_model(path), [initial_state]) for path in (toy_run, tmp_path))
    assert np.array_equal(exported.extend(joints[:, :4])["frames"], unfinished.extend(joints[:, :4])["frames"])
    (tmp_path / "last.ckpt").write_bytes(b"not a checkpoint")
    with pytest.raises(InputError, match="damaged"):
        open_model(tmp_path)


def test_make_batch_equals_the_data_modules_batch(tmp_path):
    run = Run(make_smoke_plan("perspective", LONG_CONTEXT), tmp_path)
    table = run.data.clip_index.get_clips("train").table[:6]
    source = run.data.clip_index.source.read_episode(table[0, 0])
    episode = Episode(source.frames, source.joints, source.calibration)
    actual = make_batch(run.model, [(episode, clip_start) for clip_start in table[:, 1]])
    expected = run.data.get_batch("train", np.arange(6), range(6))
    assert torch.equal(actual.context_frames, expected.context_frames)
    torch.testing.assert_close(actual.latents, expected.latents, **FLOAT16_TOLERANCE)
    torch.testing.assert_close(dict(actual.controls), dict(expected.controls), **FLOAT16_TOLERANCE)
    with pytest.raises(InputError, match="cannot start at index -1"):
        make_batch(run.model, [(episode, -1)])
