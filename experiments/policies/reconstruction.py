"""Autoencoder reconstructions of true videos: a model's output if it predicted every latent exactly."""

import numpy as np
import torch

from ioi_lightning.models.world_model import WorldModel


def reconstruct_videos(model: WorldModel, videos: np.ndarray) -> np.ndarray:
    """Encode and decode uint8 ``videos`` (B, T, H, W, 3) with the model's autoencoder, one chunk at a time.

    As in a rollout, the first frame is unchanged, and each chunk's history consists of earlier decoded frames.
    """
    data = model.data
    true_frames = torch.from_numpy(videos).to(model.device)
    frame_count = true_frames.shape[1]
    decoded_frames = true_frames[:, [0] * data.history]
    memory_count = min(1, data.memory)  # No autoencoder reads more than the first memory frame.
    for start in range(1, frame_count, data.future):
        context_frames = torch.cat([true_frames[:, :memory_count], decoded_frames[:, -data.history :]], 1)
        frame_indices = np.minimum(np.arange(start, start + data.future), frame_count - 1)
        latents = model.autoencoder.encode(torch.cat([context_frames, true_frames[:, frame_indices]], 1), memory_count)
        decoded_chunk = model.autoencoder.decode_future(latents, context_frames, memory_count)
        decoded_frames = torch.cat([decoded_frames, decoded_chunk], 1)
    return decoded_frames[:, data.history - 1 :][:, :frame_count].cpu().numpy()
