"""Iterable datasets that order clips into batches.

They shard the clips across ranks themselves, so the Trainer must not add a ``DistributedSampler``, and does not for an
``IterableDataset``.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Protocol

import lightning
import numpy as np
import torch.distributed
from torch.utils.data import IterableDataset

from ioi_lightning.batch import Batch
from ioi_lightning.conditioner import Episode
from ioi_lightning.config.settings import MetricSettings
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.clips import check_batch_divisibility
from ioi_lightning.data.contact_sampling import get_epoch_clip_indices
from ioi_lightning.data.splits.manifest import SplitName

# Both warnings concern worker processes, which are not used: a batch is a few reads of cached latents.
warnings.filterwarnings("ignore", "Your `IterableDataset` has `__len__` defined")
warnings.filterwarnings("ignore", ".*does not have many workers")


class BatchProvider(Protocol):
    """The part of ``ClipDataModule`` that these datasets and their consumers use."""

    clip_index: ClipIndex
    seed: int
    batch_size: int
    metrics: MetricSettings
    trainer: lightning.Trainer | None

    def get_batch(self, split: SplitName, clip_indices: np.ndarray, ids: Sequence[int]) -> Batch: ...

    def iter_training_episodes(self) -> Iterator[Episode]: ...

    def get_evaluation_batch(self, split: SplitName, clip_indices: np.ndarray) -> Batch: ...


def _get_rank_and_world_size() -> tuple[int, int]:
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


class TrainingBatches(IterableDataset[Batch]):
    """Yields one epoch at a time from an infinite clip order that depends only on the seed, so all arms share it.

    During ``fit``, iteration starts at the Trainer's ``global_step``, so a resumed run continues the same order. With
    ``overfit_batches``, each epoch starts at the first batch.
    """

    split: SplitName = "train"

    def __init__(self, data: BatchProvider) -> None:
        self.data = data
        epoch_indices = get_epoch_clip_indices(data.clip_index)

        # A batch may straddle two epochs.
        @lru_cache(2)
        def shuffle_epoch(epoch: int) -> np.ndarray:
            return np.random.default_rng([data.seed, epoch]).permutation(epoch_indices)

        self._shuffle_epoch = shuffle_epoch
        self._epoch_size = len(epoch_indices)
        self._next_micro_batch = 0

    @property
    def _accumulation_steps(self) -> int:
        return self.data.trainer.accumulate_grad_batches if self.data.trainer else 1

    def __len__(self) -> int:
        return math.ceil(self._epoch_size / self.data.batch_size) * self._accumulation_steps

    def __iter__(self) -> Iterator[Batch]:
        rank, world_size = _get_rank_and_world_size()
        check_batch_divisibility(self.data.batch_size, world_size, self._accumulation_steps)
        trainer = self.data.trainer
        if trainer and trainer.state.fn == "fit":
            is_overfitting = trainer.overfit_batches  # type: ignore[attr-defined]
            self._next_micro_batch = 0 if is_overfitting else trainer.global_step * self._accumulation_steps
        for _ in range(len(self)):
            micro_batch_index = self._next_micro_batch
            self._next_micro_batch += 1
            yield self.get_batch(micro_batch_index, rank, world_size)

    def get_batch(self, micro_batch_index: int, rank: int = 0, world_size: int = 1) -> Batch:
        """Return one rank's micro-batch. An optimizer step has the same clips for any world size and accumulation."""
        micro_batch_size = self.data.batch_size // (world_size * self._accumulation_steps)
        first_id = (micro_batch_index * world_size + rank) * micro_batch_size
        ids = range(first_id, first_id + micro_batch_size)
        clip_indices = []
        for clip_id in ids:
            epoch, offset = divmod(clip_id, self._epoch_size)
            clip_indices.append(self._shuffle_epoch(epoch)[offset])
        return self.data.get_batch("train", np.array(clip_indices), ids)


class EvaluationBatches(IterableDataset[Batch]):
    """Yields the clips of ``split`` in order. Ranks get whole batches, so results do not depend on the world size."""

    def __init__(self, data: BatchProvider, split: SplitName) -> None:
        self.data = data
        self.split = split
        clip_count = len(data.clip_index.get_clips(split).table)
        batch_size = data.metrics.batch_size
        self._batch_indices = np.split(np.arange(clip_count), range(batch_size, clip_count, batch_size))

    def __len__(self) -> int:
        _, world_size = _get_rank_and_world_size()
        return math.ceil(len(self._batch_indices) / world_size)

    def __iter__(self) -> Iterator[Batch]:
        rank, world_size = _get_rank_and_world_size()
        batch_count = len(self._batch_indices)
        for index in range(rank, len(self) * world_size, world_size):
            batch = self.data.get_evaluation_batch(self.split, self._batch_indices[index % batch_count])
            # Every rank must run the same number of steps. Padding batches have no ground truth, so metrics skip them.
            yield batch if index < batch_count else batch._replace(truth=None)
