"""Peak signal-to-noise ratio of each RGB frame, in dB."""

import math

from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.evaluation.metrics._robot_mask import compute_robot_masks, dilate_mask

BETTER = "higher"
DIGITS = 2
NEEDS = Needs(optional_camera=True)
ALSO = {
    "psnr_robot": "PSNR over the pixels of the robot, in dB.",
    "psnr_scene": "PSNR over the pixels that change outside the robot, such as objects, shadows and cables, in dB.",
    "psnr_objects": "PSNR over the pixels of the objects that move, in dB.",
    "psnr_moving": "PSNR over the pixels that change in the true clip, in dB.",
}

_MAX_PSNR = 100.0
"""The value for identical frames, whose infinite PSNR would dominate any mean."""
_QUANTIZATION_PSNR = 10 * math.log10(12 * 255**2)
"""58.9 dB, the PSNR of 8-bit quantization. It caps small regions, which can match exactly by chance."""
_MOTION_THRESHOLD = 0.1
"""The mean absolute change over a pixel's channels above which it is moving. Sensor noise is well below it."""
_SCENE_THRESHOLD = 0.05
"""The same threshold for the scene, in which shadows and small objects have less contrast than the robot."""
_MIN_SCENE_FRACTION = 1e-3
"""The fraction of a clip's pixels below which the scene counts as static. A few pixels would give a noisy PSNR."""


def compute_psnr(prediction: Tensor, truth: Tensor) -> Tensor:
    """Return the PSNR (N,) in dB between two tensors (N, ...) in [0, 1], capped at 100 dB."""
    from torchmetrics.functional.image import peak_signal_noise_ratio

    values = peak_signal_noise_ratio(prediction.flatten(1), truth.flatten(1), data_range=1.0, reduction="none", dim=1)
    return values.clamp(max=_MAX_PSNR)


def _compute_changes(pair: Pair) -> Tensor | None:
    """Return the mean absolute difference (T, H, W) from the last context frame, or None if there is none."""
    if pair.history is None or not len(pair.history):
        return None
    return (pair.truth - pair.history[-1]).abs().mean(-1)


def _compute_scene_mask(changes: Tensor, robot_mask: Tensor, initial_robot_mask: Tensor) -> Tensor | None:
    """Return the mask (T, H, W) of pixels that are outside the robot, and that change in some frame while they are.

    The robot's initial pixels are excluded in every frame: uncovering the background follows from the kinematics.
    """
    is_outside = ~dilate_mask(robot_mask | initial_robot_mask)
    mask = ((changes > _SCENE_THRESHOLD) & is_outside).any(0) & is_outside
    return mask if mask.sum() >= _MIN_SCENE_FRACTION * mask.numel() else None


def _compute_masks(pair: Pair, setup: Setup) -> dict[str, Tensor]:
    """Return each non-empty mask (T, H, W) by column. The masks depend on the ground truth only."""
    changes = _compute_changes(pair)
    initial_robot_mask, robot_mask = compute_robot_masks(pair, setup)
    masks = {"psnr_robot": robot_mask}
    if changes is not None and robot_mask is not None and initial_robot_mask is not None:
        masks["psnr_scene"] = _compute_scene_mask(changes, robot_mask, initial_robot_mask)
    if pair.labels is not None:
        # Copying the last frame predicts static objects exactly, so they are excluded if ``moved`` is known.
        masks["psnr_objects"] = pair.labels > 1 if pair.moved is None else pair.moved[pair.labels.long()]
    elif changes is not None:
        masks["psnr_moving"] = (changes.amax(0) > _MOTION_THRESHOLD).expand_as(changes)
    return {column: mask for column, mask in masks.items() if mask is not None and mask.any()}


def build(setup: Setup) -> Metric:
    """Return the function that computes each frame's PSNR, and the clip's PSNR within each available mask."""

    def score(pair: Pair) -> dict[str, Tensor]:
        values = {"psnr": compute_psnr(pair.prediction, pair.truth)}
        for column, mask in _compute_masks(pair, setup).items():
            masked_psnr = compute_psnr(pair.prediction[mask][None], pair.truth[mask][None])[0]
            values[column] = masked_psnr.clamp(max=_QUANTIZATION_PSNR)
        return values

    return score
