"""The cache of encoded clips. Keys derive from an episode's content, so runs and splits share their entries."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.clips import get_clip_starts
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.data.tracks import ClipLocation, Track
from ioi_lightning.runtime import progress
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.storage import cache, revisions

_LATENTS_FILE = "clips.bin"
_MIN_CLIPS_PER_BATCH = 12
_TARGET_FRAMES_PER_BATCH = 100


class Encoding(NamedTuple):
    """The function that turns a track's clips into model inputs, with its output type."""

    key: str
    """Identifies ``encode`` in cache keys."""
    encode: Callable[[np.ndarray], np.ndarray]
    """Maps (clips, memory + history + future, ...) to (clips, *shape)."""
    shape: tuple[int, ...]
    dtype: type


class Shard(NamedTuple):
    """The subset of episodes that one of ``shard_count`` workers encodes. The default contains all episodes."""

    shard_index: int = 0
    shard_count: int = 1

    def contains_episode(self, episode: int) -> bool:
        """Return whether the episode with index ``episode`` belongs to this shard."""
        return episode % self.shard_count == self.shard_index


class LatentCache:
    """Encodes and reads the clips of one track. An entry has all clips of a training segment, or one evaluation clip.

    Overlapping clips are encoded separately, because a causal autoencoder treats a video's first frame differently.
    """

    def __init__(self, clip_index: ClipIndex, name: str, track: Track, encoding: Encoding) -> None:
        self._clip_index = clip_index
        self._name = name
        self._track = track
        self._encoding = encoding
        self._elements_per_clip = int(np.prod(encoding.shape))
        self._locations: dict[ClipLocation, tuple[Path, int]] = {}
        """The file of each prepared clip, and the clip's index in that file."""

    def prepare_split(self, split: SplitName, shard: Shard) -> None:
        """Locate the clips of ``split`` that belong to ``shard``, and encode those that are not cached."""
        entries = [entry for entry in self._list_entries(split) if shard.contains_episode(entry[0])]
        results = parallel_map(lambda entry: self._prepare_entry(*entry), entries)
        list(progress.track_progress(results, f"encoding {self._name}", len(entries)))

    def __getitem__(self, table: np.ndarray) -> np.ndarray:
        """Return the encoded values (clips, *shape) of the prepared clips ``table`` (clips, 2)."""
        locations = [self._locations[episode, clip_start] for episode, clip_start in table.tolist()]
        return np.stack([self._read_clip(file, index) for file, index in locations])

    def cache_swapped(self, clip: ClipLocation, donor: ClipLocation) -> Path | None:
        """Encode the control for the joints of ``donor`` and the camera of ``clip``, and return its cache file.

        Returns None if the donor's own latents are that control.
        """
        if self._track.can_use_donor_track(clip, donor):
            return None

        def write_latents(directory: Path) -> None:
            latents = self._encoding.encode(self._track.compute_swapped_clip(clip, donor)[None])
            (directory / _LATENTS_FILE).write_bytes(latents.astype(self._encoding.dtype).tobytes())

        clip_keys = [self._compute_key(episode, [clip_start]) for episode, clip_start in (clip, donor)]
        key = cache.compute_digest("swapped actions", clip_keys)
        return cache.get_or_build("latents", key, write_latents) / _LATENTS_FILE

    def read_swapped(self, clip: ClipLocation, donor: ClipLocation) -> np.ndarray:
        """Return the latents of the control for the joints of ``donor`` and the camera of ``clip``."""
        file = self.cache_swapped(clip, donor)
        return self._read_clip(file, 0) if file else self._read_clip(*self._locations[donor])

    def _list_entries(self, split: SplitName) -> list[tuple[int, Sequence[int]]]:
        """Return the episode index and the clip starts of each cache entry of ``split``."""
        if split == "train":
            settings = self._clip_index.settings
            segments = self._clip_index.segments[split]
            return [(episode, get_clip_starts(start, stop, settings)) for episode, start, stop in segments]
        return [(episode, [clip_start]) for episode, clip_start in self._clip_index.get_clips(split).table.tolist()]

    def _read_clip(self, file: Path, index: int) -> np.ndarray:
        encoding = self._encoding
        offset = index * self._elements_per_clip * np.dtype(encoding.dtype).itemsize
        return np.fromfile(file, encoding.dtype, self._elements_per_clip, offset=offset).reshape(encoding.shape)

    def _compute_key(self, episode: int, clip_starts: Sequence[int]) -> str:
        data = self._clip_index.settings
        clip_shape = data.history, data.future, data.memory
        track_key = self._track.get_cache_key(episode)
        return cache.compute_digest(revisions.ENCODING, self._encoding.key, track_key, clip_shape, list(clip_starts))

    def _prepare_entry(self, episode: int, clip_starts: Sequence[int]) -> None:
        if len(clip_starts) == 1 and (location := self._find_in_episode_entry(episode, clip_starts[0])):
            self._locations[episode, clip_starts[0]] = location
            return
        key = self._compute_key(episode, clip_starts)
        file = cache.get_or_build("latents", key, partial(self._write_entry, episode, clip_starts)) / _LATENTS_FILE
        self._locations |= {(episode, clip_start): (file, index) for index, clip_start in enumerate(clip_starts)}

    def _find_in_episode_entry(self, episode: int, clip_start: int) -> tuple[Path, int] | None:
        """Return a clip's location in the entry of its whole episode, which exists if another run trained on it."""
        frame_count = self._clip_index.source.episodes[episode].frame_count
        all_starts = get_clip_starts(0, frame_count, self._clip_index.settings)
        # Training clips share inferred cameras. An evaluation clip's camera must come from its own history alone.
        if self._track.depends_on_clip or clip_start not in all_starts:
            return None
        directory = cache.find_entry("latents", self._compute_key(episode, all_starts))
        return (directory / _LATENTS_FILE, all_starts.index(clip_start)) if directory else None

    def _write_entry(self, episode: int, clip_starts: Sequence[int], directory: Path) -> None:
        batch_size = max(_MIN_CLIPS_PER_BATCH, _TARGET_FRAMES_PER_BATCH // self._clip_index.settings.clip_length)
        with (directory / _LATENTS_FILE).open("wb") as file:
            for offset in range(0, len(clip_starts), batch_size):
                clips = self._encode_clips(episode, clip_starts[offset : offset + batch_size])
                file.writelines(clip.tobytes() for clip in clips)

    def _encode_clips(self, episode: int, clip_starts: Sequence[int]) -> list[np.ndarray]:
        """Encode the clips, and reuse those that another run has cached as evaluation clips."""
        clips = {}
        if len(clip_starts) > 1 and not self._track.depends_on_clip:
            for clip_start in clip_starts:
                if directory := cache.find_entry("latents", self._compute_key(episode, [clip_start])):
                    clips[clip_start] = self._read_clip(directory / _LATENTS_FILE, 0)
        if uncached := [clip_start for clip_start in clip_starts if clip_start not in clips]:
            encoded = self._encoding.encode(self._track.compute_clips(episode, uncached))
            clips |= dict(zip(uncached, encoded.astype(self._encoding.dtype)))
        return [clips[clip_start] for clip_start in clip_starts]
