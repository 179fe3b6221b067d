"""Scores autoregressive rollouts from the test clips, for ``metrics.rollout_chunks``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import lightning
import numpy as np
import torch

from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.rollout import Rollout
from ioi_lightning.evaluation.accumulator import SplitAccumulator
from ioi_lightning.evaluation.scorer import ClipMetrics, Scorer
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.runtime import progress

type RolloutPredictor = Callable[[Sequence[int], int], np.ndarray]
"""Maps B indices of test clips and a frame count T to the frames (B, T, H, W, 3) uint8 after each clip's history."""


class RolloutScoring(lightning.Callback):
    """Adds the rollout metrics to those of the test epoch. Every rank generates all rollouts, as FSDP requires."""

    def on_test_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        accumulator = pl_module.scores.tallies["test"]
        score_rollouts(accumulator, partial(_generate_rollouts, pl_module, accumulator.data))


def score_rollouts(accumulator: SplitAccumulator, predict: RolloutPredictor) -> None:
    """Score a rollout from each test clip whose episode is long enough, and record it in ``accumulator``."""
    data = accumulator.data
    chunk_count = data.metrics.rollout_chunks
    clip_indices = data.clip_index.list_rollout_clips(chunk_count)
    frame_count = chunk_count * data.clip_index.settings.future
    scorer = accumulator.scorer.select_metrics(lambda plugin: not plugin.needs.several_clips)
    for offset in range(0, len(clip_indices), data.metrics.batch_size):
        progress.report_progress("scoring rollouts", offset, len(clip_indices))
        batch_indices = clip_indices[offset : offset + data.metrics.batch_size]
        for index, frames in zip(batch_indices, predict(batch_indices, frame_count)):
            accumulator.add_rollout_metrics(index, _score_rollout(accumulator, scorer, index, torch.from_numpy(frames)))


def _score_rollout(accumulator: SplitAccumulator, scorer: Scorer, clip_index: int, frames: torch.Tensor) -> ClipMetrics:
    """Return a value for each frame or, for a metric of whole clips, for the rollout up to the end of each chunk."""
    episode, clip_start = accumulator.clip_table[clip_index].tolist()
    chunk_length = accumulator.data.clip_index.settings.future

    def score_prefix(prefix_scorer: Scorer, frame_count: int) -> ClipMetrics:
        truth = accumulator.data.read_ground_truth(episode, clip_start, frame_count)
        return accumulator.score_clip(
            truth._replace(has_other_actions=False), frames[:frame_count], None, prefix_scorer
        )

    metrics = score_prefix(scorer, len(frames))
    scalar_columns = [column for column, values in metrics.items() if values.shape != (len(frames),)]
    scalar_scorer = scorer.select_metrics(lambda plugin: any(column in plugin.columns for column in scalar_columns))
    prefixes = [score_prefix(scalar_scorer, stop) for stop in range(chunk_length, len(frames), chunk_length)]
    prefixes.append(dict(metrics))
    for column in scalar_columns:
        del metrics[column]
        if all(column in prefix for prefix in prefixes):
            metrics[column] = np.array([prefix[column].mean() for prefix in prefixes])
    return metrics


def _generate_rollouts(
    model: WorldModel, data: ClipDataModule, clip_indices: Sequence[int], frame_count: int
) -> np.ndarray:
    store = data.clip_index.store
    table, first_id = data.clip_index.get_clips("test")
    states = []
    joints = []
    cameras = []
    for index in clip_indices:
        episode, clip_start = table[index].tolist()
        history = slice(clip_start, clip_start + model.data.history)
        future = slice(history.stop, history.stop + frame_count)
        camera = store.read_perturbed_calibration(episode)
        episode_joints = store.read_joints(episode)
        frames = np.array(store.read_frames(episode)[history])
        history_camera = camera.rows(history) if camera else None
        states.append(
            InitialState(frames, episode_joints[history], history_camera, data.prompts[episode], first_id + index)
        )
        joints.append(episode_joints[future])
        cameras.append(camera.rows(future) if camera else None)
    return Rollout(model, states).extend(np.stack(joints), cameras)[FRAMES]
