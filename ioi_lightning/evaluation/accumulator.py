"""Accumulates per-clip metrics over one validation or test epoch."""

import itertools
from typing import Any

import numpy as np
import torch.distributed
from torch import Tensor

from ioi_lightning.batch import Batch, GroundTruth, Prediction
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.evaluation.columns import ROLLOUT_PREFIX, MetricColumn
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.preview_clips import select_preview_indices
from ioi_lightning.evaluation.scorer import ClipMetrics, Scorer, aggregate_metrics
from ioi_lightning.media.visualization import plot_signals
from ioi_lightning.runtime import progress


class MetricAccumulator:
    """Collects each clip's loss and metric values from any loader of batches."""

    def __init__(self, scorer: Scorer, rig: Rig, rank: int = 0, world_size: int = 1) -> None:
        self.scorer = scorer
        self.losses: dict[int, float] = {}
        self._rig = rig
        self._index_counter = itertools.count(rank, world_size)
        self._clip_metrics: dict[int, ClipMetrics] = {}
        self._preview_frames: dict[int, Tensor] = {}

    def _assign_indices(self, batch: Batch) -> list[int]:
        """Return an index for each clip that is unique across batches and ranks."""
        return [next(self._index_counter) for _ in batch.ids]

    def add(self, batch: Batch, prediction: Prediction) -> None:
        """Record the losses and, if ``batch.truth`` is set, the metrics of the future frames."""
        clip_indices = self._assign_indices(batch)
        if prediction.loss is not None:
            self.losses.update(zip(clip_indices, prediction.loss.tolist()))
        swapped_frames = prediction.with_other_controls
        for batch_index, truth in enumerate(batch.truth or ()):
            other_frames = None if swapped_frames is None else swapped_frames[batch_index]
            clip_metrics = self.score_clip(truth, prediction.frames[batch_index], other_frames)
            self._clip_metrics[clip_indices[batch_index]] = clip_metrics

    def score_clip(
        self, truth: GroundTruth, frames: Tensor, other_frames: Tensor | None = None, scorer: Scorer | None = None
    ) -> ClipMetrics:
        """Return the metrics of the predicted future ``frames`` (T, H, W, 3) uint8, without recording them."""
        history, future = truth.frames.tensor_split([len(truth.frames) - len(frames)])
        return (scorer or self.scorer)(
            future,
            frames,
            with_other_controls=other_frames,
            labels=truth.labels,
            moved=truth.moved_label_mask,
            joints=truth.joints,
            camera=truth.camera,
            rig=self._rig,
            history=history,
            history_joints=truth.history_joints,
            history_camera=truth.history_camera,
            history_labels=truth.history_labels,
            has_other_actions=truth.has_other_actions,
        )

    def gather(self) -> None:
        """All-gather the accumulated clips, so that every rank has those of all ranks."""
        rank_states: list[Any] = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(rank_states, (self._clip_metrics, self._preview_frames, self.losses))
        for clip_metrics, preview_frames, losses in rank_states:
            self._clip_metrics |= clip_metrics
            self._preview_frames |= preview_frames
            self.losses |= losses

    @property
    def values(self) -> list[ClipMetrics]:
        """The metrics of each clip, in clip order."""
        return [self._clip_metrics[index] for index in sorted(self._clip_metrics)]

    def compute(self) -> dict[str, float]:
        """Return each metric over all clips, or an empty dictionary if no batch had ground truth."""
        return aggregate_metrics(self.values) if self._clip_metrics else {}


class SplitAccumulator(MetricAccumulator):
    """Accumulates over a split of the DataModule, whose episodes are known, and stores frames for previews."""

    def __init__(self, data: ClipDataModule, split: SplitName, device: str = "cpu") -> None:
        self.data = data
        self.clip_table, self._first_clip_id = data.clip_index.get_clips(split)
        settings = data.clip_index.settings
        height, width = settings.size
        pixel_count = len(self.clip_table) * settings.future * height * width
        setup = Setup(device, data.metrics.i3d_weights, cache_true_features=True, pixel_count=pixel_count)
        super().__init__(Scorer(getattr(data.metrics, split), setup), data.controls.rig)
        self._preview_indices = select_preview_indices(len(self.clip_table))

    def _assign_indices(self, batch: Batch) -> list[int]:
        return [clip_id - self._first_clip_id for clip_id in batch.ids]

    def add(self, batch: Batch, prediction: Prediction) -> None:
        """Record the batch's metrics and the predicted frames of its preview clips, and report progress."""
        super().add(batch, prediction)
        for index, frames in zip(self._assign_indices(batch), prediction.frames):
            if batch.truth and index in self._preview_indices:
                self._preview_frames[index] = frames.cpu().clone()
        progress.report_progress("scoring", len(self._clip_metrics), len(self.clip_table))

    def add_rollout_metrics(self, clip_index: int, metrics: ClipMetrics) -> None:
        """Record the ``metrics`` of a rollout that starts at an evaluated clip."""
        self._clip_metrics[clip_index] |= {ROLLOUT_PREFIX + column: values for column, values in metrics.items()}

    @property
    def columns(self) -> dict[str, MetricColumn]:
        """The columns that the metrics may fill, for clips and for rollouts."""
        columns = self.scorer.columns
        for name, column in self.scorer.columns.items():
            meaning = f"{name} over an autoregressive rollout of {self.data.metrics.rollout_chunks} chunks."
            columns[ROLLOUT_PREFIX + name] = column.replace(meaning=meaning)
        return columns

    def compute(self) -> dict[str, float]:
        """Return each metric over all clips. Kernel distances treat duplicate episodes as one episode."""
        duplicate_groups = self.data.clip_index.duplicate_groups
        clip_groups = [duplicate_groups[self.clip_table[index, 0]] for index in sorted(self._clip_metrics)]
        return aggregate_metrics(self.values, clip_groups)

    @property
    def has_preview_videos(self) -> bool:
        """Whether a preview clip was evaluated. An epoch with a batch limit may end before the first."""
        return bool(self._preview_frames)

    def build_preview_videos(self) -> dict[str, np.ndarray]:
        """Return uint8 videos (clips, T, H, W, 3) of "truth", "prediction", and each control by name.

        The prediction starts with the true context frames. Vector controls are drawn as plots.
        """
        settings = self.data.clip_index.settings
        indices = sorted(self._preview_frames)
        videos = {}
        for name, track in self.data.tracks.items():
            clips = [track.compute_clip(*self.clip_table[index]) for index in indices]
            if name != FRAMES and name not in self.data.controls.video_names:
                clips = [plot_signals(clip, settings.size) for clip in clips]
            videos[name] = np.stack(clips)
        truth = videos.pop(FRAMES)
        future = np.stack([self._preview_frames[index].numpy() for index in indices])
        prediction = np.concatenate([truth[:, : settings.history], future], 1)
        return {"truth": truth, "prediction": prediction, **videos}
