"""A Fréchet video distance on V-JEPA 2 features. It is not comparable with published FVD.

A clip's features are the mean of the encoder's tokens, and the change in that mean between the clip's two
halves. The mean alone changes little when a clip is reversed.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ioi_lightning.evaluation.distances import pack_distance_features
from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.storage import hub

BETTER = "lower"
DIGITS = {"fvd_vjepa2": 1}
ALSO = {"kvd_vjepa2": "An unbiased kernel distance on the same V-JEPA 2 features. Its estimate can be negative."}
NEEDS = Needs(frames=4, whole_clip=True, several_clips=True)

MODEL_ID = "facebook/vjepa2-vitl-fpc64-256"
IMAGE_SIZE = 256
_PATCH_SIZE = 16
_MAX_FRAMES = 64
"""The clip length that the encoder was trained on."""
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@cache
def _load_encoder(device: str, image_size: int) -> Any:
    from transformers import VJEPA2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    hub.download_file(MODEL_ID, "config.json")
    directory = hub.download_file(MODEL_ID, "model.safetensors").parent
    # The rotary position embedding depends on crop_size, not on the size of the input.
    model: Any = VJEPA2Model.from_pretrained(directory, dtype=torch.float32, crop_size=image_size)
    return model.encoder.eval().requires_grad_(False).to(device)


def _preprocess_frames(frames: Tensor) -> Tensor:
    """Normalize ``frames`` (T, H, W, 3) in [0, 1] and resize them to squares. Cropping could remove the robot."""
    if len(frames) % 2:  # Tokens span two frames, so an unpaired last frame would be dropped.
        frames = torch.cat([frames, frames[-1:]])
    pixels = (frames - frames.new_tensor(_IMAGENET_MEAN)) / frames.new_tensor(_IMAGENET_STD)
    return F.interpolate(pixels.movedim(-1, 1), (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear", antialias=True)


def _pool_embeddings(embeddings: Tensor) -> Tensor:
    """Pool ``embeddings`` (T, D) to (2 D,): the mean, and the difference between the means of the two halves."""
    half_length = len(embeddings) // 2
    return torch.cat([embeddings.mean(0), embeddings[-half_length:].mean(0) - embeddings[:half_length].mean(0)])


def build(setup: Setup) -> Metric:
    """Return the function that extracts the true and predicted features of one clip."""
    model = _load_encoder(setup.device, IMAGE_SIZE)

    def extract_features(frames: Tensor) -> list[Tensor]:
        chunks = frames.split(_MAX_FRAMES)
        tokens = torch.cat([model(_preprocess_frames(chunk)[None]).last_hidden_state[0] for chunk in chunks])
        return [_pool_embeddings(tokens.unflatten(0, (-1, (IMAGE_SIZE // _PATCH_SIZE) ** 2)).mean(1))]

    def score(pair: Pair) -> dict[str, Tensor]:
        truth = setup.get_true_features(f"vjepa2 {IMAGE_SIZE}", pair.truth, extract_features)[0]
        return pack_distance_features("fvd_vjepa2", "kvd_vjepa2", truth, extract_features(pair.prediction)[0])

    return score
