"""Draws the robot's contour over recorded frames. It uses only the final mapping, so it also checks that mapping."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ioi_lightning.calibration.rendered_frames import EpisodeView, render_frames
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import Mapping
from ioi_lightning.runtime.progress import track_progress

MAX_VIEWS = 24
_COLUMN_COUNT = 4
_TOTAL_FRAMES = 360
_CONTOUR_COLOUR = (0, 255, 0)


def draw_overlays(
    mapping: Mapping,
    converter: ActionConverter,
    views: Sequence[EpisodeView],
    write_frame: Callable[[np.ndarray], None],
) -> Image.Image:
    """Pass each overlaid frame of ``views`` to ``write_frame``, and return a contact sheet with a row for each view."""
    rows = []
    size = None
    for view in track_progress(views, "drawing the overlays", len(views)):
        images, robot_areas = _draw_contours(mapping, converter, view, _TOTAL_FRAMES // len(views))
        size = size or images[0].size
        frames = [_add_caption(ImageOps.pad(image, size), f"{view.camera}: {view.source.name}") for image in images]
        for frame in frames:
            write_frame(frame)
        visible_indices = np.flatnonzero(robot_areas >= 0.25 * robot_areas.max())
        quantiles = (np.arange(_COLUMN_COUNT) + 0.5) / _COLUMN_COUNT
        sheet_indices = visible_indices[(quantiles * len(visible_indices)).astype(int)]
        rows.append(np.concatenate([frames[index] for index in sheet_indices], 1))
    return Image.fromarray(np.concatenate(rows))


def _draw_contours(
    mapping: Mapping, converter: ActionConverter, view: EpisodeView, max_count: int
) -> tuple[list[Image.Image], np.ndarray]:
    """Return the overlaid frames, and the robot's area in each."""
    images = []
    robot_areas = []
    for frame, _, links in render_frames(mapping, converter, view, max_count):
        mask = (links >= 0).astype(np.uint8)
        contour = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
        frame[contour > 0] = _CONTOUR_COLOUR
        images.append(Image.fromarray(frame))
        robot_areas.append(mask.sum())
    return images, np.array(robot_areas)


def _add_caption(image: Image.Image, text: str) -> np.ndarray:
    ImageDraw.Draw(image).text((4, image.height - 14), text, "white", stroke_width=1, stroke_fill="black")
    return np.asarray(image)
