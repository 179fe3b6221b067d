"""Generates a rollout one chunk at a time, and scores each chunk against the ground truth."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from experiments.rollouts.trajectories import Trajectory
from ioi_lightning.env.rollout import Rollout, Tracks
from ioi_lightning.evaluation.metric import Pair, Setup
from ioi_lightning.evaluation.metrics import psnr
from ioi_lightning.models.world_model import WorldModel

# The prediction methods, as named in errors.csv.
_AUTOREGRESSIVE = "rollout"
_TEACHER_FORCED = "restarted"
_COPY_LAST_FRAME = "held"


class GeneratedChunk(NamedTuple):
    """The frames and the scores of one chunk."""

    videos: dict[str, np.ndarray]
    """(n, H, W, 3) by name: ``truth`` if it is available, ``prediction``, and each video control."""
    scores: dict[str, dict[str, float]]
    """By prediction method and then by metric. Empty if the chunk is not scored."""


def generate_chunks(model: WorldModel, trajectory: Trajectory) -> Iterator[GeneratedChunk]:
    """Yield the history frames as an unscored chunk, and then each predicted chunk of ``trajectory``."""
    rollout = Rollout(model, [trajectory.initial_state])
    teacher_forced_rollout = rollout.fork()
    compute_psnr = psnr.build(Setup())
    history_frames = trajectory.initial_state.frames

    yield GeneratedChunk(_collect_videos(model, rollout.history, history_frames if trajectory.frames else None), {})
    for start in range(0, len(trajectory.joints), model.data.future):
        frame_slice = slice(start, start + model.data.future)
        joints = trajectory.joints[None, frame_slice]
        calibrations = [trajectory.calibration.rows(frame_slice)] if trajectory.calibration else []
        tracks = rollout.extend(joints, calibrations)
        true_frames = np.stack(list(islice(trajectory.frames, joints.shape[1]))) if trajectory.frames else None
        scores = {}
        if true_frames is not None and trajectory.is_scored:
            labels = None if trajectory.labels is None else torch.tensor(trajectory.labels[frame_slice])
            predictions = {
                _AUTOREGRESSIVE: tracks["frames"][0],
                _TEACHER_FORCED: teacher_forced_rollout.extend(joints, calibrations, true_frames[None])["frames"][0],
                _COPY_LAST_FRAME: history_frames[-1:].repeat(len(true_frames), 0),
            }
            for method, frames in predictions.items():
                values = compute_psnr(Pair(torch.tensor(true_frames) / 255, torch.tensor(frames) / 255, labels=labels))
                scores[method] = {metric: float(value.mean()) for metric, value in values.items()}
        yield GeneratedChunk(_collect_videos(model, tracks, true_frames), scores)


def _collect_videos(model: WorldModel, tracks: Tracks, true_frames: np.ndarray | None) -> dict[str, np.ndarray]:
    videos = {} if true_frames is None else {"truth": true_frames}
    videos["prediction"] = tracks["frames"][0]
    return videos | {name: tracks[name][0] for name in model.controls.video_names}
