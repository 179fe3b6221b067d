"""Computes a model's inputs from arrays in memory, without the latent cache."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.prompt_encoder import PromptEncoder
from ioi_lightning.batch import Batch
from ioi_lightning.data.inputs import assemble_batch
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.recordings.actions import check_joint_limits


def check_joints(model: WorldModel, joints: np.ndarray, frame_count: int) -> None:
    """Raise ``InputError`` unless ``joints`` has shape (``frame_count``, J) and is within the robot's limits."""
    embodiment = model.rig.embodiment
    names = embodiment.joint_names
    shape = (frame_count, len(names))
    if joints.shape != shape:
        raise InputError(f"The joints have shape {joints.shape}. This model takes {shape}: {format_list(names)}.")
    check_joint_limits(embodiment.robot, names, joints, "joints")


def encode_prompts(model: WorldModel, prompts: Sequence[str]) -> TextEmbedding:
    """Return the embedding of ``prompts`` on the model's device."""
    text = PromptEncoder(model.components.backbone_source, prompts, model.device)(prompts)
    return TextEmbedding(*(tensor.to(model.device) for tensor in text))


def encode_clips(model: WorldModel, tracks: Mapping[str, np.ndarray], text: TextEmbedding, ids: Sequence[int]) -> Batch:
    """Encode clips on the model's device.

    Args:
        tracks: (B, memory + history + future, ...) for ``FRAMES`` and each control part. ``FRAMES`` may omit the
            future frames, and ``Batch.latents`` then does too.
        ids: The noise seed of each clip.
    """
    data = model.data
    encoded = {}
    for name in (FRAMES, *model.controls.parts):
        track = torch.from_numpy(tracks[name]).to(model.device)
        is_video = name == FRAMES or name in model.controls.video_names
        if is_video:
            encoded[name] = model.autoencoder.encode(track, data.memory)
        else:
            encoded[name] = track[:, model.geometry.get_control_frame_indices(data)]
    return assemble_batch(ids, encoded, model.controls, text, tracks[FRAMES][:, : data.memory + data.history])
