"""Random model inputs with the shapes used in training, for timing, FLOP counts and the conditioner contract."""

import torch

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.source import LatentGeometry
from ioi_lightning.batch import Batch, HeadBatch
from ioi_lightning.conditioner import Controls
from ioi_lightning.controls.control_set import ControlSet


def make_random_batch(control_set: ControlSet, geometry: LatentGeometry, text: TextEmbedding) -> Batch:
    """Return a batch on the default device, with one clip for each prompt in ``text``."""
    data = control_set.data
    clip_count = len(text.tokens)
    latent_shape = (geometry.channels, *geometry.get_latent_shape(data))
    latents = torch.randn(clip_count, *latent_shape)
    frame_count = len(geometry.get_control_frame_indices(data))
    controls = make_random_controls(control_set, clip_count, frame_count, latent_shape)
    context_frames = torch.randint(256, (clip_count, data.memory + data.history, *data.size, 3), dtype=torch.uint8)
    head = make_random_head_batch(control_set, clip_count, control_set.head_frames) if control_set.head_frames else None
    return Batch(list(range(clip_count)), latents, controls, text, context_frames, head=head)


def make_random_head_batch(control_set: ControlSet, clip_count: int, frame_count: int) -> HeadBatch:
    """Return a pixel head's data for the first ``frame_count`` future frames of each clip."""
    image_count = sum(part.head_image_count for part in control_set.video_parts.values())
    images = torch.randint(
        256, (clip_count, frame_count, image_count + 1, *control_set.data.size, 3), dtype=torch.uint8
    )
    return HeadBatch(torch.arange(frame_count).expand(clip_count, -1), images[:, :, 1:], images[:, :, 0])


def make_random_controls(
    control_set: ControlSet, clip_count: int, frame_count: int, latent_shape: tuple[int, ...]
) -> Controls:
    """Return vector controls (B, frame_count, width) and video controls (B, views, *latent_shape)."""
    controls = Controls()
    for name, width in control_set.widths.items():
        is_vector = control_set.controls[name].modality == "vectors"
        shape = (frame_count, width) if is_vector else (width, *latent_shape)
        controls[name] = torch.randn(clip_count, *shape)
    return controls


def make_random_text(clip_count: int, token_count: int, width: int, padded_length: int) -> TextEmbedding:
    """Return ``token_count`` random rows per clip, and one zero row that represents the padding."""
    tokens = torch.cat([torch.randn(clip_count, token_count, width), torch.zeros(clip_count, 1, width)], 1)
    counts = torch.tensor([[1.0] * token_count + [padded_length - token_count]] * clip_count)
    return TextEmbedding(tokens, counts)
