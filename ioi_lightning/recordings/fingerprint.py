"""Fingerprints that identify an episode by its content, independently of its id, path and file format."""

import base64
from typing import NamedTuple, Self

import numpy as np
from pydantic import field_validator

from ioi_lightning.config.base import StrictModel
from ioi_lightning.storage import cache

MAX_KEYFRAMES = 24
MIN_TOLERANCE = 0.015
"""In radians or metres. It covers rounding to whole degrees or percent, also after interpolation for a lag."""
MAX_QUANTIZATION_STEP = 0.1
"""The coarsest rounding of joint values, in radians or metres, under which a copy is still recognised."""


class Keyframes(NamedTuple):
    """A subsampled joint trajectory. It matches copies of the episode that are trimmed or rounded."""

    frame_count: int
    """The length of the whole trajectory."""
    tolerance: np.ndarray
    """(J,) upper bound of each joint's rounding error."""
    joints: np.ndarray
    """(keyframes, J) joint values at frames 0, ``stride``, 2 * ``stride``, and so on."""

    @property
    def stride(self) -> int:
        """The number of frames between successive keyframes."""
        return get_keyframe_stride(self.frame_count)

    @classmethod
    def from_trajectory(cls, joints: np.ndarray) -> Self:
        """Subsample ``joints`` (T, J), which has one row for each recorded frame."""
        return cls(len(joints), estimate_tolerance(joints), joints[:: get_keyframe_stride(len(joints))])

    def encode(self) -> str:
        """Serialise as ``frame_count:joint_count:values``, with the values as base64 of float16."""
        values = np.vstack([self.tolerance, self.joints]).astype("<f2")
        return f"{self.frame_count}:{len(self.tolerance)}:{base64.b64encode(values.tobytes()).decode()}"

    @classmethod
    def decode(cls, text: str) -> Self:
        """Invert ``encode``. Raises ``ValueError`` if ``text`` is malformed."""
        frame_count, joint_count, payload = text.split(":")
        values = np.frombuffer(base64.b64decode(payload), "<f2").reshape(-1, int(joint_count)).astype(np.float32)
        return cls(int(frame_count), values[0], values[1:])


def get_keyframe_stride(frame_count: int) -> int:
    """Return the smallest power of two that subsamples ``frame_count`` frames to at most ``MAX_KEYFRAMES``."""
    return 1 << ((frame_count - 1) // MAX_KEYFRAMES).bit_length()


def estimate_tolerance(joints: np.ndarray) -> np.ndarray:
    """Return (J,) upper bounds of the error in ``joints`` (T, J), from rounding and from storage as float16."""
    differences = np.diff(np.sort(joints, axis=0), axis=0)
    quantization_step = differences.min(0, where=differences > 0, initial=MAX_QUANTIZATION_STEP)
    float16_error = np.abs(joints).max(0) * np.finfo(np.float16).eps
    return np.maximum(quantization_step / 2, MIN_TOLERANCE) + float16_error


class EpisodeFingerprint(StrictModel):
    """Identifies an episode in the records of the artifacts that were trained or fitted on it."""

    name: str
    """The episode's id when the fingerprint was computed. It is used in messages only."""
    signals: str
    """Digest of the recorded signals from which the joints are read."""
    frames: str
    """Digest of the episode's length and of three of its frames."""
    keyframes: str = ""
    """The output of ``Keyframes.encode``. It is empty for a simulated episode, which is identified by its number."""

    @field_validator("keyframes")
    @classmethod
    def _check_keyframes(cls, text: str) -> str:
        if text:
            Keyframes.decode(text)
        return text


def hash_to_unit_interval(digest: str) -> float:
    """Map a digest to u in [0, 1). By default, episodes with a low u go to test, and with a high u to validation."""
    return int(cache.compute_digest(digest), 16) / 16**16
