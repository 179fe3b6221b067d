"""Extracts feature tracks and keyframes from the video of a fixed camera.

Frames are resized to the working size, whose longer side is ``WORKING_RESOLUTION``. Pixel coordinates refer to it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from ioi_lightning.calibration.tracking import Tracks, track_corners
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.actions import interpolate_joints
from ioi_lightning.runtime.parallel import parallel_map

WORKING_RESOLUTION = 320
_KEYFRAME_COUNT = 40
_DENSE_KEYFRAME_FACTOR = 3
_MIN_JOINT_MOTION = 0.015
"""In radians or metres. It is about one degree."""
_MAX_FRAMES = 1500
MIN_KEYPOINTS = 4


class Clip(NamedTuple):
    """A video and its synchronized joint values."""

    frames: Iterable[np.ndarray]
    """(H, W, 3) uint8 RGB frames. They are iterated once."""
    joints: np.ndarray
    """(T, J) in the embodiment's order, with one row for each frame."""


class Keyframes(NamedTuple):
    """K frames in which the robot moves, with their images."""

    frames: np.ndarray
    """(K,) frame indices. Each one's successor belongs to the same clip."""
    images: np.ndarray
    """(K, H, W, 3) uint8."""
    backgrounds: np.ndarray
    """(K, H, W, 3) uint8 temporal median of each keyframe's clip."""
    motion_labels: np.ndarray
    """(K, H, W) int8: 1 where the next frame differs, -1 where texture is static, and 0 where it is ambiguous."""


class Keypoint(NamedTuple):
    """The position of an end effector's tip in one frame, as a user annotated it."""

    joints: np.ndarray
    """(J,) the recorded joint values in that frame."""
    link: int
    """The index of the end effector's link."""
    pixel: np.ndarray
    """(2,) x and y."""


@dataclass(frozen=True)
class Observations:
    """The measurements from one or more clips of one camera pose.

    A timestep indexes ``joints``. A frame index counts only the frames that were kept because the joints had moved.
    """

    recorded_size: tuple[int, int]
    joints: np.ndarray
    """(timesteps, J) of all clips, concatenated."""
    timesteps: np.ndarray
    """(frames,) the timestep of each frame."""
    clip_bounds: np.ndarray
    """(frames, 2) the first and last timestep of each frame's clip."""
    tracks: Tracks
    keyframes: Keyframes
    dense_keyframes: Keyframes | None = None
    """A larger sample for significance tests, which need less noise than a fit does."""
    keypoints: tuple[Keypoint, ...] = ()
    """If there are at least ``MIN_KEYPOINTS``, they initialize the camera search."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the resized frames."""
        return compute_working_size(self.recorded_size)

    @cached_property
    def training_tracks(self) -> Tracks:
        """The tracks that are fitted: those of three in four corners."""
        return self.tracks[self.tracks.corner_ids % 4 != 0]

    @cached_property
    def held_out_tracks(self) -> Tracks:
        """The tracks that validate a fit."""
        return self.tracks[self.tracks.corner_ids % 4 == 0]

    def get_joints(self, frames: np.ndarray, lag: float) -> np.ndarray:
        """Return the joint values ``lag`` timesteps before ``frames``, clamped to each frame's clip."""
        timesteps = np.clip(self.timesteps[frames] - lag, *self.clip_bounds[frames].T)
        return interpolate_joints(self.joints, timesteps)


def compute_working_size(size: Sequence[int]) -> tuple[int, int]:
    """Return the height and width to which a frame of ``size`` is resized."""
    scale = WORKING_RESOLUTION / max(size[:2])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def compute_intrinsics_scale(recorded_size: tuple[int, int]) -> np.ndarray:
    """Return the (4,) factors that convert fx, fy, cx and cy from ``recorded_size`` to the working size."""
    return np.tile(np.divide(compute_working_size(recorded_size), recorded_size)[::-1], 2)


def resize_frame(frame: np.ndarray) -> np.ndarray:
    """Resize ``frame`` to the working size."""
    interpolation = cv2.INTER_AREA if max(frame.shape[:2]) >= WORKING_RESOLUTION else cv2.INTER_CUBIC
    return cv2.resize(frame, compute_working_size(frame.shape)[::-1], interpolation=interpolation)


def gather(clips: Sequence[Clip], dense: bool = False) -> Observations:
    """Track features in ``clips`` and sample keyframes.

    Args:
        clips: Clips of one size, from one camera pose.
        dense: Whether to also sample ``Observations.dense_keyframes``.
    """
    timesteps_by_clip = [_select_moving_timesteps(clip.joints)[: _MAX_FRAMES // len(clips)] for clip in clips]
    keyframes_per_clip = math.ceil(_KEYFRAME_COUNT / len(clips))
    keyframe_counts = [keyframes_per_clip]
    if dense:
        keyframe_counts.append(_DENSE_KEYFRAME_FACTOR * keyframes_per_clip)
    results = parallel_map(lambda pair: _process_clip(*pair, keyframe_counts), zip(clips, timesteps_by_clip))
    sizes, tracks_by_clip, keyframe_sets = zip(*results)
    if len(set(sizes)) > 1:
        raise InputError("The clips of one camera differ in frame size. Calibrate each size separately.")
    frame_counts = [len(timesteps) for timesteps in timesteps_by_clip]
    clip_starts = np.cumsum([0, *(len(clip.joints) for clip in clips)])
    keyframes = [_concatenate_keyframes(keyframes_by_clip, frame_counts) for keyframes_by_clip in zip(*keyframe_sets)]
    return Observations(
        sizes[0],
        np.concatenate([clip.joints for clip in clips]),
        np.concatenate([timesteps + start for timesteps, start in zip(timesteps_by_clip, clip_starts)]),
        np.repeat(np.column_stack([clip_starts[:-1], clip_starts[1:] - 1]), frame_counts, 0),
        Tracks.concatenate(tracks_by_clip, frame_counts),
        keyframes[0],
        keyframes[1] if dense else None,
    )


def _select_moving_timesteps(joints: np.ndarray) -> np.ndarray:
    """Return timestep 0, and each at which a joint has moved by ``_MIN_JOINT_MOTION`` since the last selected one."""
    timesteps = [0]
    for timestep in range(1, len(joints)):
        if np.abs(joints[timestep] - joints[timesteps[-1]]).max() >= _MIN_JOINT_MOTION:
            timesteps.append(timestep)
    return np.array(timesteps)


def _process_clip(
    clip: Clip, timesteps: np.ndarray, keyframe_counts: Sequence[int]
) -> tuple[tuple[int, int], Tracks, list[Keyframes]]:
    """Return the recorded frame size, the tracks, and a set of keyframes for each of ``keyframe_counts``."""
    selected = set(timesteps.tolist())
    images = []
    for timestep, frame in zip(range(timesteps[-1] + 1), clip.frames):
        if timestep in selected:
            recorded_size = frame.shape[:2]
            images.append(resize_frame(frame))
    if len(images) < len(timesteps):
        raise InputError(f"A clip has fewer frames than its {len(clip.joints)} rows of joints. Give one row per frame.")
    grey_images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in images]
    background = np.median(images[:: 1 + len(images) // 16], 0).astype(np.uint8)
    keyframe_sets = [_sample_keyframes(images, grey_images, background, count) for count in keyframe_counts]
    return recorded_size, track_corners(grey_images), keyframe_sets


def _sample_keyframes(
    images: list[np.ndarray], grey_images: list[np.ndarray], background: np.ndarray, count: int
) -> Keyframes:
    frames = _select_keyframe_indices(grey_images, count)
    shape = (len(frames), *background.shape)
    labels = [_label_motion(grey_images[frame], grey_images[frame + 1]) for frame in frames]
    return Keyframes(
        frames,
        np.array([images[frame] for frame in frames], np.uint8).reshape(shape),
        np.array([_match_exposure(background, images[frame]) for frame in frames], np.uint8).reshape(shape),
        np.array(labels, np.int8).reshape(shape[:3]),
    )


def _select_keyframe_indices(grey_images: list[np.ndarray], count: int) -> np.ndarray:
    """From each of ``count`` segments, select the one of two central frames that differs more from its successor.

    This avoids the duplicate frames that a webcam emits when it falls behind.
    """
    differences = np.array([cv2.norm(before, after, cv2.NORM_L1) for before, after in pairwise(grey_images)])
    indices = []
    for segment in np.array_split(np.arange(len(differences)), count):
        if len(segment):
            start = max(len(segment) // 2 - 1, 0)
            central_frames = segment[start : start + 2]
            indices.append(central_frames[differences[central_frames].argmax()])
    return np.array(indices, int)


def _label_motion(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return ``Keyframes.motion_labels``. Gradients are compared relative to their magnitude, to ignore lighting."""
    blurred = [cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.8) for image in (before, after)]
    gradient_before, gradient_after = (np.stack(np.gradient(image), -1) for image in blurred)
    texture = cv2.blur(np.linalg.norm(gradient_before, axis=-1) + np.linalg.norm(gradient_after, axis=-1), (5, 5))
    difference = cv2.blur(np.linalg.norm(gradient_before - gradient_after, axis=-1), (5, 5))
    is_moving = (difference > 0.35 * texture) & (texture > 3)
    is_static = (difference < 0.15 * texture) & (texture > 3)
    return is_moving.astype(np.int8) - is_static


def _match_exposure(background: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Scale ``background`` to the exposure of ``image``. Auto-exposure changes when the robot fills the view."""
    gain = np.median((image[::4, ::4] + 1.0) / (background[::4, ::4] + 1.0), (0, 1))
    return np.clip(np.rint(background * gain), 0, 255)


def _concatenate_keyframes(keyframes_by_clip: Sequence[Keyframes], frame_counts: Sequence[int]) -> Keyframes:
    offsets = np.cumsum([0, *frame_counts])
    shifted = [
        keyframes._replace(frames=keyframes.frames + offset) for keyframes, offset in zip(keyframes_by_clip, offsets)
    ]
    return Keyframes(*(np.concatenate(field) for field in zip(*shifted)))
