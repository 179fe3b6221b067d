"""The robot's pixels in the true frames of a clip. No function here reads the prediction."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from ioi_lightning.evaluation.metric import Pair, Setup
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.storage import cache, revisions

_MARGIN_FRACTION = 1 / 64
"""The tolerance for calibration error and anti-aliased edges, as a fraction of the frame height."""


def compute_robot_masks(pair: Pair, setup: Setup) -> tuple[Tensor | None, Tensor | None]:
    """Return the robot's masks in the last context frame (1, H, W) and in the future frames (T, H, W).

    A mask is None if ``pair`` has neither labels nor a calibration for its frames.
    """
    # Labels take precedence, because the simulator's joints are commanded targets that the robot lags behind.
    if pair.labels is not None:
        return None if pair.history_labels is None else pair.history_labels == 1, pair.labels == 1
    rig = pair.rig
    if rig is None or pair.joints is None or pair.camera is None:
        return None, None
    states = [(pair.joints, pair.camera)]
    if pair.history_joints is not None and pair.history_camera is not None:
        states.append((pair.history_joints, pair.history_camera))

    def render_masks(frames: Tensor) -> list[Tensor]:
        size = frames.shape[1], frames.shape[2]
        renders = [rig.perspective(joints, camera, size, Renderer(samples=1)) for joints, camera in states]
        return [torch.from_numpy(render.parts >= 0).to(frames.device) for render in renders]

    state_values = [array.tolist() for joints, camera in states for array in (joints, *camera)]
    name = cache.compute_digest("robot masks", revisions.RENDERING, rig.robot_digest, state_values)
    future_mask, *initial_masks = setup.get_true_features(name, pair.truth, render_masks)
    return next(iter(initial_masks), None), future_mask


def dilate_mask(mask: Tensor, margin_count: int = 1) -> Tensor:
    """Dilate ``mask`` (T, H, W) by ``margin_count`` margins, each of which is 1 / 64 of H, rounded up."""
    radius = margin_count * math.ceil(_MARGIN_FRACTION * mask.shape[1])
    kernel = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    dilated = np.stack([cv2.dilate(frame, kernel) for frame in mask.byte().cpu().numpy()])
    return torch.from_numpy(dilated).to(mask)
