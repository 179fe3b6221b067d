"""Wan's VAE, with normalized latents."""

from typing import Any

import torch
from torch import Tensor

from ioi_lightning.backbone.autoencoder import Autoencoder


class WanAutoencoder(Autoencoder):
    """Wraps a frozen ``AutoencoderKLWan``. Latents are the posterior mode, standardized per channel."""

    mean: Tensor
    std: Tensor

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae.requires_grad_(False)
        self.vae.enable_slicing()
        config = self.vae.config
        self.temporal_stride = config.scale_factor_temporal
        self.register_buffer("mean", torch.tensor(config.latents_mean).view(-1, 1, 1, 1))
        self.register_buffer("std", torch.tensor(config.latents_std).view(-1, 1, 1, 1))

    def _encode(self, video: Tensor) -> Tensor:
        return (self.vae.encode(video.movedim(-1, 1)).latent_dist.mode() - self.mean) / self.std

    def _decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents * self.std + self.mean).sample.movedim(1, -1)
