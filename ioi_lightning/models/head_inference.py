"""Applies a pixel head to the frames of a batch of clips."""

import torch
from torch import Tensor

from ioi_lightning.batch import HeadBatch
from ioi_lightning.conditioner import Controls
from ioi_lightning.head import HeadInputs, PixelHead

_MAX_PIXELS_PER_CALL = 2**17
"""Bounds the memory of inference."""


def gather_head_inputs(decoded: Tensor, context_frames: Tensor, controls: Controls, batch: HeadBatch) -> HeadInputs:
    """Return the inputs of the B x N frames that ``batch`` selects.

    Args:
        decoded: (B, future, H, W, 3) uint8.
        context_frames: (B, memory + history, H, W, 3) uint8.
    """
    future_count = decoded.shape[1]
    indices = batch.future_indices
    clips = torch.arange(len(indices), device=indices.device)[:, None].expand_as(indices)
    vectors = [torch.empty(*indices.shape, 0, device=indices.device)]
    for control in controls.values():
        if control.ndim == 3:
            values = control[clips, indices - future_count]
            vectors += [values, values - control[clips, -future_count - 1]]
    return HeadInputs(
        decoded=_normalize(decoded[clips, indices]),
        history=_normalize(context_frames[clips, -1]),
        images=_normalize(batch.images),
        vectors=torch.cat(vectors, -1).flatten(0, 1),
    )


def compute_head_loss(head: PixelHead, inputs: HeadInputs, batch: HeadBatch) -> Tensor:
    """Return each clip's mean loss (B,) over its selected frames."""
    assert batch.targets is not None
    frame_losses = head.compute_loss(head(inputs).float(), _normalize(batch.targets))
    return frame_losses.view_as(batch.future_indices).mean(1)


@torch.no_grad()
def finish_frames(
    head: PixelHead, decoded: Tensor, context_frames: Tensor, controls: Controls, batch: HeadBatch
) -> Tensor:
    """Return the head's output (B, N, H, W, 3) uint8. For the arguments, see ``gather_head_inputs``."""
    frames_per_call = max(1, _MAX_PIXELS_PER_CALL // (len(decoded) * decoded.shape[2:4].numel()))
    outputs = []
    for indices, images in zip(batch.future_indices.split(frames_per_call, 1), batch.images.split(frames_per_call, 1)):
        frames = head(gather_head_inputs(decoded, context_frames, controls, HeadBatch(indices, images))).float()
        if not frames.isfinite().all():
            raise FloatingPointError("The pixel head's output is not finite: it has diverged. Lower model.head_lr.")
        outputs.append(frames.movedim(1, -1).unflatten(0, indices.shape))
    return ((torch.cat(outputs, 1) + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def _normalize(frames: Tensor) -> Tensor:
    """Map uint8 (B, N, ..., H, W, 3) to float32 (B x N, ..., 3, H, W) from -1 to 1."""
    return frames.flatten(0, 1).movedim(-1, -3).contiguous() / 127.5 - 1
