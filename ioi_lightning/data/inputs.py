"""Assembles encoded tracks into a ``Batch``, for the DataModule, rollouts and ``make_batch``."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.batch import Batch, GroundTruth, HeadBatch
from ioi_lightning.conditioner import Controls
from ioi_lightning.controls.base import ControlInputs
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.render.camera import Calibration
from ioi_lightning.runtime.parallel import parallel_map


def assemble_batch(
    ids: Sequence[int],
    encoded: Mapping[str, Tensor],
    controls: ControlSet,
    text: TextEmbedding,
    context_frames: np.ndarray,
) -> Batch:
    """Build a batch, on the device of ``encoded``.

    Args:
        ids: The noise seed of each clip.
        encoded: The latents of ``FRAMES``, and the latents or vectors of each part of ``controls``.
        context_frames: (B, memory + history, H, W, 3) uint8.
    """
    latents = encoded[FRAMES]
    context = torch.from_numpy(context_frames).to(latents.device)
    return Batch(list(ids), latents, Controls(controls.gather_parts(encoded)), text, context)


def build_head_batch(
    controls: ControlSet,
    clip_inputs: Sequence[Mapping[str, ControlInputs]],
    future_frames: Sequence[np.ndarray] = (),
    seeds: Sequence[Sequence[int]] = (),
    device: torch.device | str = "cpu",
) -> HeadBatch:
    """Compute a pixel head's data. It is never cached, because it is many times the size of the video.

    Args:
        clip_inputs: For each clip, the inputs of each video part of ``controls``.
        future_frames: For each clip, its true frames (future, H, W, 3), if the loss is needed.
        seeds: For each training clip, the seed that selects ``controls.head_frames`` frames. Otherwise all are used.
    """
    all_indices = np.arange(controls.data.future)
    if seeds:
        indices = [np.random.default_rng(seed).permutation(all_indices)[: controls.head_frames] for seed in seeds]
    else:
        indices = [all_indices] * len(clip_inputs)
    images = parallel_map(lambda clip: controls.compute_head_images(*clip), list(zip(clip_inputs, indices)))
    arrays = [indices, list(images), [frames[clip_indices] for frames, clip_indices in zip(future_frames, indices)]]
    return HeadBatch(*(torch.from_numpy(np.stack(array)).to(device) for array in arrays if array))


def build_ground_truth(
    frames: np.ndarray,
    joints: np.ndarray,
    camera: Calibration | None,
    history: slice,
    future_count: int,
    labels: np.ndarray | None = None,
) -> GroundTruth:
    """Return the ground truth of the ``future_count`` frames after ``history``, from the arrays of a whole episode."""
    future = slice(history.stop, history.stop + future_count)
    last = slice(history.stop - 1, history.stop)
    return GroundTruth(
        frames=torch.from_numpy(np.array(frames[history.start : future.stop])),
        joints=joints[future],
        camera=camera.rows(future) if camera else None,
        labels=None if labels is None else torch.from_numpy(labels[future]),
        history_joints=joints[last],
        history_camera=camera.rows(last) if camera else None,
        history_labels=None if labels is None else torch.from_numpy(labels[last]),
    )
