"""LPIPS v0.1 of each frame, on VGG16, without resizing."""

from dataclasses import replace
from functools import cache
from importlib.resources import files

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.evaluation.winograd import WinogradConv2d
from ioi_lightning.storage import hub

BETTER = "lower"
DIGITS = 3
NEEDS = Needs(side=16)

TRUNK_ID = "timm/vgg16.tv_in1k"
"""torchvision's ImageNet VGG16, as safetensors."""

_FEATURE_LAYERS = (3, 8, 15, 22, 29)
"""Indices of relu1_2, relu2_2, relu3_3, relu4_3 and relu5_3 in VGG16's ``features``."""
_HEAD_FILE = "weights/v0.1/vgg.pth"
_HEAD_LAYOUT = ((6001, 64), (5481, 128), (6265, 256), (3425, 512), (1369, 512))
"""Byte offset and channel count of each feature layer's float32 weights in ``_HEAD_FILE`` of lpips 0.1.4."""
_FEATURE_BYTES_PER_PIXEL = 488
_MAX_CACHED_BYTES = 2 * 2**30
_MAX_BATCH_PIXELS = 2**18
_MIN_WINOGRAD_CHANNELS = 64
"""With fewer input channels, Winograd's transforms cost more than they save."""


def read_head_weights() -> list[Tensor]:
    """Return LPIPS's learned channel weights, one (C,) tensor per feature layer, from the pinned lpips package.

    The file predates the zip format that ``torch.load(weights_only=True)`` requires, so this reads the raw tensor
    data and skips the pickle.
    """
    content = bytearray(files("lpips").joinpath(_HEAD_FILE).read_bytes())
    return [
        torch.frombuffer(content[offset:], dtype=torch.float32, count=channel_count).clone()
        for offset, channel_count in _HEAD_LAYOUT
    ]


def load_trunk() -> nn.Sequential:
    """Return VGG16's frozen convolutional layers up to relu5_3, with ImageNet weights."""
    from torchvision.models import vgg

    with torch.device("meta"):
        trunk = vgg.make_layers(vgg.cfgs["D"])[: _FEATURE_LAYERS[-1] + 1]
    with safe_open(hub.download_file(TRUNK_ID, "model.safetensors"), "pt") as weights:
        state_dict = {key: weights.get_tensor(f"features.{key}") for key in trunk.state_dict()}
    trunk.load_state_dict(state_dict, assign=True)
    return trunk.requires_grad_(False)


class LpipsNetwork(nn.Module):
    """LPIPS with feature extraction as a separate step, so that the true frames' features can be cached."""

    def __init__(self) -> None:
        from lpips import ScalingLayer

        super().__init__()
        self.scaling_layer = ScalingLayer()
        self.trunk = load_trunk()
        self.head_weights = nn.ParameterList(read_head_weights()).requires_grad_(False)

    def extract_features(self, frames: Tensor) -> list[Tensor]:
        """Map ``frames`` (T, H, W, 3) in [0, 1] to unit vectors (T, pixels, C) for each feature layer."""
        hidden = self.scaling_layer(2 * frames.movedim(-1, 1) - 1)
        features = []
        for index, layer in enumerate(self.trunk):
            hidden = layer(hidden)
            if index in _FEATURE_LAYERS:
                features.append(hidden.movedim(1, -1).flatten(1, 2))
        return [feature.div_(feature.norm(dim=-1, keepdim=True) + 1e-10) for feature in features]

    def forward(self, frames: Tensor, true_features: list[Tensor]) -> Tensor:
        """Return the distance (T,) of ``frames`` (T, H, W, 3) from the frames that gave ``true_features``."""
        layers = zip(self.extract_features(frames), true_features, self.head_weights)
        distances = [predicted.sub_(true).square_().mean(1) @ weights for predicted, true, weights in layers]
        return torch.stack(distances).sum(0)


@cache
def _load_network(device: str) -> LpipsNetwork:
    network = LpipsNetwork().to(device)
    network.trunk.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # Winograd's convolution takes 30% less time than oneDNN's direct one with AVX2, and 25% more with AVX-512.
    if device == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        for index, layer in enumerate(network.trunk):
            if isinstance(layer, nn.Conv2d) and layer.in_channels >= _MIN_WINOGRAD_CHANNELS:
                network.trunk[index] = WinogradConv2d(layer)
    return network


def build(setup: Setup) -> Metric:
    """Return the function that computes the LPIPS distance of each frame."""
    network = _load_network(setup.device)
    if setup.pixel_count * _FEATURE_BYTES_PER_PIXEL > _MAX_CACHED_BYTES:
        setup = replace(setup, cache_true_features=False)

    def score(pair: Pair) -> dict[str, Tensor]:
        batch_size = max(1, _MAX_BATCH_PIXELS // pair.truth.shape[1:3].numel())
        distances = []
        for truth, prediction in zip(pair.truth.split(batch_size), pair.prediction.split(batch_size)):
            true_features = setup.get_true_features("lpips", truth, network.extract_features)
            distances.append(network(prediction, true_features))
        return {"lpips": torch.cat(distances)}

    return score
