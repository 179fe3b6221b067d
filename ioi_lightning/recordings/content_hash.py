"""Computes the fingerprint of a recorded episode from its signals and frames."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ioi_lightning.recordings.actions import ActionConverter, Signals, get_declared_units
from ioi_lightning.recordings.episode import Episode, Footage
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint, Keyframes
from ioi_lightning.storage import cache


class TrackedSignals(Mapping[str, np.ndarray]):
    """Records which signals are accessed. The others, such as timestamps, may differ between copies of an episode."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._accessed: list[np.ndarray] = []
        self.units = get_declared_units(signals)

    def __iter__(self) -> Iterator[str]:
        return iter(self._signals)

    def __len__(self) -> int:
        return len(self._signals)

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._signals[name]
        self._accessed.append(values)
        return values

    def hash_accessed_columns(self) -> str:
        """Hash the set of accessed columns as float32, so that the digest is independent of the file format."""
        # Adding 0 converts -0.0 to 0.0.
        columns = {(column.astype(np.float32) + 0).tobytes() for values in self._accessed for column in values.T}
        return cache.digest_bytes(*sorted(columns))


def hash_sampled_frames(cameras: Sequence[Footage], length: int) -> str:
    """Hash the episode's ``length``, and the first, middle and last frame of each camera."""
    frame_indices = sorted({0, length // 2, length - 1})
    frames: list[np.ndarray] = []
    for footage in cameras:
        for index in frame_indices:
            frames.extend(footage.read(range(index, index + 1)))
    return cache.digest_bytes(str(length).encode(), *(frame.tobytes() for frame in frames))


def compute_fingerprint(episode: Episode, cameras: Sequence[str], converter: ActionConverter) -> EpisodeFingerprint:
    """Fingerprint ``episode`` by the frames of ``cameras`` and the signals that ``converter`` reads."""
    signals = TrackedSignals(episode.signals())
    joints = converter(signals, f"{episode.file} (episode {episode.id})")
    return EpisodeFingerprint(
        name=episode.id,
        signals=signals.hash_accessed_columns(),
        frames=hash_sampled_frames([episode.cameras[camera] for camera in cameras], episode.length),
        keyframes=Keyframes.from_trajectory(joints).encode(),
    )
