"""Scores the reference rows, which predict without a trained model."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from experiments.config import hardware
from experiments.config.plan import WARP_ROW, Plan
from experiments.runs.rollout_scoring import score_rollouts
from experiments.runs.scoring import write_result
from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.batch import Batch, Prediction
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.samplers import EvaluationBatches
from ioi_lightning.data.tracks import FRAMES, ClipLocation
from ioi_lightning.evaluation.accumulator import SplitAccumulator
from ioi_lightning.storage.exports import TrainingCost

type ClipPredictor = Callable[[ClipLocation, int], np.ndarray]
"""Maps a clip and a frame count T to the frames (T, H, W, 3) uint8 after its history."""


def score_reference(plan: Plan, backbone: BackboneSource, data: ClipDataModule, output_directory: Path) -> None:
    """Score a reference row on the test split, and write its result.

    ``repeat_last_frame`` is the copy-last-frame baseline, and ``kinematic_warp`` is the control ``warp``. Both predict
    a whole rollout from its real history. ``codec`` decodes the true latents of each chunk.
    """
    device = hardware.resolve_device(plan.config.trainer)
    accumulator = SplitAccumulator(data, "test", device)
    table, first_id = data.clip_index.get_clips("test")
    autoencoder = backbone.load_autoencoder().to(device) if plan.config.scheme == "codec" else None
    predict_clip: ClipPredictor
    if autoencoder:
        predict_clip = partial(_reconstruct_chunks, data, autoencoder, device)
    else:
        predict_clip = partial(_warp_history if plan.config.scheme == WARP_ROW else _repeat_last_frame, data)

    def predict_clips(clip_indices: Sequence[int], frame_count: int) -> np.ndarray:
        return np.stack([predict_clip(tuple(table[index].tolist()), frame_count) for index in clip_indices])

    def predict_batch(batch: Batch) -> Prediction:
        settings = plan.config.data
        if autoencoder:
            latents = batch.latents.to(device)
            return Prediction(autoencoder.decode_future(latents, batch.context_frames.to(device), settings.memory))
        clip_indices = [clip_id - first_id for clip_id in batch.ids]
        frames = torch.from_numpy(predict_clips(clip_indices, settings.future))
        if not batch.other_controls:
            return Prediction(frames)
        pairs = data.pair_with_donors("test", np.array(clip_indices))
        other_clips = [data.tracks["warp"].compute_swapped_clip(*pair)[-settings.future :] for pair in pairs]
        return Prediction(frames, torch.from_numpy(np.stack(other_clips)))

    for batch in EvaluationBatches(data, "test"):
        accumulator.add(batch, predict_batch(batch))
    if data.metrics.rollout_chunks:
        score_rollouts(accumulator, predict_clips)
    write_result(output_directory, accumulator, TrainingCost(), backbone.fingerprint)


def _repeat_last_frame(data: ClipDataModule, clip: ClipLocation, frame_count: int) -> np.ndarray:
    episode, clip_start = clip
    last_index = clip_start + data.clip_index.settings.history - 1
    return np.array(data.clip_index.store.read_frames(episode)[[last_index] * frame_count])


def _warp_history(data: ClipDataModule, clip: ClipLocation, frame_count: int) -> np.ndarray:
    episode, clip_start = clip
    settings = data.clip_index.settings
    context_indices = get_clip_frame_indices(np.array([clip_start]), settings)[0, : -settings.future]
    frame_indices = np.concatenate([context_indices, clip_start + settings.history + np.arange(frame_count)])
    return data.tracks["warp"].compute_values(episode, frame_indices, clip_start)[-frame_count:]


def _reconstruct_chunks(
    data: ClipDataModule, autoencoder: Autoencoder, device: str, clip: ClipLocation, frame_count: int
) -> np.ndarray:
    episode, clip_start = clip
    settings = data.clip_index.settings
    chunk_starts = range(clip_start, clip_start + frame_count, settings.future)
    chunks = torch.from_numpy(data.tracks[FRAMES].compute_clips(episode, chunk_starts)).to(device)
    latents = autoencoder.encode(chunks, settings.memory)
    frames = autoencoder.decode_future(latents, chunks[:, : -settings.future], settings.memory)
    return frames.flatten(0, 1).cpu().numpy()
