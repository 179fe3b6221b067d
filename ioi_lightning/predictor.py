"""Applies a model to in-memory arrays: ``predict`` generates one clip, and ``make_batch`` builds a batch."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch

from ioi_lightning.batch import Batch, GroundTruth
from ioi_lightning.controls.base import ControlInputs
from ioi_lightning.controls.episode import Episode
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.data.inputs import build_ground_truth, build_head_batch
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.inputs import check_joints, encode_clips, encode_prompts
from ioi_lightning.env.rollout import Rollout
from ioi_lightning.errors import InputError
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.render.camera import Calibration


def predict(
    model: WorldModel,
    history: np.ndarray,
    joints: np.ndarray,
    calibration: Calibration | None = None,
    prompt: str | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Generate the future frames (future, H, W, 3) uint8 of one clip.

    Args:
        history: (history, H, W, 3) uint8 RGB frames at ``model.data.size``.
        joints: (history + future, J) absolute values in radians and metres.
        calibration: The recording camera. It is required if one of the model's controls is ``calibrated``.
        prompt: The text prompt. Defaults to the training prompt.
        seed: Seeds the sampling noise.
    """
    data = model.data
    check_joints(model, joints, data.clip_length)
    past = slice(data.history)
    future = slice(data.history, None)
    past_camera = calibration.rows(past) if calibration else None
    future_camera = calibration.rows(future) if calibration else None
    rollout = Rollout(model, [InitialState(history, joints[past], past_camera, prompt, seed)])
    return rollout.extend(joints[None, future], [future_camera])[FRAMES][0]


def make_batch(model: WorldModel, clips: Sequence[tuple[Episode, int]], for_evaluation: bool = False) -> Batch:
    """Build a ``Batch`` on the model's device. ``partial(make_batch, model)`` is a DataLoader's ``collate_fn``.

    Args:
        clips: Pairs of an episode and the index of the clip's first history frame.
        for_evaluation: Include the ground truth for metrics, and seed each clip's noise by its content, so that
            evaluation is repeatable. Otherwise the seeds come from torch's global generator.
    """
    data = model.data
    clip_inputs = [_get_control_inputs(model, episode, clip_start) for episode, clip_start in clips]
    frames = np.stack([episode.frames[get_clip_frame_indices(np.array([start]), data)[0]] for episode, start in clips])
    tracks = {FRAMES: frames}
    for name, part in model.controls.parts.items():
        tracks[name] = np.stack([part.compute_track(*inputs[name]) for inputs in clip_inputs])
    text = encode_prompts(model, [model.get_prompt(episode.instruction) for episode, _ in clips])
    if for_evaluation:
        ids = [zlib.crc32(clip_frames.tobytes()) for clip_frames in frames]
    else:
        ids = torch.randint(2**62, (len(clips),)).tolist()
    batch = encode_clips(model, tracks, text, ids)
    if model.head:
        seeds = [] if for_evaluation else [[clip_id] for clip_id in ids]
        future_frames = list(frames[:, -data.future :])
        batch = batch._replace(head=build_head_batch(model.controls, clip_inputs, future_frames, seeds, model.device))
    if not for_evaluation:
        return batch
    return batch._replace(truth=[_get_ground_truth(model, episode, clip_start) for episode, clip_start in clips])


def _get_control_inputs(model: WorldModel, episode: Episode, clip_start: int) -> dict[str, ControlInputs]:
    """Validate one clip, and return the inputs of each control part."""
    data = model.data
    frames = episode.frames
    if frames.dtype != np.uint8 or frames.shape[1:] != (*data.size, 3):
        raise InputError(f"The frames are {frames.dtype} {frames.shape}. Each must be uint8 {(*data.size, 3)}.")
    if not 0 <= clip_start <= len(frames) - data.clip_length:
        raise InputError(
            f"A clip of {data.clip_length} frames cannot start at index {clip_start} of {len(frames)} frames."
        )
    check_joints(model, episode.joints, len(frames))
    frame_indices = get_clip_frame_indices(np.array([clip_start]), data)[0]
    history = slice(clip_start, clip_start + data.history)
    recorded_camera = episode.camera.rows(frame_indices) if episode.camera else None
    context_frames = frames[frame_indices[: -data.future]]
    inputs = {}
    for name, control in model.controls.parts.items():
        camera = control.resolve_camera(frames[history], episode.joints[history], recorded_camera)
        inputs[name] = ControlInputs(episode.joints[frame_indices], camera, context_frames)
    return inputs


def _get_ground_truth(model: WorldModel, episode: Episode, clip_start: int) -> GroundTruth:
    history = slice(clip_start, clip_start + model.data.history)
    truth = build_ground_truth(episode.frames, episode.joints, episode.camera, history, model.data.future)
    return truth._replace(has_other_actions=False)
