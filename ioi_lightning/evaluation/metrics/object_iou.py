"""Mask IoU at the last frame, for the simulator's objects that move in the true clip.

Generated video has no labels, so each object is segmented by its color, in both the prediction and the truth.
"""

import math

import torch
from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup

BETTER = "higher"
DIGITS = 2
NEEDS = Needs(whole_clip=True, episode=True)

_MIN_VISIBLE_PIXELS = 4
_MIN_HUE_COSINE = math.cos(math.radians(30))


def _compute_chroma(rgb: Tensor) -> Tensor:
    return rgb - rgb.mean(-1, keepdim=True)


def _segment_by_color(frame: Tensor, color: Tensor) -> Tensor:
    """Return the mask (H, W) of pixels within 30 degrees of the hue of ``color``, with over half its chroma."""
    pixels = _compute_chroma(frame)
    target = _compute_chroma(color)
    projection = pixels @ target / target.norm()
    return (projection > target.norm() / 2) & (projection > _MIN_HUE_COSINE * pixels.norm(dim=-1))


def build(setup: Setup) -> Metric:
    """Return the function that computes the mean IoU over a clip's moving objects that are visible at its end."""

    def score(pair: Pair) -> dict[str, Tensor]:
        if pair.labels is None or pair.moved is None:
            return {}
        ious = []
        for label in pair.moved.nonzero().flatten():
            label_mask = pair.labels[-1] == label
            if label_mask.sum() < _MIN_VISIBLE_PIXELS:
                continue
            color = pair.truth[-1][label_mask].mean(0)
            true_mask = _segment_by_color(pair.truth[-1], color)
            predicted_mask = _segment_by_color(pair.prediction[-1], color)
            intersection = (true_mask & predicted_mask).sum()
            union = (true_mask | predicted_mask).sum()
            ious.append(intersection / union.clamp(min=1))
        return {"object_iou": torch.stack(ious).mean()} if ious else {}

    return score
