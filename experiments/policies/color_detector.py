"""The fixed vision front end of the bundled policies and judge, which locates scene objects by their hue.

It relies on the simulator's objects being saturated, with hues that are 120 degrees apart.
"""

import numpy as np
from scipy.ndimage import gaussian_filter

OBJECT_COUNT = 3

_MAX_BACKGROUND_CHROMA = 0.16
"""The chroma of the most saturated table."""
_BLUR_STD = 0.025
"""The standard deviation of the blur before the peak search, as a fraction of the image height."""
_WINDOW_STD = 0.08
"""The standard deviation of the Gaussian window around the peak, as a fraction of the image size."""
_MIN_OBJECT_SIZE = 0.008


class ColorDetector:
    """Locates the objects of a batch of episodes. Object 0 is the manipulated one.

    Args:
        first_frames: (B, H, W, 3) uint8, from which each episode's hues are estimated.

    Attributes:
        initial_detections: The result of ``detect_objects`` for ``first_frames``.
    """

    def __init__(self, first_frames: np.ndarray) -> None:
        chroma = _compute_chroma(first_frames)
        # Tripling the angle maps all three hues to one, whose weighted circular mean gives their common offset.
        foreground_weights = np.maximum(np.abs(chroma) - _MAX_BACKGROUND_CHROMA, 0)
        resultant = (foreground_weights * np.exp(3j * np.angle(chroma))).sum((1, 2))
        hues = np.angle(resultant)[:, None] / 3 + 2 * np.pi * np.arange(OBJECT_COUNT) / OBJECT_COUNT
        # The manipulated object is bright, and the last hue in cyclic order belongs to a dim pad or to no object.
        peaks = _compute_hue_responses(chroma, hues).max((2, 3))
        first_index = (1.5 * peaks + np.roll(peaks, -1, 1)).argmax(1)
        self._hues = np.take_along_axis(hues, (first_index[:, None] + np.arange(OBJECT_COUNT)) % OBJECT_COUNT, 1)
        self.initial_detections = self.detect_objects(first_frames)

    def detect_objects(self, frames: np.ndarray) -> np.ndarray:
        """Locate each object in ``frames`` (B, H, W, 3), as the centroid of its hue response around the peak.

        Returns:
            (B, OBJECT_COUNT, 3): x and y in [-0.5, 0.5], and the size relative to the image. All three are zero for
            an object that is not detected.
        """
        height, width = frames.shape[1:3]
        x = (np.arange(width) + 0.5) / width - 0.5
        y = (np.arange(height) + 0.5) / height - 0.5
        coordinates = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)  # (H * W, 2)

        responses = _compute_hue_responses(_compute_chroma(frames), self._hues)
        blurred = gaussian_filter(responses, _BLUR_STD * height, axes=(2, 3)).reshape(len(frames), OBJECT_COUNT, -1)
        peak_coordinates = coordinates[blurred.argmax(-1)]
        squared_distances = np.square(coordinates - peak_coordinates[:, :, None]).sum(-1)
        weights = responses.reshape(blurred.shape) * np.exp(-0.5 * squared_distances / _WINDOW_STD**2)
        total_weights = weights.sum(-1, keepdims=True)
        centroids = weights @ coordinates / (total_weights + 1e-9)
        sizes = np.sqrt(total_weights / (height * width))
        return (np.concatenate([centroids, sizes], -1) * (sizes > _MIN_OBJECT_SIZE)).astype(np.float32)


def _compute_chroma(frames: np.ndarray) -> np.ndarray:
    """Project RGB (..., 3) onto the complex chromaticity plane: the angle is the hue and the modulus the chroma."""
    return frames @ (np.exp(2j * np.pi * np.arange(3) / 3) / 255).astype(np.complex64)


def _compute_hue_responses(chroma: np.ndarray, hues: np.ndarray) -> np.ndarray:
    """Return how strongly each pixel of ``chroma`` (B, H, W) matches each of ``hues`` (B, K), as (B, K, H, W)."""
    rotated = chroma[:, None] * np.exp(-1j * hues).astype(np.complex64)[..., None, None]
    return np.maximum(rotated.real - np.abs(rotated.imag) - _MAX_BACKGROUND_CHROMA, 0)
