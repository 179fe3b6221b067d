"""The cache of decoded episodes. Each entry has raw resized frames, for memory mapping, and a file of small arrays."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.calibration_noise import perturb_calibration
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.render.camera import Calibration
from ioi_lightning.runtime import progress
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.storage import cache

_FRAMES_FILE = "frames.rgb"
_ARRAYS_FILE = "arrays.safetensors"


class EpisodeStore:
    """Reads the episodes of ``source`` by index, and decodes each into the cache on first access."""

    def __init__(self, source: ConcatSource, settings: DataSettings) -> None:
        self._source = source
        self._settings = settings
        self._directories: dict[int, Path] = {}

    def prepare_episodes(self, episodes: Iterable[int]) -> None:
        """Decode ``episodes`` in parallel. Otherwise each is decoded serially when it is first read."""
        pending = [episode for episode in dict.fromkeys(episodes) if episode not in self._directories]
        list(progress.track_progress(parallel_map(self._ensure_entry, pending), "preparing episodes", len(pending)))

    def clear_path_cache(self) -> None:
        """Drop the memoized entry paths, so that the next read validates its entry again."""
        self._directories = {}

    def read_frames(self, episode: int) -> np.ndarray:
        """Return the memory-mapped frames (T, H, W, 3) uint8."""
        frames = np.memmap(self._ensure_entry(episode) / _FRAMES_FILE, np.uint8, "r")
        return frames.reshape(-1, *self._settings.size, 3)

    def read_array(self, episode: int, name: str) -> np.ndarray | None:
        """Return the array ``name``, such as "labels" or "objects", or None if the episode has no such array."""
        with safe_open(self._ensure_entry(episode) / _ARRAYS_FILE, "np") as arrays:
            names = arrays.keys()
            return arrays.get_tensor(name) if name in names else None

    def read_joints(self, episode: int) -> np.ndarray:
        """Return the joints (T, J) in radians and metres."""
        joints = self.read_array(episode, "joints")
        assert joints is not None
        return joints

    def read_calibration(self, episode: int) -> Calibration | None:
        """Return the recorded calibration, or None if the episode has none."""
        intrinsics = self.read_array(episode, "intrinsics")
        camera_from_world = self.read_array(episode, "camera_from_world")
        if intrinsics is None or camera_from_world is None:
            return None
        return Calibration(intrinsics, camera_from_world)

    def read_perturbed_calibration(self, episode: int) -> Calibration | None:
        """Return the calibration that controls receive, which includes ``data.render.calibration_error``."""
        return perturb_calibration(self.read_calibration(episode), self._source.digests[episode], self._settings)

    def _ensure_entry(self, episode: int) -> Path:
        """Return the directory of the episode's cache entry, and build the entry if it is missing."""
        if episode not in self._directories:
            digests = self._source.digests[episode]
            key = cache.compute_digest(digests.content, digests.calibration)
            self._directories[episode] = cache.get_or_build("episodes", key, partial(self._write_entry, episode))
        return self._directories[episode]

    def _write_entry(self, episode: int, directory: Path) -> None:
        data = self._source.read_episode(episode)
        with (directory / _FRAMES_FILE).open("wb") as file:
            file.writelines(frame.tobytes() for frame in data.frames)
        arrays = {"joints": data.joints, "labels": data.labels, "objects": data.objects}
        if data.calibration:
            arrays |= data.calibration._asdict()
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
        (directory / _ARRAYS_FILE).write_bytes(save(contiguous))
