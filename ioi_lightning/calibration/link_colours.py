"""Estimates each link's colour from the video.

Printed and repainted robots rarely have the colours of their URDF, and a model learns more from a render that resembles
the real robot.
"""

import glob
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from ioi_lightning.calibration.rendered_frames import RenderedFrame

_MEAN_SHADING = 0.8
"""The mean factor by which the renderer's shading darkens a face."""
_EROSION_KERNEL = np.ones((5, 5), np.uint8)
"""Excludes the pixels near the contour, which may show the background."""
_PIXEL_STRIDE = 7
_MIN_PIXELS = 100
_MAX_ERROR_RATIO = 0.5
"""The maximum squared error of the new colours, relative to that of the URDF's colours at the best exposure."""
_MAX_EXPOSURE_RATIO = 3
"""Any colour matches black at an exposure of 0, so a larger ratio of brightness is attributed to the colours."""


def estimate_link_colours(frames: Iterable[RenderedFrame], link_names: Sequence[str]) -> dict[str, tuple[float, ...]]:
    """Return a mapping's ``colours``: RGB by link pattern. It is empty unless the URDF's colours are clearly wrong."""
    observed, rendered, links = (np.concatenate(field) for field in zip(*map(_sample_pixels, frames)))
    if len(links) < _MIN_PIXELS:
        return {}
    overall_mean = observed.mean(0)
    link_indices, counts = np.unique(links, return_counts=True)
    link_means = {link: observed[links == link].mean(0) for link in link_indices[counts >= _MIN_PIXELS].tolist()}
    recoloured = np.array([link_means.get(link, overall_mean) for link in range(len(link_names))])[links]
    exposure = (rendered * observed).sum() / max(np.square(rendered).sum(), 1e-9)
    new_error, urdf_error = (np.square(colours - observed).sum() for colours in (recoloured, exposure * rendered))
    if 1 / _MAX_EXPOSURE_RATIO < exposure < _MAX_EXPOSURE_RATIO and new_error >= _MAX_ERROR_RATIO * urdf_error:
        return {}
    means = {"*": overall_mean} | {glob.escape(link_names[link]): mean for link, mean in link_means.items()}
    return {pattern: tuple((mean / _MEAN_SHADING).clip(0, 1).round(2).tolist()) for pattern, mean in means.items()}


def _sample_pixels(frame: RenderedFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the observed colour, the rendered colour and the link of pixels in the robot's interior."""
    is_interior = cv2.erode((frame.links >= 0).astype(np.uint8), _EROSION_KERNEL) > 0
    observed, rendered, links = (layer[is_interior][::_PIXEL_STRIDE] for layer in frame)
    return observed / 255, rendered / 255, links
