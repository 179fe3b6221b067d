"""Encodes tracks into model inputs: videos with the autoencoder, and vectors by selecting frames."""

import threading

import numpy as np
import torch

from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.caches.latents import Encoding
from ioi_lightning.storage import revisions


class TrackEncoder:
    """Provides each track's ``Encoding``. The autoencoder is loaded on the first cache miss, and kept until release."""

    def __init__(self, backbone: BackboneSource, data: DataSettings, device: str) -> None:
        self._backbone = backbone
        self._data = data
        self._device = device
        self._autoencoder: Autoencoder | None = None
        self._lock = threading.Lock()

    def get_video_encoding(self) -> Encoding:
        """Return the encoding from uint8 frames to float16 latents (C, F, h, w)."""
        geometry = self._backbone.geometry
        shape = (geometry.channels, *geometry.get_latent_shape(self._data))
        revision_names = self._backbone.autoencoder_type.encoder_revisions
        key = revisions.apply_revisions(self._backbone.encoder_digest, *revision_names)
        return Encoding(key, self._encode, shape, np.float16)

    def get_vector_encoding(self, width: int) -> Encoding:
        """Return the encoding that aligns per-frame vectors of size ``width`` with the latent frames."""
        frame_indices = self._backbone.geometry.get_control_frame_indices(self._data)
        shape = (len(frame_indices), width)
        return Encoding(str(frame_indices), lambda clips: clips[:, frame_indices], shape, np.float32)

    def release_autoencoder(self) -> None:
        """Free the autoencoder's memory. It is loaded again if needed."""
        self._autoencoder = None

    def _encode(self, clips: np.ndarray) -> np.ndarray:
        with self._lock:
            if self._autoencoder is None:
                self._autoencoder = self._backbone.load_autoencoder().to(self._device)
            videos = torch.from_numpy(clips).to(self._device)
            return self._autoencoder.encode(videos, self._data.memory).cpu().numpy()
