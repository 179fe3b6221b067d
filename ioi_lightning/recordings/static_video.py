"""Detects video that is black or frozen while the robot moves, from a sample of its frames."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from ioi_lightning.recordings.episode import Episode, Footage
from ioi_lightning.robot.embodiment import Embodiment

SAMPLE_COUNT = 12
MIN_STATIC_INTERVALS = 3
"""A static segment spans at least this many intervals between samples, which is a quarter of the episode."""
MIN_DISPLACEMENT = 0.03
"""Metres by which a link must move during a static segment."""

_THUMBNAIL_HEIGHT = 40
_MIN_BLOCK_SIZE = 4
_NOISE_FLOOR = 2.0
_NOISE_PEAK_RATIO = 5.0
_MIN_RELATIVE_NOISE = 0.02
_MAX_RELATIVE_NOISE = 0.18
_MAX_REPEAT_DIFFERENCE = 1
_MAX_BLACK_LEVEL = 20
_ARM_CAMERA = re.compile("wrist|hand|grip|left|right", re.IGNORECASE)


class StaticSegment(NamedTuple):
    """Frames ``first`` to ``last``, inclusive, whose samples differ by no more than compression noise."""

    first: int
    last: int
    is_black: bool

    def describe(self, camera: str) -> str:
        """Return a clause for an error message about ``camera``."""
        state = "black" if self.is_black else "frozen"
        return f"the video of camera {camera} is {state} from frame {self.first} to frame {self.last}"


def describe_static_video(episode: Episode, cameras: Sequence[str], embodiment: Embodiment, joints: np.ndarray) -> str:
    """Return a message on the first segment that is static while ``joints`` (T, J) move, or an empty string."""
    for camera in cameras:
        for segment in find_static_segments(episode.cameras[camera], episode.length):
            if is_robot_moving(segment, camera, embodiment, joints):
                return f"{segment.describe(camera)}, while the joints move."
    return ""


def get_sample_indices(frame_count: int) -> range:
    """Return the indices of about ``SAMPLE_COUNT`` evenly spaced frames."""
    return range(0, frame_count, max(1, (frame_count - 1) // SAMPLE_COUNT))


def find_static_segments(footage: Footage, frame_count: int) -> list[StaticSegment]:
    """Decode a sample of the frames, and return the maximal segments in which the image does not change."""
    frame_indices = get_sample_indices(frame_count)
    # A static segment contains two successive even samples, so most videos need no odd sample.
    thumbnails = _read_thumbnails(footage, frame_indices[::2])
    if not any(_is_similar(first, second) for first, second in pairwise(thumbnails.values())):
        return []
    thumbnails |= _read_thumbnails(footage, frame_indices[1::2])
    samples = [thumbnails[frame_index] for frame_index in frame_indices]
    segments: list[StaticSegment] = []
    for start, reference in enumerate(samples):
        stop = start + 1
        while stop < len(samples) and _is_similar(reference, samples[stop]):
            stop += 1
        last = frame_indices[stop - 1]
        is_new = not segments or last > segments[-1].last
        if is_new and _indicates_fault(samples, start, stop):
            segments.append(StaticSegment(frame_indices[start], last, _is_black(reference)))
    return segments


def _indicates_fault(samples: Sequence[np.ndarray], start: int, stop: int) -> bool:
    """Return whether the similar ``samples[start:stop]`` indicate a camera fault.

    A working camera also gives similar samples while the robot is out of view. Each of those has new sensor noise, and
    shows the scene as it is at the start or the end of the episode.
    """
    reference = samples[start]
    interval_count = stop - start - 1
    if interval_count < max(MIN_STATIC_INTERVALS, len(samples) // 4):
        return False
    if _is_black(reference) or 2 * interval_count >= len(samples) - 1:
        return True
    if any(np.abs(first - second).max() <= _MAX_REPEAT_DIFFERENCE for first, second in pairwise(samples[start:stop])):
        return True
    return not (_is_similar(reference, samples[0]) or _is_similar(reference, samples[-1]))


def _read_thumbnails(footage: Footage, frame_indices: range) -> dict[int, np.ndarray]:
    return dict(zip(frame_indices, map(_compute_thumbnail, footage.read(frame_indices)), strict=True))


def _compute_thumbnail(frame: np.ndarray) -> np.ndarray:
    """Average square blocks of pixels, which suppresses noise and retains the motion of a small object."""
    block_size = max(_MIN_BLOCK_SIZE, min(frame.shape[:2]) // _THUMBNAIL_HEIGHT)
    return np.asarray(Image.fromarray(frame).reduce(block_size), np.int16)


def _is_similar(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether no block of two thumbnails differs by more than compression noise.

    Noise affects the whole image, so its level is estimated from the 90th percentile of the differences, which a small
    robot does not change. The tolerance is bounded relative to the contrast, so that motion in a dark scene exceeds it.
    """
    if first.shape != second.shape:
        return False
    differences = np.abs(first - second).max(-1)
    contrast = np.ptp(first, axis=(0, 1)).max()
    noise_bound = _NOISE_PEAK_RATIO * np.percentile(differences, 90)
    tolerance = _NOISE_FLOOR + np.clip(noise_bound, _MIN_RELATIVE_NOISE * contrast, _MAX_RELATIVE_NOISE * contrast)
    return bool(differences.max() <= tolerance)


def _is_black(thumbnail: np.ndarray) -> bool:
    return bool(thumbnail.max() <= _MAX_BLACK_LEVEL)


def is_robot_moving(segment: StaticSegment, camera: str, embodiment: Embodiment, joints: np.ndarray) -> bool:
    """Return whether the motion of ``joints`` (T, J) during ``segment`` should be visible to ``camera``."""
    # Video lags the joints, so a pause seems to overlap the motion before and after it.
    margin = (segment.last - segment.first) // 5
    frame_indices = np.linspace(segment.first + margin, segment.last - margin, 16).astype(int)
    positions = embodiment.forward_kinematics(joints[frame_indices])[..., :3, 3]  # (frames, links, 3)
    displacements = np.linalg.norm(np.ptp(positions, axis=0), axis=-1)
    if len(embodiment.hands) > 1 and _ARM_CAMERA.search(camera) and not segment.is_black:
        # The camera may be mounted on a robot arm that is stationary while the other one moves.
        end_effector_indices = [embodiment.robot.link_names.index(link) for link in embodiment.hands]
        return bool(displacements[end_effector_indices].min() > MIN_DISPLACEMENT)
    return bool(displacements.max() > MIN_DISPLACEMENT)
