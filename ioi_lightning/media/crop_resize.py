"""Crops and resizes frames, and applies the same transform to camera intrinsics."""

from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class CropResize:
    """An optional crop followed by bicubic resampling."""

    size: tuple[int, int]
    """The output's height and width."""
    crop: tuple[float, float, float, float] | None = None
    """Left, top, right and bottom, as fractions of the input frame."""

    def transform_frame(self, frame: np.ndarray) -> np.ndarray:
        """Return ``frame`` (H, W, 3), cropped and resized to ``size``."""
        box = self._get_pixel_box(frame.shape)
        return np.asarray(Image.fromarray(frame).resize(self.size[::-1], Image.Resampling.BICUBIC, box))

    def transform_intrinsics(self, intrinsics: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
        """Convert ``intrinsics`` (..., 3, 3) for frames of ``input_shape`` (H, W, ...) to those of the output."""
        left, top, right, bottom = self._get_pixel_box(input_shape)
        scale_x = self.size[1] / (right - left)
        scale_y = self.size[0] / (bottom - top)
        return np.array([[scale_x, 0, -left * scale_x], [0, scale_y, -top * scale_y], [0, 0, 1]]) @ intrinsics

    def _get_pixel_box(self, shape: tuple[int, ...]) -> tuple[float, float, float, float]:
        height, width = shape[:2]
        left, top, right, bottom = self.crop or (0, 0, 1, 1)
        return left * width, top * height, right * width, bottom * height
