"""The records that pass between the DataModule, the model and the metrics."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.conditioner import Controls
from ioi_lightning.render.camera import Calibration


class GroundTruth(NamedTuple):
    """The ground truth of one clip. Metrics read it, and the model never does."""

    frames: Tensor
    """(history + future, H, W, 3) uint8, as recorded. The other fields cover the future frames only."""
    joints: np.ndarray | None = None
    """(future, J) in radians and metres."""
    camera: Calibration | None = None
    """The recording camera, without ``data.render.calibration_error``."""
    labels: Tensor | None = None
    """(future, H, W) uint8 segmentation: 0 for the background, 1 for the robot, and 2 + i for object i."""
    moved_label_mask: Tensor | None = None
    """(256,) bool, indexed by label: whether that object moves during the future frames."""
    has_other_actions: bool = True
    """False if no evaluation clip has different actions, so that metrics which swap actions do not apply."""
    history_joints: np.ndarray | None = None
    """(1, J) the joints in the last history frame."""
    history_camera: Calibration | None = None
    """The camera in that frame."""
    history_labels: Tensor | None = None
    """(1, H, W) the segmentation of that frame."""


class HeadBatch(NamedTuple):
    """A pixel head's data for N future frames of each clip: a random subset in training, and otherwise all."""

    future_indices: Tensor
    """(B, N) indices among the future frames."""
    images: Tensor
    """(B, N, images, H, W, 3) uint8, from ``ControlSet.compute_head_images``."""
    targets: Tensor | None = None
    """(B, N, H, W, 3) uint8 true frames, for the loss."""


class Batch(NamedTuple):
    """The model's inputs for B clips."""

    ids: list[int]
    """Each clip's noise seed: its index in the infinite training order, or among the evaluation clips."""
    latents: Tensor
    """(B, C, F, h, w) latents of the context and future frames."""
    controls: Controls
    text: TextEmbedding
    context_frames: Tensor
    """(B, memory + history, H, W, 3) uint8: the conditioning frames in pixel space."""
    truth: list[GroundTruth] | None = None
    """Present in validation and test batches."""
    other_controls: Controls | None = None
    """Computed from another clip's actions and this clip's camera, for ``action_gain``."""
    head: HeadBatch | None = None
    """Present if the model has a pixel head."""
    other_head: HeadBatch | None = None
    """The counterpart of ``other_controls`` for the head."""


class Prediction(NamedTuple):
    """The model's outputs for an evaluation batch."""

    frames: Tensor
    """(B, future, H, W, 3) uint8."""
    with_other_controls: Tensor | None = None
    """The frames generated from ``Batch.other_controls``, with the same noise."""
    loss: Tensor | None = None
    """(B,) the training loss of each clip. Present in validation."""
