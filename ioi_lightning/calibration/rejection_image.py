"""Draws the best fit of a rejected camera, on frames from which a user can read keypoints."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ioi_lightning.calibration.candidates import CalibrationProblem
from ioi_lightning.calibration.contour import Contour
from ioi_lightning.calibration.episodes import sample_evenly
from ioi_lightning.calibration.parameters import Estimate

_COLUMN_COUNT = 4
_ROW_COUNT = 3
_TILE_WIDTH = 480
_MAX_GRID_LINES = 8
_INLIER_COLOUR = (0, 255, 0)
_OUTLIER_COLOUR = (255, 0, 0)
_GRID_COLOUR = (128, 128, 128, 128)


def draw_rejected_fit(
    problem: CalibrationProblem, estimate: Estimate | None, camera: str, episode_names: Sequence[str]
) -> Image.Image | None:
    """Return a contact sheet of keyframes with the contour of ``estimate``, or None if there are no keyframes.

    Args:
        episode_names: The name of each clip of the observations.
    """
    observations = problem.observations
    frames = observations.keyframes.frames
    indices = sample_evenly(range(len(frames)), _COLUMN_COUNT * _ROW_COUNT)
    if not indices:
        return None
    scale = _TILE_WIDTH / observations.size[1]
    tile_size = _TILE_WIDTH, max(round(scale * observations.size[0]), 1)
    tiles = {index: Image.fromarray(observations.keyframes.images[index]).resize(tile_size) for index in indices}
    if estimate is not None:
        contour = Contour(problem.body, observations, estimate)
        pixels = scale * estimate.project(contour.compute_world_points(estimate))
        _, inliers = contour.find_inliers(estimate, problem.body.is_moving_link)
        for index, pixel, is_inlier in zip(contour.keyframe_indices, pixels.tolist(), inliers):
            if index in tiles:
                ImageDraw.Draw(tiles[index]).circle(pixel, 1.5, _INLIER_COLOUR if is_inlier else _OUTLIER_COLOUR)

    sheet = Image.new("RGB", (_COLUMN_COUNT * _TILE_WIDTH, math.ceil(len(tiles) / _COLUMN_COUNT) * tile_size[1]))
    clip_starts, clip_indices = np.unique(observations.clip_bounds[:, 0], return_inverse=True)
    for tile_index, (index, tile) in enumerate(tiles.items()):
        clip_index = clip_indices[frames[index]]
        frame_index = observations.timesteps[frames[index]] - clip_starts[clip_index]
        _annotate_tile(tile, observations.recorded_size, f"{camera}: {episode_names[clip_index]}, frame {frame_index}")
        row, column = divmod(tile_index, _COLUMN_COUNT)
        sheet.paste(tile, (column * tile.width, row * tile.height))
    return sheet


def _annotate_tile(tile: Image.Image, recorded_size: tuple[int, int], caption: str) -> None:
    """Draw ``caption``, and a grid that is labelled in recorded pixels."""
    height, width = recorded_size
    scale = tile.width / width
    spacing = 50 * math.ceil(max(height, width) / _MAX_GRID_LINES / 50)
    draw = ImageDraw.Draw(tile, "RGBA")
    labels = [((4, tile.height - 14.0), caption)]
    for x in range(0, width, spacing):
        draw.line([(x * scale, 0), (x * scale, tile.height)], _GRID_COLOUR)
        labels.append(((round(x * scale) + 2, 0), str(x)))
    for y in range(spacing, height, spacing):
        draw.line([(0, y * scale), (tile.width, y * scale)], _GRID_COLOUR)
        labels.append(((2, y * scale - 12), str(y)))
    for position, text in labels:
        draw.text(position, text, "white", stroke_width=1, stroke_fill="black")
