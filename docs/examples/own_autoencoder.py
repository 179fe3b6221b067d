"""Stable Diffusion's image VAE as a backbone's autoencoder, which encodes each frame separately."""

from pathlib import Path

from diffusers import AutoencoderKL
from torch import Tensor

from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.backbone.family import AutoencoderType


class ImageAutoencoder(Autoencoder):
    temporal_stride = 1

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.vae = AutoencoderKL.from_pretrained(directory, use_safetensors=True).requires_grad_(False)

    def _encode(self, video: Tensor) -> Tensor:
        images = video.flatten(0, 1).movedim(-1, 1)  # from (B, T, H, W, 3), with values from -1 to 1
        latents = self.vae.encode(images).latent_dist.mode() * self.vae.config.scaling_factor
        return latents.unflatten(0, video.shape[:2]).transpose(1, 2)  # (B, C, T, h, w)

    def _decode(self, latents: Tensor) -> Tensor:
        images = self.vae.decode(latents.transpose(1, 2).flatten(0, 1) / self.vae.config.scaling_factor).sample
        return images.movedim(1, -1).unflatten(0, (len(latents), -1))


IMAGE_AUTOENCODER = AutoencoderType(
    class_name="AutoencoderKL",
    load=ImageAutoencoder,
    config_defaults={"scale_factor_temporal": 1, "scale_factor_spatial": 8, "z_dim": 4},
)
