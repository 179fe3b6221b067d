"""Sample training pairs for a refiner: frames decoded from a model's predicted latents, and the true frames."""

import numpy as np
import torch
from torch import Tensor

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder
from ioi_lightning.backbone.tiny.refiner import RefinerInputs
from ioi_lightning.batch import Batch
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.models import flow_matching
from ioi_lightning.models.world_model import WorldModel

_CLIP_COUNT = 4
_PREDICTED_CLIP_COUNT = 3
"""The number of clips whose future latents are predicted. The other clips keep their true latents."""
_FRAME_COUNT = 16


@torch.no_grad()
def sample_refiner_inputs(
    model: WorldModel, data: ClipDataModule, flow_shift: float, generator: torch.Generator, batch_multiplier: int = 1
) -> tuple[RefinerInputs, Tensor]:
    """Sample future frames of random training clips.

    Args:
        flow_shift: The shift of the flow time. A higher value adds more noise before the model denoises the latents.
        generator: A CPU generator.
        batch_multiplier: Multiplies the number of clips and frames.

    Returns:
        The refiner's inputs and the target frames. Each tensor is (N, 3, H, W) in [-1, 1].
    """
    table = data.clip_index.get_clips("train").table
    clip_indices = torch.randint(len(table), (batch_multiplier * _CLIP_COUNT,), generator=generator).numpy()
    batch = data.get_batch("train", clip_indices, clip_indices.tolist())
    latents = batch.latents.to(model.device)
    future_length = model.data.future // model.geometry.temporal_stride
    predicted_count = batch_multiplier * _PREDICTED_CLIP_COUNT
    predicted_latents = _predict_clean_latents(model, batch, predicted_count, flow_shift, generator)
    latents[:predicted_count, :, -future_length:] = predicted_latents[:, :, -future_length:]

    autoencoder = model.autoencoder
    assert isinstance(autoencoder, PatchAutoencoder)
    context_frames = batch.context_frames.to(model.device)
    with torch.autocast(model.device.type, enabled=False):
        latents, history, reference = autoencoder.select_reference_frame(latents, context_frames, model.data.memory)
        inputs = autoencoder.build_refiner_inputs(latents, history, reference)

    frame_indices = torch.randperm(len(inputs.frame), generator=generator)[: batch_multiplier * _FRAME_COUNT]
    videos = np.stack([data.tracks[FRAMES].compute_clip(*table[index]) for index in clip_indices])
    future_frames = torch.from_numpy(videos).to(model.device)[:, model.data.history :].flatten(0, 1)
    targets = future_frames[frame_indices].movedim(-1, 1).contiguous() / 127.5 - 1
    return RefinerInputs(*(tensor[frame_indices].contiguous() for tensor in inputs)), targets


def _predict_clean_latents(
    model: WorldModel, batch: Batch, clip_count: int, flow_shift: float, generator: torch.Generator
) -> Tensor:
    """Noise the latents after the history of the first ``clip_count`` clips, and denoise them in one Euler step."""

    def select_clips(tensor: Tensor) -> Tensor:
        return tensor[:clip_count].to(model.device)

    history, future = select_clips(batch.latents).tensor_split([model.context_latent_count], 2)
    flow_time = flow_matching.shift_flow_times(torch.rand(clip_count, generator=generator), flow_shift).to(model.device)
    signal_weight = flow_time.view(-1, 1, 1, 1, 1)
    noise = torch.randn(future.shape, generator=generator).to(future)
    noisy_latents = torch.lerp(noise, future, signal_weight)
    velocity_field = model.build_velocity_field(
        history,
        batch.controls.map(select_clips),
        TextEmbedding(*map(select_clips, batch.text)),
        select_clips(batch.context_frames),
    )
    return noisy_latents + (1 - signal_weight) * velocity_field(noisy_latents, flow_time)
