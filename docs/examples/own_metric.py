"""Root mean square error of the pixels around the end effector, in 8-bit levels."""

import numpy as np
import torch

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup

BETTER = "lower"
NEEDS = Needs(episode=True, camera=True)
RADIUS_FRACTION = 1 / 8  # of the frame height


def build(setup: Setup) -> Metric:
    return compute_end_effector_error


def compute_end_effector_error(pair: Pair) -> torch.Tensor | None:
    robot = pair.rig.embodiment
    centers = pair.camera.project(robot.pose_of(robot.hands[0], pair.joints)[:, :3, 3])  # (T, 2)
    height, width = pair.truth.shape[1:3]
    pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) + 0.5  # (H, W, 2)
    # The mask depends on the ground truth only, so that a prediction cannot choose where it is scored.
    mask = np.linalg.norm(pixels - centers[:, None, None], axis=-1) < RADIUS_FRACTION * height
    if not mask.any():
        return None
    errors = (pair.prediction - pair.truth)[torch.from_numpy(mask)]
    return 255 * errors.square().mean().sqrt()
