"""Scores clips with a set of metrics, and aggregates the results. All evaluation goes through this module."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioi_lightning.errors import InputError
from ioi_lightning.evaluation.columns import MetricColumn
from ioi_lightning.evaluation.distances import collect_feature_sets
from ioi_lightning.evaluation.metric import MetricPlugin, Pair, Setup, load_metric_plugins

ClipMetrics = dict[str, np.ndarray]
"""One clip's metric values and features, by column."""

_VIDEO_FIELDS = ("truth", "prediction", "with_other_controls", "history")


@contextmanager
def _use_full_precision(device: str) -> Iterator[None]:
    """Disable gradients, TF32 and autocast. Lightning validates under autocast, where equal frames have SSIM 0.54."""
    with (
        torch.no_grad(),
        torch.autocast(torch.device(device).type, enabled=False),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield


class Scorer:
    """Builds the metrics ``names``, which are bundled names or file paths, and applies them to one clip at a time."""

    def __init__(self, names: Sequence[str], setup: Setup) -> None:
        self.device = setup.device
        self.plugins = load_metric_plugins(names)
        with torch.random.fork_rng([]), torch.inference_mode(False):
            self._metrics = [plugin.build(setup) for plugin in self.plugins]

    @property
    def columns(self) -> dict[str, MetricColumn]:
        """The columns of all metrics, by name."""
        return {name: column for plugin in self.plugins for name, column in plugin.columns.items()}

    def select_metrics(self, predicate: Callable[[MetricPlugin], bool]) -> Scorer:
        """Return a scorer that shares the metrics whose plug-ins satisfy ``predicate``."""
        selected = copy.copy(self)
        selected.plugins = [plugin for plugin in self.plugins if predicate(plugin)]
        selected._metrics = [metric for plugin, metric in zip(self.plugins, self._metrics) if predicate(plugin)]
        return selected

    def __call__(
        self, truth: Tensor, prediction: Tensor, *args: Any, has_other_actions: bool = True, **kwargs: Any
    ) -> ClipMetrics:
        """Score one clip, given the fields of its ``Pair`` with the frames as uint8 (T, H, W, 3).

        If ``has_other_actions`` is false, the metrics with ``Needs.other_controls`` do not apply and are skipped.
        """
        if truth.shape != prediction.shape or not truth.dtype == prediction.dtype == torch.uint8:
            raise ValueError(
                f"truth and prediction must be uint8 with equal shapes, but are {truth.dtype} {truth.shape} and "
                f"{prediction.dtype} {prediction.shape}."
            )
        pair = _prepare_pair(Pair(truth, prediction, *args, **kwargs), self.device)
        clip_metrics = {}
        with _use_full_precision(self.device):
            for plugin, metric in zip(self.plugins, self._metrics):
                if plugin.needs.other_controls and not has_other_actions:
                    continue
                for column, value in plugin.map_to_columns(metric(pair)).items():
                    clip_metrics[column] = _convert_metric_value(column, value)
        return clip_metrics


def _prepare_pair(pair: Pair, device: str) -> Pair:
    """Move the tensors to ``device``, and scale the frames from uint8 to [0, 1]."""
    tensors: dict[str, Any] = {}
    for name, value in pair._asdict().items():
        if isinstance(value, Tensor):
            tensor = value.to(device)
            tensors[name] = tensor.contiguous() / 255 if name in _VIDEO_FIELDS else tensor
    return pair._replace(**tensors)


def _convert_metric_value(column: str, value: Any) -> np.ndarray:
    array = value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    if array.ndim > 1 or not array.size or array.dtype.kind not in "fiub":
        raise InputError(
            f"The metric {column} returned {array.dtype} {array.shape}. Return a number, or one for each frame."
        )
    return array if array.dtype.kind == "f" else array.astype(float)


def _compute_mean(clip_values: Sequence[np.ndarray]) -> float:
    if not all(np.isfinite(values).all() for values in clip_values):
        return math.nan
    return float(np.mean([values.mean(dtype=float) for values in clip_values]))


def aggregate_metrics(clip_metrics: Sequence[ClipMetrics], episodes: Sequence[str] = ()) -> dict[str, float]:
    """Return each column's mean over frames and then over clips, and each distance over all clips.

    A metric with any NaN or infinite value has failed, and its result is NaN, so that no search or callback ranks it.

    Args:
        episodes: The episode of each clip, for kernel distances. By default, each clip is a separate episode.
    """
    columns = dict.fromkeys(key for values in clip_metrics for key in values if "/" not in key)
    results = {}
    for column in columns:
        results[column] = _compute_mean([values[column] for values in clip_metrics if column in values])
    for column, feature_sets in collect_feature_sets(clip_metrics, episodes).items():
        if feature_sets.has_enough_samples:
            results[column] = feature_sets.compute_distance()
    return results
