"""A patch-wise PCA autoencoder, which replaces Wan's VAE in the small backbone so that it trains on a CPU."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.backbone.tiny.patch_networks import PatchNetworks
from ioi_lightning.backbone.tiny.refiner import FineTunedRefiner, Refiner, RefinerInputs
from ioi_lightning.errors import InputError
from ioi_lightning.kernels.linear import linear

_REFINER_BATCH_PIXELS = 2**16


class PatchAutoencoder(Autoencoder):
    """Project space-time patches onto their principal components.

    The optional ``networks`` add nonlinear corrections per patch, and the optional ``refiner`` sharpens future frames.
    A flattened patch has P = temporal_stride * spatial_stride**2 * 3 values.

    Args:
        temporal_stride: The length of a patch, in frames.
        spatial_stride: The side length of a patch, in pixels.
        mean: (P,) the mean patch.
        basis: (P, C) maps centered patches to latents.
        dual: (C, P) the dual basis, which maps latents to centered patches.
    """

    mean: Tensor
    basis: Tensor
    dual: Tensor

    def __init__(self, temporal_stride: int, spatial_stride: int, mean: Tensor, basis: Tensor, dual: Tensor) -> None:
        super().__init__()
        self.temporal_stride = temporal_stride
        self.spatial_stride = spatial_stride
        self.networks: PatchNetworks | None = None
        self.refiner: Refiner | None = None
        for name, tensor in {"mean": mean, "basis": basis, "dual": dual}.items():
            self.register_buffer(name, tensor.float().contiguous())

    @classmethod
    def fit(
        cls,
        clips: Iterable[Tensor],
        temporal_stride: int,
        spatial_stride: int,
        channels: int,
        chroma_weight: float = 1.0,
    ) -> PatchAutoencoder:
        """Fit a weighted PCA with ``channels`` components to uint8 ``clips`` (T, H, W, 3), in one streaming pass.

        Chroma errors are scaled by ``chroma_weight`` relative to luminance errors.
        """
        patch_dim = temporal_stride * spatial_stride**2 * 3
        if channels > patch_dim:
            raise InputError(f"backbone.small.codec_channels is {channels}, but a patch has only {patch_dim} values.")
        patch_count = 0
        patch_sum = torch.zeros(patch_dim).double()
        outer_product_sum = torch.zeros(patch_dim, patch_dim).double()
        for clip in clips:
            patches = _extract_patches(clip[None] / 127.5 - 1, temporal_stride, spatial_stride).flatten(0, -2)
            patch_count += len(patches)
            patch_sum += patches.sum(0)
            outer_product_sum += patches.T @ patches
        mean = patch_sum / patch_count
        covariance = outer_product_sum / patch_count - mean.outer(mean)

        luminance_projection = torch.full((3, 3), 1 / 3).double()
        color_weighting = luminance_projection + chroma_weight * (torch.eye(3) - luminance_projection)
        weighting = torch.kron(torch.eye(patch_dim // 3), color_weighting)
        eigenvalues, eigenvectors = torch.linalg.eigh(weighting @ covariance @ weighting)
        components = eigenvectors.flip(1)[:, :channels]
        # All channels share one scale, so that the latent loss weights errors as PSNR does. Whitening was no better.
        scale = eigenvalues.flip(0)[:channels].mean().clamp(min=1e-8).sqrt()
        basis = weighting @ components / scale
        dual = torch.linalg.solve(weighting, components).T * scale
        return cls(temporal_stride, spatial_stride, mean, basis, dual)

    @classmethod
    def build_untrained(
        cls, temporal_stride: int, spatial_stride: int, channels: int, networks_width: int
    ) -> PatchAutoencoder:
        """Return an autoencoder with a zero basis and no refiner. With ``networks_width=0``, it has no networks."""
        patch_dim = temporal_stride * spatial_stride**2 * 3
        basis = torch.zeros(patch_dim, channels)
        autoencoder = cls(temporal_stride, spatial_stride, torch.zeros(patch_dim), basis, basis.T)
        if networks_width:
            autoencoder.networks = PatchNetworks(patch_dim, channels, networks_width)
        return autoencoder

    def save(self, directory: Path) -> None:
        """Write the config, the PCA, and the networks in float16. The stored names are part of the fingerprint."""
        directory.mkdir(parents=True, exist_ok=True)
        config = {
            "_class_name": "PatchCodec",
            "scale_factor_temporal": self.temporal_stride,
            "scale_factor_spatial": self.spatial_stride,
            "z_dim": self.basis.shape[1],
        }
        for stored_name, network in {"networks": self.networks, "restorer": self.refiner}.items():
            if network:
                config[f"{stored_name}_width"] = network.width
                weights = {key: weight.half().contiguous() for key, weight in network.state_dict().items()}
                save_file(weights, directory / f"{stored_name}.safetensors")
        (directory / "config.json").write_text(json.dumps(config))
        save_file(dict(self.named_buffers(recurse=False)), directory / "codec.safetensors")

    @classmethod
    def load(cls, directory: Path) -> PatchAutoencoder:
        """Load a frozen autoencoder from a ``directory`` that ``save`` wrote."""
        config = json.loads((directory / "config.json").read_text())
        buffers = load_file(directory / "codec.safetensors")
        autoencoder = cls(config["scale_factor_temporal"], config["scale_factor_spatial"], **buffers)
        if width := config.get("networks_width"):
            networks = PatchNetworks(len(autoencoder.mean), config["z_dim"], width)
            autoencoder.networks = _load_frozen_weights(networks, directory / "networks.safetensors")
        if width := config.get("restorer_width"):
            autoencoder.refiner = _load_frozen_weights(Refiner(width), directory / "restorer.safetensors")
        return autoencoder

    def get_trained_state(self) -> dict[str, Tensor]:
        return self.refiner.state_dict() if isinstance(self.refiner, FineTunedRefiner) else {}

    def load_trained_state(self, state: dict[str, Tensor]) -> None:
        refiner = self.refiner if isinstance(self.refiner, FineTunedRefiner) else attach_fine_tuned_refiner(self)
        refiner.load_state_dict(state)

    def project_patches(self, patches: Tensor) -> Tensor:
        """Return the PCA coefficients (..., C) of ``patches`` (..., P)."""
        return linear(patches - self.mean, self.basis.T)

    def encode_patches(self, patches: Tensor) -> Tensor:
        """Return the latents (..., C) of ``patches`` (..., P), including the learned correction."""
        latents = self.project_patches(patches)
        return latents + self.networks.encoder(patches - self.mean) if self.networks else latents

    def decode_patches(self, latents: Tensor) -> Tensor:
        """Return the patches (..., P) of ``latents`` (..., C), including the learned correction."""
        patches = latents @ self.dual + self.mean
        return patches + self.networks.decoder(latents) if self.networks else patches

    def select_reference_frame(
        self, latents: Tensor, context_frames: Tensor, memory: int
    ) -> tuple[Tensor, int, Tensor]:
        """Return the arguments of ``build_refiner_inputs`` for those of ``decode_future``.

        The reference is the first context frame for a ``FineTunedRefiner``, and otherwise the last.
        """
        history_length = context_frames.shape[1] - memory
        if not isinstance(self.refiner, FineTunedRefiner):
            return latents[:, :, memory:], history_length, context_frames[:, -1] / 127.5 - 1
        context_latent_count = memory + 1 + (history_length - 1) // self.temporal_stride
        first_and_future = torch.cat([latents[:, :, :1], latents[:, :, context_latent_count:]], 2)
        return first_and_future, 1, context_frames[:, 0] / 127.5 - 1

    def build_refiner_inputs(self, latents: Tensor, history_length: int, reference: Tensor) -> RefinerInputs:
        """Decode ``latents``, and return the refiner's inputs for the B * future frames after the history.

        Args:
            latents: (B, C, F, h, w) of one continuous video per clip.
            history_length: The number of leading video frames that are not refined.
            reference: (B, H, W, 3) the original pixels of the last of those frames, from -1 to 1.
        """
        video = self._decode(latents).movedim(-1, 2).contiguous()  # B T 3 H W
        future = video[:, history_length:]
        groups = future.unflatten(1, (-1, self.temporal_stride))
        previous_frames = torch.cat([groups[:, :, :1], groups[:, :, :-1]], 2).flatten(1, 2)
        next_frames = torch.cat([groups[:, :, 1:], groups[:, :, -1:]], 2).flatten(1, 2)
        references = reference.movedim(-1, 1)[:, None].expand_as(future)
        decoded_references = video[:, history_length - 1, None].expand_as(future)
        inputs = future, previous_frames, next_frames, references, decoded_references
        return RefinerInputs(*(frames.flatten(0, 1) for frames in inputs))

    def _decode_future(self, latents: Tensor, context_frames: Tensor, memory: int) -> Tensor:
        if not self.refiner:
            return super()._decode_future(latents, context_frames, memory)
        inputs = self.build_refiner_inputs(*self.select_reference_frame(latents, context_frames, memory))
        batch_size = max(1, _REFINER_BATCH_PIXELS // context_frames.shape[2:4].numel())
        batches = zip(*(frames.split(batch_size) for frames in inputs))
        refined = torch.cat([self.refiner(RefinerInputs(*batch)) for batch in batches])
        return refined.movedim(1, -1).unflatten(0, (len(latents), -1))

    def _encode(self, video: Tensor) -> Tensor:
        patches = _extract_patches(video, self.temporal_stride, self.spatial_stride)
        return self.encode_patches(patches).movedim(-1, 1)

    def _decode(self, latents: Tensor) -> Tensor:
        patch_shape = self.temporal_stride, self.spatial_stride, self.spatial_stride, 3
        patches = self.decode_patches(latents.movedim(1, -1)).unflatten(-1, patch_shape)  # B F h w t y x 3
        video = patches.permute(0, 1, 4, 2, 5, 3, 6, 7).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        return video[:, self.temporal_stride - 1 :]


def attach_fine_tuned_refiner(autoencoder: Autoencoder) -> FineTunedRefiner:
    """Replace ``autoencoder.refiner`` by a frozen ``FineTunedRefiner`` that is initialized from it, and return that."""
    assert isinstance(autoencoder, PatchAutoencoder) and autoencoder.refiner
    refiner = FineTunedRefiner(autoencoder.refiner).requires_grad_(False)
    autoencoder.refiner = refiner
    return refiner


def _load_frozen_weights[Network: nn.Module](network: Network, path: Path) -> Network:
    network.load_state_dict(load_file(path))
    return network.requires_grad_(False)


def _extract_patches(video: Tensor, temporal_stride: int, spatial_stride: int) -> Tensor:
    """Rearrange ``video`` (B, T, H, W, 3) to (B, F, h, w, P), repeating the first frame to fill its patches."""
    video = torch.cat([video[:, :1].expand(-1, temporal_stride - 1, -1, -1, -1), video], 1)
    video = video.unflatten(3, (-1, spatial_stride)).unflatten(2, (-1, spatial_stride))
    video = video.unflatten(1, (-1, temporal_stride))  # B F t h y w x 3
    return video.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4)
