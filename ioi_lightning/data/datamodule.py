"""The LightningDataModule that serves batches of encoded clips, with or without a Trainer."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader

from ioi_lightning.backbone.prompt_encoder import PromptEncoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.batch import Batch, GroundTruth, HeadBatch
from ioi_lightning.conditioner import Controls, Episode
from ioi_lightning.config.settings import MetricSettings
from ioi_lightning.controls.base import VectorControl
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.data.action_swap import NO_DONOR, select_donor_indices
from ioi_lightning.data.caches.encoder import TrackEncoder
from ioi_lightning.data.caches.latents import LatentCache, Shard
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.data.inputs import assemble_batch, build_ground_truth, build_head_batch
from ioi_lightning.data.samplers import EvaluationBatches, TrainingBatches
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.data.tracks import FRAMES, ClipLocation, Track
from ioi_lightning.runtime import progress

MIN_OBJECT_DISPLACEMENT = 0.05
"""Metres that an object must move during a clip's future frames to count as moved."""
_FIRST_OBJECT_LABEL = 2


class ClipDataModule(lightning.LightningDataModule):
    """Serves the clips of ``clip_index``. A split is encoded, or found in the cache, when it is first requested.

    Args:
        backbone: Provides the autoencoder and the text encoder.
        controls: The controls that each batch contains.
        prompts: One for each episode of ``clip_index.source``. Empty strings by default.
        seed: Seeds the order of the training clips.
        batch_size: The global training batch size. Defaults to ``data.batch_size``.
        metrics: The metrics and the batch size for evaluation.
        swapped_splits: The splits whose batches also have ``other_controls``, computed from another clip's actions.
        device: The device on which clips and prompts are encoded.
    """

    def __init__(
        self,
        clip_index: ClipIndex,
        backbone: BackboneSource,
        controls: ControlSet,
        prompts: Sequence[str] = (),
        seed: int = 0,
        batch_size: int | None = None,
        metrics: MetricSettings | None = None,
        swapped_splits: Collection[SplitName] = (),
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.clip_index = clip_index
        self.controls = controls
        self.prompts = prompts or [""] * len(clip_index.source.episodes)
        self.seed = seed
        self.batch_size = batch_size or clip_index.settings.batch_size
        self.metrics = metrics or MetricSettings()
        self.swapped_splits = swapped_splits
        self.prompt_embeddings = PromptEncoder(backbone, self.prompts, device)
        self.tracks = {FRAMES: Track(clip_index)}
        self.tracks |= {name: Track(clip_index, part) for name, part in controls.parts.items()}
        self._encoder = TrackEncoder(backbone, clip_index.settings, device)
        video_encoding = self._encoder.get_video_encoding()
        self._latents = {}
        for name, track in self.tracks.items():
            part = controls.parts.get(name)
            if isinstance(part, VectorControl):
                encoding = self._encoder.get_vector_encoding(part.width)
            else:
                encoding = video_encoding
            self._latents[name] = LatentCache(clip_index, name, track, encoding)
        self._prepared_splits: set[SplitName] = set()
        self._donor_indices: dict[SplitName, np.ndarray] = {}

    def prepare_splits(self, *splits: SplitName) -> None:
        """Make all clips of ``splits`` readable, and encode those that are not cached."""
        self.encode_shard([split for split in splits if split not in self._prepared_splits], Shard())
        self._prepared_splits.update(splits)

    def encode_shard(self, splits: Sequence[SplitName], shard: Shard) -> None:
        """Encode into the cache the clips of ``splits`` whose episodes belong to ``shard``."""
        for split in splits:
            episodes = self.clip_index.get_clips(split).table[:, 0].tolist()
            self.clip_index.store.prepare_episodes(filter(shard.contains_episode, episodes))
            for latents in self._latents.values():
                latents.prepare_split(split, shard)
            if split in self.swapped_splits:
                self._encode_swapped(split, shard)
        self._encoder.release_autoencoder()

    def _encode_swapped(self, split: SplitName, shard: Shard) -> None:
        clip_count = len(self.clip_index.get_clips(split).table)
        all_pairs = self.pair_with_donors(split, np.arange(clip_count))
        pairs = [(clip, donor) for clip, donor in all_pairs if shard.contains_episode(clip[0])]
        for name, part in self.controls.parts.items():
            if part.calibrated or self.tracks[name].depends_on_clip:
                for clip, donor in progress.track_progress(pairs, f"encoding {name} with swapped actions", len(pairs)):
                    self._latents[name].cache_swapped(clip, donor)

    def _get_donor_indices(self, split: SplitName) -> np.ndarray:
        """Return each clip's donor. It depends on the joints alone, so it is the same for every arm."""
        if split not in self._donor_indices:
            actions = [
                self.clip_index.store.read_joints(episode)[self._get_future_slice(clip_start)]
                for episode, clip_start in self.clip_index.get_clips(split).table.tolist()
            ]
            self._donor_indices[split] = select_donor_indices(np.stack(actions))
        return self._donor_indices[split]

    def pair_with_donors(self, split: SplitName, clip_indices: np.ndarray) -> list[tuple[ClipLocation, ClipLocation]]:
        """Return each clip with its donor. A clip without a donor is paired with itself, to keep the batch size."""
        table = self.clip_index.get_clips(split).table
        donor_indices = self._get_donor_indices(split)[clip_indices]
        clips = table[clip_indices].tolist()
        donors = table[np.where(donor_indices == NO_DONOR, clip_indices, donor_indices)].tolist()
        return [(tuple(clip), tuple(donor)) for clip, donor in zip(clips, donors)]

    def get_batch(self, split: SplitName, clip_indices: np.ndarray, ids: Sequence[int]) -> Batch:
        """Return a batch without ground truth.

        Args:
            clip_indices: (B,) indices into the clip table of ``split``.
            ids: The noise seed of each clip.
        """
        self.prepare_splits(split)
        table = self.clip_index.get_clips(split).table[clip_indices]
        text = self.prompt_embeddings([self.prompts[episode] for episode in table[:, 0]])
        context_frames = self._read_context_frames(table)
        encoded = {name: torch.from_numpy(latents[table]).float() for name, latents in self._latents.items()}
        batch = assemble_batch([int(clip_id) for clip_id in ids], encoded, self.controls, text, context_frames)
        seeds = [(self.seed, clip_id) for clip_id in batch.ids] if split == "train" else []
        return batch._replace(head=self._build_head_batch([(tuple(clip), None) for clip in table.tolist()], seeds))

    def _build_head_batch(
        self, pairs: Sequence[tuple[ClipLocation, ClipLocation | None]], seeds: Sequence[Sequence[int]] = ()
    ) -> HeadBatch | None:
        """Return the head's data for ``pairs`` of a clip and an optional donor, or None if there is no head."""
        if not self.controls.head_frames:
            return None
        clip_inputs = []
        future_frames = []
        for clip, donor in pairs:
            episode, clip_start = clip
            names = self.controls.video_names
            clip_inputs.append({name: self.tracks[name].read_clip_inputs(clip, donor) for name in names})
            future_frames.append(self.clip_index.store.read_frames(episode)[self._get_future_slice(clip_start)])
        return build_head_batch(self.controls, clip_inputs, future_frames, seeds)

    def _read_context_frames(self, table: np.ndarray) -> np.ndarray:
        """Return (B, memory + history, H, W, 3) uint8 for the clips ``table`` (B, 2)."""
        settings = self.clip_index.settings
        store = self.clip_index.store
        episodes = table[:, 0].tolist()
        frame_indices = get_clip_frame_indices(table[:, 1], settings)[:, : -settings.future].tolist()
        return np.stack([store.read_frames(episode)[indices] for episode, indices in zip(episodes, frame_indices)])

    def iter_training_episodes(self) -> Iterator[Episode]:
        """Yield each training segment lazily, with its standardized vector controls."""
        store = self.clip_index.store
        vector_tracks = [self.tracks[name] for name in self.controls.parts if name not in self.controls.video_names]
        for episode, start, stop in self.clip_index.segments["train"]:
            frame_indices = np.arange(start, stop)
            columns = [np.empty((len(frame_indices), 0), np.float32)]  # There may be no vector controls.
            columns += [track.compute_values(episode, frame_indices, start) for track in vector_tracks]
            frames = store.read_frames(episode)[start:stop]
            joints = store.read_joints(episode)[start:stop]
            yield Episode(frames, joints, vectors=torch.from_numpy(np.concatenate(columns, 1)))

    def get_evaluation_batch(self, split: SplitName, clip_indices: np.ndarray) -> Batch:
        """Return the clips ``clip_indices`` (B,) of ``split``, with ground truth and fixed noise seeds."""
        table, first_id = self.clip_index.get_clips(split)
        batch = self.get_batch(split, clip_indices, (first_id + clip_indices).tolist())
        truths = [self.read_ground_truth(episode, clip_start) for episode, clip_start in table[clip_indices].tolist()]
        if split not in self.swapped_splits:
            return batch._replace(truth=truths)
        has_donors = (self._get_donor_indices(split)[clip_indices] != NO_DONOR).tolist()
        truths = [truth._replace(has_other_actions=has_donor) for truth, has_donor in zip(truths, has_donors)]
        pairs = self.pair_with_donors(split, clip_indices)
        other_controls = self._read_swapped_controls(pairs)
        return batch._replace(truth=truths, other_controls=other_controls, other_head=self._build_head_batch(pairs))

    def _read_swapped_controls(self, pairs: Sequence[tuple[ClipLocation, ClipLocation]]) -> Controls:
        tracks = {}
        for name in self.controls.parts:
            latents = np.stack([self._latents[name].read_swapped(clip, donor) for clip, donor in pairs])
            tracks[name] = torch.from_numpy(latents).float()
        return Controls(self.controls.gather_parts(tracks))

    def _get_future_slice(self, clip_start: int) -> slice:
        settings = self.clip_index.settings
        return slice(clip_start + settings.history, clip_start + settings.clip_length)

    def read_ground_truth(self, episode: int, clip_start: int, future_count: int | None = None) -> GroundTruth:
        """Return the ground truth of a clip with ``future_count`` future frames, by default ``data.future``."""
        store = self.clip_index.store
        settings = self.clip_index.settings
        history = slice(clip_start, clip_start + settings.history)
        future_count = future_count or settings.future
        arrays = store.read_frames(episode), store.read_joints(episode), store.read_calibration(episode)
        truth = build_ground_truth(*arrays, history, future_count, store.read_array(episode, "labels"))
        object_positions = store.read_array(episode, "objects")
        if truth.labels is None or object_positions is None:
            return truth
        last = history.stop - 1
        displacements = np.linalg.norm(object_positions[last + future_count] - object_positions[last], axis=1)
        moved_label_mask = torch.zeros(256, dtype=torch.bool)
        object_labels = slice(_FIRST_OBJECT_LABEL, _FIRST_OBJECT_LABEL + len(displacements))
        moved_label_mask[object_labels] = torch.from_numpy(displacements > MIN_OBJECT_DISPLACEMENT)
        return truth._replace(moved_label_mask=moved_label_mask)

    def _build_dataloader(self, batches: TrainingBatches | EvaluationBatches) -> DataLoader[Any]:
        self.prepare_splits(batches.split)
        return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)

    def train_dataloader(self) -> DataLoader[Any]:
        """Return a loader of shuffled training batches."""
        return self._build_dataloader(TrainingBatches(self))

    def val_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the validation clips, with ground truth."""
        return self._build_dataloader(EvaluationBatches(self, "validation"))

    def test_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the test clips, with ground truth."""
        return self._build_dataloader(EvaluationBatches(self, "test"))

    def predict_dataloader(self) -> DataLoader[Any]:
        """Return a loader of the test clips, for ``Trainer.predict``."""
        return self._build_dataloader(EvaluationBatches(self, "test"))
