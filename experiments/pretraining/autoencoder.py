"""Fit the patch autoencoder's principal components to the training clips, and train its networks on single patches."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.pretraining.task import TrainingTask, run_training_task
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder
from ioi_lightning.backbone.tiny.initialization import fit_patch_autoencoder
from ioi_lightning.backbone.tiny.patch_networks import PatchNetworks
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.tracks import Track
from ioi_lightning.runtime import progress

_PCA_CLIP_COUNT = 400
_MAX_PIXEL_COUNT = 2**28
"""Limits the clips that are held in memory, at three bytes per pixel."""
_BATCH_SIZE = 1024
_LR = 4e-3
_CHROMA_WEIGHT = 12.0
"""Emphasizes small objects, which differ from the background mostly in color."""
_LATENT_REGULARIZATION_WEIGHT = 0.01
"""Keeps the latents near the PCA projection, so that interpolating latents approximately interpolates patches."""
_MAX_NOISE_STD = 0.08
_STATIC_PATCH_FRACTION = 0.05
"""The fraction of patches that repeat a single frame, as the first latent frame of a clip does."""


def pretrain_autoencoder(plan: Plan, initial_backbone: BackboneSource | None, output_directory: Path) -> None:
    """Train the autoencoder, and write it to ``output_directory / "vae"``.

    Args:
        initial_backbone: Provides the initial weights. Its principal components are kept, because its transformer was
            trained on them. If None, they are fitted to the training clips.
    """
    small = plan.config.backbone.small
    clip_index = plan.clip_index
    if initial_backbone:
        autoencoder = PatchAutoencoder.load(initial_backbone.directory / "vae")
        autoencoder.refiner = None
    else:
        autoencoder = fit_patch_autoencoder(small, _sample_clips(clip_index, _PCA_CLIP_COUNT))

    if small.codec_steps:
        if autoencoder.networks is None:
            autoencoder.networks = PatchNetworks(len(autoencoder.mean), small.codec_channels, small.codec_width)
        autoencoder.to(hardware.resolve_device(plan.config.trainer))
        pixels_per_clip = clip_index.settings.clip_length * math.prod(clip_index.settings.size)
        max_clip_count = max(1, _MAX_PIXEL_COUNT // pixels_per_clip)
        clips = list(_sample_clips(clip_index, min(max_clip_count, 4 * small.codec_steps)))
        sampler = PatchSampler(clips, autoencoder.temporal_stride, autoencoder.spatial_stride)
        compute_loss = partial(_compute_loss, autoencoder, sampler)
        task = TrainingTask("training the autoencoder", autoencoder.networks, compute_loss, small.codec_steps, _LR)
        run_training_task(task, plan.config.trainer, output_directory)
    autoencoder.cpu().save(output_directory / "vae")


def _sample_clips(clip_index: ClipIndex, max_count: int) -> Iterator[Tensor]:
    """Return an iterator over a fixed random subset of the training clips, each (T, H, W, 3) in uint8."""
    table = clip_index.get_clips("train").table
    rows = table[np.random.default_rng(0).permutation(len(table))[:max_count]]
    clip_index.store.prepare_episodes(rows[:, 0].tolist())
    track = Track(clip_index)
    tracked_rows = progress.track_progress(rows, "fitting the autoencoder", len(rows))
    return (torch.from_numpy(track.compute_clip(*row)) for row in tracked_rows)


class PatchSampler:
    """Importance sampler of spatiotemporal patches, which favors changes over time, especially in color.

    Args:
        clips: Videos of equal shape (T, H, W, 3), in uint8.
        temporal_stride: The number of frames in a patch.
        patch_size: The height and width of a patch, in pixels.
    """

    def __init__(self, clips: list[Tensor], temporal_stride: int, patch_size: int) -> None:
        self._clips = clips
        self._temporal_stride = temporal_stride
        self._patch_size = patch_size
        weights = torch.stack([self._compute_weights(clip) for clip in clips])
        self._grid_shape = weights.shape
        self._cumulative_weights = weights.flatten().double().cumsum(0)

    def _compute_weights(self, clip: Tensor) -> Tensor:
        """Return the unnormalized probability of each cell of the patch grid, as (frame groups, rows, columns)."""
        difference = (clip[:: self._temporal_stride] / 127.5).diff(dim=0)
        chroma_difference = difference - difference.mean(-1, keepdim=True)
        energies = torch.stack([difference.square().mean(-1), chroma_difference.square().mean(-1)])
        total_energy, chroma_energy = F.avg_pool2d(energies, self._patch_size)
        return (0.03 + 0.6 * total_energy.sqrt() + 50 * chroma_energy).clamp(max=2)

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """Return flattened patches (count, temporal_stride * patch_size**2 * 3) in [-1, 1]."""
        size = self._patch_size
        # Select grid cells by inverse transform sampling, and jitter each by up to half a patch.
        quantiles = self._cumulative_weights[-1] * torch.rand(count, dtype=torch.float64, generator=generator)
        flat_indices = torch.searchsorted(self._cumulative_weights, quantiles)
        clip_indices, group_indices, rows, columns = torch.unravel_index(flat_indices, self._grid_shape)
        jitter = torch.randint(size, (count, 2), generator=generator) - size // 2
        corners = size * torch.stack([rows, columns], 1) + jitter
        max_corner = torch.tensor(self._clips[0].shape[1:3]) - size
        corners = corners.clamp(min=0).minimum(max_corner)
        start_frames = 1 + self._temporal_stride * group_indices

        patches = np.empty((count, self._temporal_stride, size, size, 3), np.uint8)
        positions = zip(clip_indices.tolist(), start_frames.tolist(), corners.tolist())
        for index, (clip_index, start, (top, left)) in enumerate(positions):
            frame_count = 1 if index < _STATIC_PATCH_FRACTION * count else self._temporal_stride
            clip = self._clips[clip_index].numpy()
            patches[index] = clip[start : start + frame_count, top : top + size, left : left + size]
        return torch.from_numpy(patches).flatten(1).float().div_(127.5).sub_(1)


def _compute_loss(autoencoder: PatchAutoencoder, sampler: PatchSampler, generator: torch.Generator) -> Tensor:
    """Return the chroma-weighted reconstruction loss. The latents are noised, because predicted latents are inexact."""
    patches = sampler.sample(_BATCH_SIZE, generator).to(autoencoder.mean.device)
    latents = autoencoder.encode_patches(patches).float()
    noise_std = _MAX_NOISE_STD * torch.rand(_BATCH_SIZE, 1, generator=generator)
    noise = noise_std * torch.randn(latents.shape, generator=generator)
    errors = (autoencoder.decode_patches(latents + noise.to(latents)) - patches).view(-1, 3)
    mse = errors.square().mean()
    luma_mse = ((errors[:, 0] + errors[:, 1] + errors[:, 2]) / 3).square().mean()
    regularization = (latents - autoencoder.project_patches(patches)).square().mean()
    return mse + _CHROMA_WEIGHT * (mse - luma_mse) + _LATENT_REGULARIZATION_WEIGHT * regularization
