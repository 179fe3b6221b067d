"""Detects camera motion from static image edges, and groups episodes into stations, which share a camera pose."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from ioi_lightning.calibration.evidence import Keyframes, resize_frame

_TILE_SIZE = 32
_TILE_STRIDE = 16
_SEARCH_RADIUS = 12
_MIN_TILE_STD = 0.15
_MIN_CORRELATION = 0.7
_MAX_COMPARED_STATIONS = 30


class BackgroundEdges(NamedTuple):
    """The edges that persist throughout an episode."""

    recorded_size: tuple[int, ...]
    magnitudes: np.ndarray
    """(H, W) minimum edge magnitude over time."""
    has_camera_moved: bool
    """Whether the camera pose differs between the first frame and the last."""

    @classmethod
    def from_frames(cls, frames: Sequence[np.ndarray]) -> BackgroundEdges:
        """Extract the edges from a few ``frames``, which range from an episode's first to its last."""
        edge_maps = [_compute_edge_map(resize_frame(frame)) for frame in frames]
        matches = _match_tiles(edge_maps[0], edge_maps[-1])
        tile_count = edge_maps[0].size / _TILE_STRIDE**2
        is_shifted = matches.shifted_count > max(2 * matches.static_count, 0.25 * tile_count)
        is_unrelated = (
            matches.textured_count > 0.5 * tile_count and matches.static_count < 0.05 * matches.textured_count
        )
        return cls(frames[0].shape[:2], np.min(edge_maps, 0), is_shifted or is_unrelated)

    def has_same_pose(self, other: BackgroundEdges) -> bool:
        """Return whether ``other`` has the same camera pose. It tolerates moved objects and changes of lighting."""
        if self.recorded_size != other.recorded_size:
            return False
        matches = _match_tiles(self.magnitudes, other.magnitudes)
        min_static_count = max(matches.shifted_count, 0.15 * matches.textured_count)
        return matches.is_constrained and matches.static_count > min_static_count


class _TileMatches(NamedTuple):
    textured_count: int
    static_count: int
    shifted_count: int
    is_constrained: bool
    """Whether the static tiles exclude a shift in every direction."""


def _compute_edge_map(image: np.ndarray) -> np.ndarray:
    blurred = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1.0)
    magnitudes = np.hypot(cv2.Sobel(blurred, -1, 1, 0), cv2.Sobel(blurred, -1, 0, 1)).max(-1) / 8
    return np.sqrt(magnitudes + 1)


def _match_tiles(reference: np.ndarray, target: np.ndarray) -> _TileMatches:
    """Find each textured tile of ``reference`` in ``target`` by template matching. Within one pixel, it is static."""
    target = np.pad(target, _SEARCH_RADIUS, "edge")
    window_size = _TILE_SIZE + 2 * _SEARCH_RADIUS
    textured_count = 0
    shifted_count = 0
    static_costs = []
    for top, left in product(*(range(0, length - _TILE_SIZE + 1, _TILE_STRIDE) for length in reference.shape)):
        tile = reference[top : top + _TILE_SIZE, left : left + _TILE_SIZE]
        if tile.std() < _MIN_TILE_STD:
            continue
        textured_count += 1
        window = target[top : top + window_size, left : left + window_size]
        correlations = cv2.matchTemplate(window, tile, cv2.TM_CCOEFF_NORMED)
        if correlations.max() > _MIN_CORRELATION:
            costs = correlations.max() - correlations
            cost_without_shift = costs[_get_central_slices(1)].min()
            if cost_without_shift < 0.02:
                static_costs.append(costs)
            elif cost_without_shift > 0.05:
                shifted_count += 1
    # The aperture problem: parallel edges are unchanged by a shift along them, so every large shift must have a cost.
    total_costs = np.sum(static_costs, 0) + np.zeros((2 * _SEARCH_RADIUS + 1, 2 * _SEARCH_RADIUS + 1))
    total_costs[_get_central_slices(3)] = np.inf
    return _TileMatches(textured_count, len(static_costs), shifted_count, bool(total_costs.min() > 0.5))


def _get_central_slices(radius: int) -> tuple[slice, slice]:
    """Return the index of the shifts of at most ``radius`` pixels in a correlation map."""
    shifts = slice(_SEARCH_RADIUS - radius, _SEARCH_RADIUS + radius + 1)
    return shifts, shifts


class StationClusterer:
    """Clusters episodes by camera pose, online. Only the most recent stations are compared."""

    def __init__(self) -> None:
        self._references: dict[int, BackgroundEdges] = {}
        self._station_count = 0

    def assign_station(self, background: BackgroundEdges) -> int:
        """Return the station index of an episode. It is compared with each station's first episode, to detect drift."""
        for index, reference in reversed(self._references.items()):
            if reference.has_same_pose(background):
                return index
        index = self._station_count
        self._station_count += 1
        self._references[index] = background
        self._references.pop(index - _MAX_COMPARED_STATIONS, None)
        return index


def is_wrist_camera(keyframes: Keyframes) -> bool:
    """Return whether most of the image tends to move when the joints do."""
    if not len(keyframes.frames):
        return False
    moving = _compute_cell_coverage(keyframes.motion_labels > 0)
    static = _compute_cell_coverage(keyframes.motion_labels < 0)
    moving_fractions = ((moving > static) & (moving > 0.02)).mean((1, 2))
    static_fractions = ((static > moving) & (static > 0.02)).mean((1, 2))
    return bool(np.mean(moving_fractions > np.maximum(0.45, 1.5 * static_fractions)) > 0.4)


def _compute_cell_coverage(masks: np.ndarray) -> np.ndarray:
    """Return the fraction of each cell of a 6 x 8 grid that each of ``masks`` (K, H, W) covers."""
    return np.array([cv2.resize(mask.astype(np.float32), (8, 6), interpolation=cv2.INTER_AREA) for mask in masks])
