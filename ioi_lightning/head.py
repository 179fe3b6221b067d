"""The interface of pixel heads, which finish a model's decoded frames one at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STRUCTURE_WEIGHT = 0.7
_STRUCTURE_EPSILON = 1e-3


@dataclass(frozen=True)
class HeadSpec:
    """The shapes from which a head builds its layers."""

    size: tuple[int, int]
    """The frames' height and width."""
    images: int
    """The number of images in ``HeadInputs.images``."""
    vectors: int
    """The width of ``HeadInputs.vectors``."""
    prediction: int | None = None
    """The index of the image that is itself a prediction of the frame, if a control gives one."""
    masks: tuple[int, ...] = ()
    """The indices of the images whose channels are masks instead of colours."""


class HeadInputs(NamedTuple):
    """The inputs for N future frames. Pixel values are float32, from -1 to 1."""

    decoded: Tensor
    """(N, 3, H, W) the backbone's prediction. With ``model.head_only``, it is ``history``."""
    history: Tensor
    """(N, 3, H, W) the last history frame."""
    images: Tensor
    """(N, ``spec.images``, 3, H, W) the video controls. By default each gives this frame and the last history frame."""
    vectors: Tensor
    """(N, ``spec.vectors``) the vector controls in this frame, and their change since the last history frame."""


class PixelHead(nn.Module):
    """The base class of pixel heads. A subclass's constructor takes ``spec`` and ``model.head_size``.

    ``forward`` maps ``HeadInputs`` to the finished frames (N, 3, H, W), from -1 to 1.
    """

    def __init__(self, spec: HeadSpec, size: int) -> None:
        super().__init__()
        self.spec = spec

    def compute_loss(self, frames: Tensor, truth: Tensor) -> Tensor:
        """Return each frame's loss (N,): the mean absolute error, the root mean squared error, and two local terms.

        Pixel errors alone are smallest for a blurred frame. The local terms compare contrast and structure in windows
        of 4 x 4 pixels, and keep uncertain edges sharp.
        """
        squared_errors = (frames - truth).square().flatten(1) + 1e-6
        pixel_loss = squared_errors.sqrt().mean(1) + squared_errors.mean(1).sqrt()
        contrast_loss = (_compute_contrast(frames) - _compute_contrast(truth)).abs().mean(1)
        return pixel_loss + contrast_loss + _STRUCTURE_WEIGHT * _compute_structure_loss(frames, truth)


def _average_windows(images: Tensor) -> Tensor:
    return F.avg_pool2d(images, 4, 2).flatten(1)


def _compute_contrast(frames: Tensor) -> Tensor:
    """Return the root of each window's mean absolute difference between neighbours, along y and along x."""
    differences = [_average_windows(frames.diff(dim=axis).abs().mean(1, keepdim=True)) for axis in (2, 3)]
    return (torch.cat(differences, 1) + 1e-3).sqrt()


def _compute_structure_loss(frames: Tensor, truth: Tensor) -> Tensor:
    """Return 1 minus the mean of SSIM's contrast-structure term, 2 cov(x, y) / (var(x) + var(y)), on grey levels."""
    x = frames.mean(1, keepdim=True)
    y = truth.mean(1, keepdim=True)
    mean_x = _average_windows(x)
    mean_y = _average_windows(y)
    covariance = _average_windows(x * y) - mean_x * mean_y
    variance_sum = _average_windows(x * x + y * y) - mean_x * mean_x - mean_y * mean_y
    return 1 - ((2 * covariance + _STRUCTURE_EPSILON) / (variance_sum + _STRUCTURE_EPSILON)).mean(1)
