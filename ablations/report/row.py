"""One row of a table: an arm at one grid point, with all its seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from experiments.reporting.statistics import JackknifeSample
from experiments.runs.directory import RunDirectory
from experiments.runs.records import RunRecord, RunResult


def get_record(run: RunDirectory) -> RunRecord:
    """Return the record of a run that is known to have one."""
    assert run.record is not None
    return run.record


def get_setting(record: RunRecord, key: str) -> Any:
    """Return the value of the dotted ``key`` in the run's config, or None if its release had no such setting."""
    value: Any = record.config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


@dataclass(eq=False)
class Row:
    """The runs of one arm and grid point, and the statistics over their seeds and test clips."""

    arm: str
    variant: str
    axes: dict[str, Any]
    """The values of the axes that affect this arm."""
    runs: dict[int, RunDirectory]
    """The runs by seed, including unfinished ones."""
    clip_masks: dict[str, np.ndarray] = field(default_factory=dict)
    """By metric, a mask (clips,) of the clips on which every arm of the table has a value. All rows omit the rest."""
    _clip_values_cache: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    _sample_cache: dict[str, JackknifeSample] = field(default_factory=dict)

    @property
    def record(self) -> RunRecord:
        """The record of the first run, which need not have finished."""
        return get_record(next(iter(self.runs.values())))

    @property
    def is_reference(self) -> bool:
        """Whether this is a reference row instead of an arm."""
        return self.record.reference

    @cached_property
    def seeds(self) -> list[int]:
        """The finished seeds, in ascending order."""
        return sorted(seed for seed, run in self.runs.items() if run.status == "done")

    @property
    def first_run(self) -> RunDirectory:
        """The run of the lowest finished seed."""
        return self.runs[self.seeds[0]]

    @property
    def results(self) -> list[RunResult]:
        """The results of the finished seeds."""
        return [self.runs[seed].result for seed in self.seeds]

    @property
    def is_trained(self) -> bool:
        """Whether a run has finished and has trainable parameters."""
        return any(result.trainable_params for result in self.results)

    @property
    def train_teraflops(self) -> float | None:
        """The mean training compute of a run, or None if it was not counted."""
        flops = [result.train_flops for result in self.results if result.train_flops is not None]
        return float(np.mean(flops)) / 1e12 if flops else None

    @property
    def notes(self) -> list[str]:
        """The distinct notes from planning and from evaluating the runs."""
        notes = [note for run in self.runs.values() for note in get_record(run).notes]
        notes += [note for result in self.results for note in result.notes]
        return list(dict.fromkeys(notes))

    def has_metric(self, metric: str) -> bool:
        """Return whether every finished seed has a finite result for ``metric``."""
        values = [result.metrics.get(metric, math.nan) for result in self.results]
        return bool(values) and all(map(math.isfinite, values))

    def has_failed(self, metric: str) -> bool:
        """Return whether ``metric`` gave NaN or infinity in any finished seed."""
        return not all(math.isfinite(result.metrics.get(metric, 0)) for result in self.results)

    def is_per_clip(self, metric: str) -> bool:
        """Return whether the row has ``metric`` as a mean over clips, unlike a distribution distance such as FVD."""
        return self.has_metric(metric) and metric not in self.first_run.result.jackknife

    def get_shared_seeds(self, other: Row) -> list[int]:
        """Return the seeds that have finished in both rows."""
        return sorted(set(self.seeds) & set(other.seeds))

    def get_applicable_clips(self, metric: str) -> np.ndarray:
        """Return a mask (seeds, clips) of the values of ``metric`` that are not None."""
        return np.array([[value is not None for value in self.runs[seed].clips.metrics[metric]] for seed in self.seeds])

    def get_clip_values(self, metric: str, seed: int) -> np.ndarray:
        """Return each clip's mean over its frames, (clips,). Inapplicable and masked clips are NaN."""
        if (seed, metric) not in self._clip_values_cache:
            values = self.runs[seed].clips.metrics[metric]
            means = [sum(value) / len(value) if isinstance(value, list) else value for value in values]
            self._clip_values_cache[seed, metric] = np.array(means, float)
        return np.where(self.clip_masks.get(metric, True), self._clip_values_cache[seed, metric], np.nan)

    def get_frame_values(self, metric: str) -> np.ndarray | None:
        """Return (seeds, clips, frames), or None if ``metric`` has no per-frame values. Masked clips are NaN."""
        if not self.is_per_clip(metric):
            return None
        seed_values = [self.runs[seed].clips.metrics[metric] for seed in self.seeds]
        applicable_values = [value for values in seed_values for value in values if value is not None]
        frame_counts = {len(value) if isinstance(value, list) else 1 for value in applicable_values}
        if len(frame_counts) != 1 or frame_counts == {1}:
            return None
        nan_frames = [np.nan] * frame_counts.pop()
        frame_values = np.array([[value or nan_frames for value in values] for values in seed_values], float)
        if metric in self.clip_masks:
            frame_values[:, ~self.clip_masks[metric]] = np.nan
        return frame_values

    def get_sample(self, metric: str) -> JackknifeSample:
        """Return the jackknife sample of ``metric`` over all finished seeds and all clips."""
        if metric not in self._sample_cache:
            if self.is_per_clip(metric):
                self._sample_cache[metric] = self.compute_subset_sample(metric, clip_mask=True)
            else:
                self._sample_cache[metric] = self._get_distance_sample(metric, self.seeds)
        return self._sample_cache[metric]

    def compute_subset_sample(self, metric: str, clip_mask: np.ndarray | bool) -> JackknifeSample:
        """Return the jackknife sample of a per-clip ``metric`` over the clips in ``clip_mask`` (clips,)."""
        values = np.where(clip_mask, self._stack_clip_values(metric, self.seeds), np.nan)
        return JackknifeSample.from_clips(values, self.first_run.clips.group)

    def compute_difference(self, other: Row, metric: str) -> JackknifeSample | None:
        """Return this row minus ``other``, paired by seed and clip, or None if they share no seed or no clip."""
        seeds = self.get_shared_seeds(other)
        if not (seeds and self.has_metric(metric) and other.has_metric(metric)):
            return None
        if not self.is_per_clip(metric):
            return self._get_distance_sample(metric, seeds).subtract(other._get_distance_sample(metric, seeds))
        differences = self._stack_clip_values(metric, seeds) - other._stack_clip_values(metric, seeds)
        sample = JackknifeSample.from_clips(differences, self.first_run.clips.group)
        return sample if np.isfinite(sample.mean) else None

    def compute_frame_differences(self, other: Row, metric: str) -> list[JackknifeSample]:
        """Return this row minus ``other`` at each frame, paired by seed and clip. It is empty if they do not pair."""
        seeds = self.get_shared_seeds(other)
        values = self.get_frame_values(metric)
        other_values = other.get_frame_values(metric)
        if not seeds or values is None or other_values is None or values.shape[1:] != other_values.shape[1:]:
            return []
        return self.compute_frame_samples(
            values[np.isin(self.seeds, seeds)] - other_values[np.isin(other.seeds, seeds)]
        )

    def compute_frame_samples(self, values: np.ndarray) -> list[JackknifeSample]:
        """Return the jackknife sample of each frame of ``values`` (seeds, clips, frames)."""
        return [JackknifeSample.from_clips(frame, self.first_run.clips.group) for frame in np.moveaxis(values, 2, 0)]

    def _stack_clip_values(self, metric: str, seeds: Sequence[int]) -> np.ndarray:
        return np.stack([self.get_clip_values(metric, seed) for seed in seeds])

    def _get_distance_sample(self, metric: str, seeds: Sequence[int]) -> JackknifeSample:
        """Return the sample of a distribution distance, whose jackknife replicates are stored in the results."""
        results = [self.runs[seed].result for seed in seeds]
        estimates = np.array([result.metrics[metric] for result in results])
        return JackknifeSample(estimates, np.array([result.jackknife[metric] for result in results]))
