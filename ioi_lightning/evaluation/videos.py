"""Scores video files, or directories of them, with the same metrics as training runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.evaluation.metric import MetricPlugin, Setup, load_metric_plugins, resolve_metric_name
from ioi_lightning.evaluation.scorer import ClipMetrics, Scorer, aggregate_metrics
from ioi_lightning.evaluation.video_pairs import VideoPair, pair_videos
from ioi_lightning.runtime import progress

_DEFAULT_METRICS = ("psnr", "ssim", "lpips")
_DEFAULT_DISTANCE = "fvd_dinov2"
_MAX_CHUNK_PIXELS = 2**20
MAX_CLIP_PIXELS = 2**27
"""The size limit of a video for metrics that need all its frames in memory."""


class VideoScores(NamedTuple):
    """The result of ``score_videos``."""

    values: dict[str, float]
    """By column: a mean over frames and then over videos, or a distance between the two sets of videos."""
    video_count: int
    frame_count: int
    """The number of scored frames, over all videos."""
    notes: list[str]
    """Skipped files, and assumptions about frame rates."""


def score_videos(
    reference: str | Path,
    prediction: str | Path,
    metrics: Sequence[str] = (),
    skip: int = 0,
    i3d_weights: str | None = None,
) -> VideoScores:
    """Score predicted videos against reference videos with the same names.

    Args:
        reference: A video file, a .npy file, a directory of frames, or a directory of any of those.
        prediction: The predicted videos, in any of the same forms.
        metrics: Metric names or paths of Python files. Defaults to psnr, ssim and lpips, plus fvd_dinov2 for several
            videos.
        skip: The number of frames to skip at the start of each video, such as the context frames.
        i3d_weights: The path of the I3D TorchScript file for fvd_i3d, or None to download it.
    """
    if skip < 0:
        raise InputError(f"--skip must be 0 or more, not {skip}.")
    notes: list[str] = []
    pairs = pair_videos(Path(reference).expanduser(), Path(prediction).expanduser(), notes)
    if not metrics:
        metrics = [*_DEFAULT_METRICS, _DEFAULT_DISTANCE] if len(pairs) > 1 else _DEFAULT_METRICS
    names = list(dict.fromkeys(map(resolve_metric_name, metrics)))
    plugins = load_metric_plugins(names)
    _check_needs(plugins, len(pairs))
    for pair in pairs:
        _check_pair(plugins, pair, skip)

    whole_clip_names = [name for name, plugin in zip(names, plugins) if _needs_whole_clip(plugin)]
    setup = Setup("cuda" if torch.cuda.is_available() else "cpu", i3d_weights)
    frame_scorer = Scorer([name for name in names if name not in whole_clip_names], setup)
    clip_scorer = Scorer(whole_clip_names, setup)
    clip_metrics = []
    for pair in progress.track_progress(pairs, "scoring videos", len(pairs)):
        values = _score_in_chunks(frame_scorer, pair, skip) if frame_scorer.plugins else {}
        if clip_scorer.plugins:
            (clip,) = _read_chunks(pair, skip, MAX_CLIP_PIXELS)
            values |= clip_scorer(*clip)
        clip_metrics.append(values)
    frame_count = sum(pair.frame_count - skip for pair in pairs)
    return VideoScores(aggregate_metrics(clip_metrics), len(pairs), frame_count, notes)


def _needs_whole_clip(plugin: MetricPlugin) -> bool:
    return plugin.needs.whole_clip or plugin.needs.several_clips or plugin.needs.frames > 1


def _check_needs(plugins: list[MetricPlugin], video_count: int) -> None:
    for plugin in plugins:
        if plugin.needs.episode or plugin.needs.camera or plugin.needs.other_controls:
            raise InputError(f"{plugin.name} needs a model and its data. Omit it.")
        if plugin.needs.several_clips and video_count < 2:
            raise InputError(f"{plugin.name} needs at least two videos. Omit it.")


def _check_pair(plugins: list[MetricPlugin], pair: VideoPair, skip: int) -> None:
    """Validate ``pair`` from its first frame, so that an invalid video is reported before any scoring."""
    frame_count = pair.frame_count - skip
    if frame_count < 1:
        raise InputError(f"{pair.truth.path} has no frames after the first {skip}. Lower --skip.")
    first_frame, _ = next(pair.read_frames(skip))
    height, width = first_frame.shape[:2]
    for plugin in plugins:
        plugin.check_clip_shape(frame_count, (height, width))
    whole_clip_names = [plugin.name for plugin in plugins if _needs_whole_clip(plugin)]
    max_frame_count = MAX_CLIP_PIXELS // (height * width)
    if whole_clip_names and frame_count > max_frame_count:
        raise InputError(
            f"{pair.truth.path} exceeds the limit of {max_frame_count} frames of its size for "
            f"{format_list(whole_clip_names)}. Use --metrics {','.join(_DEFAULT_METRICS)}."
        )


def _read_chunks(pair: VideoPair, skip: int, max_pixels: int) -> Iterator[torch.Tensor]:
    """Yield the truth and the prediction stacked as (2, T, H, W, 3), with T H W <= ``max_pixels`` or T = 1."""
    frame_pairs = pair.read_frames(skip)
    for first_pair in frame_pairs:
        height, width = first_pair[0].shape[:2]
        chunk_length = max(1, max_pixels // (height * width))
        yield torch.from_numpy(np.stack([first_pair, *islice(frame_pairs, chunk_length - 1)], 1))


def _score_in_chunks(scorer: Scorer, pair: VideoPair, skip: int) -> ClipMetrics:
    # Python floats, because a small tensor retained from each chunk fragments the heap by gigabytes.
    frame_values: dict[str, list[float]] = defaultdict(list)
    for truth, prediction in _read_chunks(pair, skip, _MAX_CHUNK_PIXELS):
        is_partial = len(truth) < pair.frame_count - skip
        for column, values in scorer(truth, prediction).items():
            if is_partial and values.size != len(truth):
                raise InputError(
                    f"The metric {column} does not return one value per frame, so it cannot score a video in chunks. "
                    "Add NEEDS = Needs(whole_clip=True) to its file."
                )
            frame_values[column] += values.ravel().tolist()
    return {column: np.array(values) for column, values in frame_values.items()}
