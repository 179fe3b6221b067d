"""The titles and the order of metrics, and their division into tables that fit a page."""

import math
from collections.abc import Sequence
from itertools import batched

from ioi_lightning.evaluation.columns import ROLLOUT_PREFIX

_STANDARD_METRICS = ("psnr", "ssim", "lpips", "fvd_i3d", "kvd_i3d", "fvd_dinov2", "kvd_dinov2", "action_gain")
_STANDARD_TITLES = {
    "psnr": "PSNR",
    "ssim": "SSIM",
    "lpips": "LPIPS",
    "fvd_i3d": "FVD",
    "fvd_dinov2": "FVD-DINOv2",
    "fvd_vjepa2": "FVD-V-JEPA 2",
    "kvd_i3d": "KVD",
    "kvd_dinov2": "KVD-DINOv2",
    "kvd_vjepa2": "KVD-V-JEPA 2",
    "action_gain": "Action gain",
    "strred": "ST-RRED",
}
_MOTION_TITLES = {
    "psnr_robot": "Robot PSNR",
    "psnr_scene": "Scene PSNR",
    "psnr_moving": "Moving PSNR",
    "psnr_objects": "Object PSNR",
    "object_iou": "Object IoU",
    "track_error": "Track error",
    "track_error_robot": "Robot track error",
    "track_error_scene": "Scene track error",
}
_MAX_METRICS_PER_TABLE = 8


def get_metric_title(metric: str) -> str:
    """Return the conventional spelling of ``metric``, or else its name."""
    titles = _STANDARD_TITLES | _MOTION_TITLES
    if title := titles.get(metric.removeprefix(ROLLOUT_PREFIX)):
        return f"Rollout {title}" if metric.startswith(ROLLOUT_PREFIX) else title
    return metric


def sort_metrics(metrics: Sequence[str]) -> list[str]:
    """Return the distinct ``metrics``, with the standard ones first and the others in their given order."""
    standard_metrics = [name for name in _STANDARD_METRICS if name in metrics]
    return list(dict.fromkeys([*standard_metrics, *metrics]))


def split_evenly[Item](items: Sequence[Item], max_size: int) -> list[Sequence[Item]]:
    """Split ``items`` into the fewest batches of at most ``max_size``, with similar sizes."""
    if not items:
        return []
    batch_count = math.ceil(len(items) / max_size)
    return list(batched(items, math.ceil(len(items) / batch_count), strict=False))


def group_metrics(metrics: Sequence[str], rollout_metrics: Sequence[str]) -> dict[str, Sequence[str]]:
    """Divide ``metrics`` into tables, by the suffix of each table's title. The first table has the first metric.

    The ``rollout_metrics`` among them are always separate. The metrics of the robot and the scene are separate only if
    one table would be too wide.
    """
    clip_metrics = [metric for metric in metrics if metric not in rollout_metrics]
    topics = {"": clip_metrics}
    if len(clip_metrics) > _MAX_METRICS_PER_TABLE:
        motion_metrics = [metric for metric in _MOTION_TITLES if metric in clip_metrics[1:]]
        topics[""] = [metric for metric in clip_metrics if metric not in motion_metrics]
        topics[", robot and scene"] = motion_metrics
    topics[", rollouts"] = list(rollout_metrics)
    groups: dict[str, Sequence[str]] = {"": []}
    for suffix, topic_metrics in topics.items():
        for number, batch in enumerate(split_evenly(topic_metrics, _MAX_METRICS_PER_TABLE), 1):
            groups[suffix if number == 1 else f"{suffix}, part {number}"] = batch
    return groups
