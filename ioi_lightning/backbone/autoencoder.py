"""The base class of video autoencoders, which map uint8 video (B, T, H, W, 3) to normalized latents (B, C, F, h, w)."""

import torch
from torch import Tensor, nn

from ioi_lightning.errors import InputError


class Autoencoder(nn.Module):
    """A causal video autoencoder. Subclasses implement ``_encode`` and ``_decode`` for pixel values in [-1, 1].

    The first latent frame encodes the first video frame, and each later one encodes ``temporal_stride`` video frames.
    History and future are therefore encoded and decoded as one clip. Autocast is disabled throughout.
    """

    temporal_stride: int

    def get_trained_state(self) -> dict[str, Tensor]:
        """Return the weights that were trained for one world model. Its exports and checkpoints store them."""
        return {}

    def load_trained_state(self, state: dict[str, Tensor]) -> None:
        """Restore a non-empty result of ``get_trained_state``."""
        raise InputError(f"The model stores autoencoder weights, but {type(self).__name__} has no trained state.")

    @torch.no_grad()
    def encode(self, video: Tensor, memory: int = 0) -> Tensor:
        """Encode ``video``. Its first ``memory`` frames are not consecutive, so each is encoded separately."""
        if memory:
            segments = video.tensor_split(list(range(1, memory + 1)), 1)
            return torch.cat([self.encode(segment) for segment in segments], 2)
        frame_count = video.shape[1]
        if remainder := (frame_count - 1) % self.temporal_stride:
            valid_count = frame_count - remainder
            raise InputError(
                f"The autoencoder would drop {remainder} of {frame_count} frames. "
                f"Pass {valid_count} or {valid_count + self.temporal_stride}."
            )
        with torch.autocast(video.device.type, enabled=False):
            return self._encode(video / 127.5 - 1)

    def decode(self, latents: Tensor) -> Tensor:
        """Decode all frames of ``latents``, without using context frames."""
        return _to_uint8(self.decode_values(latents))

    @torch.no_grad()
    def decode_values(self, latents: Tensor) -> Tensor:
        """Return the frames of ``decode`` in [-1, 1], without rounding or checking them."""
        with torch.autocast("cpu" if latents.is_meta else latents.device.type, enabled=False):
            return self._decode(latents.float())

    @torch.no_grad()
    def decode_future(self, latents: Tensor, context_frames: Tensor, memory: int = 0) -> Tensor:
        """Decode the future frames (B, future, H, W, 3) of a clip.

        Args:
            latents: (B, C, F, h, w) of the whole clip: memory, history and future.
            context_frames: (B, memory + history, H, W, 3) uint8.
            memory: The number of memory frames.
        """
        with torch.autocast(latents.device.type, enabled=False):
            return _to_uint8(self._decode_future(latents.float(), context_frames, memory))

    def _decode_future(self, latents: Tensor, context_frames: Tensor, memory: int) -> Tensor:
        """Decode the future frames in [-1, 1]. A subclass may use the pixels of ``context_frames`` to refine them."""
        history_length = context_frames.shape[1] - memory
        return self._decode(latents[:, :, memory:])[:, history_length:]

    def _encode(self, video: Tensor) -> Tensor:
        raise NotImplementedError

    def _decode(self, latents: Tensor) -> Tensor:
        raise NotImplementedError


def _to_uint8(video: Tensor) -> Tensor:
    if not video.isfinite().all():
        raise FloatingPointError("The predicted video is not finite: the model has diverged. Lower model.lr.")
    return ((video + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
