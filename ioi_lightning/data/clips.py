"""Clip arithmetic: start frames, frame indices, clip tables and the evaluation subset."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.splits.manifest import Segment
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.source import EpisodeInfo


class ClipSet(NamedTuple):
    """The clips of one split."""

    table: np.ndarray
    """(clips, 2) episode index and start frame. A clip's start frame is its first history frame."""
    first_id: int = 0
    """The id of the first clip. Evaluation seeds the noise of row ``i`` with ``first_id + i``."""


def get_clip_starts(start: int, stop: int, data: DataSettings) -> range:
    """Return the start frames, ``data.clip_stride`` apart, of the clips that fit in frames [``start``, ``stop``)."""
    return range(start, stop - data.clip_length + 1, data.clip_stride)


def get_clip_frame_indices(clip_starts: np.ndarray, data: DataSettings) -> np.ndarray:
    """Return the frame indices (clips, memory + history + future) of the clips that start at ``clip_starts``.

    Memory is frame 0, then the first history frame of each of the previous ``memory - 1`` chunks, clamped to 0.
    """
    memory_indices = np.maximum(clip_starts[:, None] - data.future * np.arange(data.memory, 0, -1), 0)
    memory_indices[:, :1] = 0
    return np.concatenate([memory_indices, clip_starts[:, None] + np.arange(data.clip_length)], 1)


def build_clip_table(segments: Sequence[Segment], data: DataSettings) -> np.ndarray:
    """Return the episode index and start frame (clips, 2) of every clip in ``segments``, in order."""
    clips = []
    for episode, start, stop in segments:
        clips += [(episode, clip_start) for clip_start in get_clip_starts(start, stop, data)]
    return np.array(clips, int).reshape(-1, 2)


def subsample_clips(table: np.ndarray, max_count: int, episodes: Sequence[EpisodeInfo]) -> np.ndarray:
    """Return a fixed random subset of at most ``max_count`` rows of ``table`` (clips, 2), in their original order.

    The subset is stratified by recording and task, and within each stratum by episode.
    """
    order = np.random.default_rng(0).permutation(len(table))
    order = order[get_round_robin_order(table[order, 0].tolist())]
    strata = [(episodes[episode].recording, episodes[episode].task) for episode in table[order, 0]]
    order = order[get_round_robin_order(strata)]
    return table[np.sort(order[:max_count])]


def get_round_robin_order(groups: Sequence[Hashable]) -> np.ndarray:
    """Return the permutation that takes the first item of every group, then the second of every group, and so on.

    Args:
        groups: The group of each item.
    """
    counts = Counter[Hashable]()
    ranks = []
    for group in groups:
        ranks.append(counts[group])
        counts[group] += 1
    return np.argsort(ranks, kind="stable")


def check_batch_divisibility(batch_size: int, world_size: int, accumulation_steps: int) -> None:
    """Raise ``InputError`` unless the global ``batch_size`` divides into equal micro-batches."""
    micro_batch_count = world_size * accumulation_steps
    if batch_size % micro_batch_count:
        raise InputError(
            f"data.batch_size is {batch_size}, which cannot be divided evenly among {world_size} device(s) and "
            f"{accumulation_steps} accumulation step(s). Use a multiple of {micro_batch_count}."
        )
