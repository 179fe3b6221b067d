"""A Fréchet video distance on DINOv2 features. It is not comparable with published FVD.

A clip's features are the mean of its frames' DINOv2 embeddings, and the mean magnitude of their first and second
temporal differences. Those are zero for a static video, and large for a shuffled one.
"""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ioi_lightning.evaluation.distances import pack_distance_features
from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.kernels.linear import use_onednn_linear
from ioi_lightning.storage import hub

BETTER = "lower"
DIGITS = {"fvd_dinov2": 1}
ALSO = {"kvd_dinov2": "An unbiased kernel distance on the same DINOv2 features. Its estimate can be negative."}
NEEDS = Needs(frames=3, whole_clip=True, several_clips=True)

MODEL_ID = "facebook/dinov2-small"
_BATCH_SIZE = 32
_PATCH_SIZE = 14
_MIN_PATCHES_PER_SIDE = 5
_MAX_PATCHES_PER_SIDE = 16
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def load_pretrained_network() -> Any:
    """Return the frozen DINOv2 model as published, in float32."""
    from transformers import Dinov2Model
    from transformers.utils import logging

    logging.disable_progress_bar()
    hub.download_file(MODEL_ID, "config.json")
    model: Any = Dinov2Model.from_pretrained(
        hub.download_file(MODEL_ID, "model.safetensors").parent, dtype=torch.float32
    )
    return model.eval().requires_grad_(False)


@cache
def load_optimized_network(device: str) -> Any:
    """Return DINOv2 on ``device``, with oneDNN linear layers where they apply."""
    model = load_pretrained_network().to(device)
    use_onednn_linear(model)
    return model


def preprocess_frames(frames: Tensor) -> Tensor:
    """Normalize ``frames`` (T, H, W, 3) in [0, 1], and resize them to (T, 3, h, w), a whole number of patches."""
    patch_counts = [math.ceil(side / _PATCH_SIZE) for side in frames.shape[1:3]]
    size = [_PATCH_SIZE * min(max(count, _MIN_PATCHES_PER_SIDE), _MAX_PATCHES_PER_SIDE) for count in patch_counts]
    pixels = (frames - frames.new_tensor(_IMAGENET_MEAN)) / frames.new_tensor(_IMAGENET_STD)
    return F.interpolate(pixels.movedim(-1, 1), size, mode="bilinear", antialias=True)


def pool_embeddings(embeddings: Tensor) -> Tensor:
    """Pool ``embeddings`` (T, D) to (3 D,): the mean, and the mean absolute first and second differences."""
    return torch.cat(
        [embeddings.mean(0), embeddings.diff(dim=0).abs().mean(0), embeddings.diff(2, dim=0).abs().mean(0)]
    )


def build(setup: Setup) -> Metric:
    """Return the function that extracts the true and predicted features of one clip."""
    model = load_optimized_network(setup.device)

    def extract_features(frames: Tensor) -> list[Tensor]:
        embeddings = [model(preprocess_frames(batch)).pooler_output for batch in frames.split(_BATCH_SIZE)]
        return [pool_embeddings(torch.cat(embeddings))]

    def score(pair: Pair) -> dict[str, Tensor]:
        truth = setup.get_true_features("dinov2", pair.truth, extract_features)[0]
        return pack_distance_features("fvd_dinov2", "kvd_dinov2", truth, extract_features(pair.prediction)[0])

    return score
