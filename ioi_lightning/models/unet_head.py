"""The default pixel head: a U-Net that blends its input images per pixel, and corrects the result."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.head import HeadInputs, HeadSpec, PixelHead

_PATCH_SIZE = 4
_SIZE_MULTIPLE = 4 * _PATCH_SIZE
_PIXEL_WIDTH = 20
_POSITION_GRID = 16
_INITIAL_LOGIT = 3.5
_DIFFERENCE_GAIN = 2.0
_OUTPUT_GAIN = 4.0
"""Lets the blend logits saturate within a short training run."""


class _Convolution(nn.Module):
    """A convolution whose weight is stored as a matrix, so that Muon orthogonalizes its updates."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, gain: float = 1.0) -> None:
        super().__init__()
        fan_in = inputs * kernel**2
        self.weight = nn.Parameter(gain * torch.randn(outputs, fan_in) / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.kernel = kernel
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight.unflatten(1, (self.kernel, self.kernel, -1)).permute(0, 3, 1, 2)  # channels last
        return F.conv2d(features, weight, self.bias, self.stride, (self.kernel - self.stride) // 2)


class _PixelLinear(_Convolution):
    """A 1 x 1 convolution of contiguous images, as a matrix product, which is faster for few channels."""

    def forward(self, features: Tensor) -> Tensor:
        weights = self.weight.expand(len(features), -1, -1)
        return torch.baddbmm(self.bias[:, None], weights, features.flatten(2)).unflatten(2, features.shape[2:])


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _Convolution(width, width, 3)
        self.conv2 = _Convolution(width, width, 3, gain=0.3)

    def forward(self, features: Tensor) -> Tensor:
        normalized = F.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)
        return features + self.conv2(F.relu(self.conv1(normalized), inplace=True))


class _Level(nn.Module):
    """One level of the U-Net: it halves the resolution, applies ``layers``, and adds the upsampled result."""

    def __init__(self, outer_width: int, width: int, *layers: nn.Module) -> None:
        super().__init__()
        self.down = _Convolution(outer_width, width, 2, 2)
        self.layers = nn.Sequential(*layers)
        self.up = _Convolution(width, 4 * outer_width, gain=0.3)

    def forward(self, features: Tensor) -> Tensor:
        return features + F.pixel_shuffle(self.up(self.layers(self.down(features))), 2)


class UNetHead(PixelHead):
    """A three-level U-Net on patches of 4 x 4 pixels with ``size`` channels, followed by a per-pixel MLP.

    It starts as a copy of the control's prediction if there is one, and otherwise of the decoded frame.
    """

    def __init__(self, spec: HeadSpec, size: int) -> None:
        super().__init__(spec, size)
        image_count = 2 + spec.images
        self.colour_indices = [index for index in range(spec.images) if index not in spec.masks]
        self.base_index = 0 if spec.prediction is None else 2 + self.colour_indices.index(spec.prediction)
        colour_count = 2 + len(self.colour_indices)
        self.patch_embedding = _PixelLinear(3 * image_count * _PATCH_SIZE**2, size)
        self.positions = nn.Parameter(torch.zeros(1, size, _POSITION_GRID, _POSITION_GRID))
        self.vector_embedding = nn.Linear(spec.vectors, size) if spec.vectors else None
        wide = 2 * size
        bottleneck = _Level(wide, wide, _ResidualBlock(wide))
        middle = _Level(size, wide, bottleneck, _ResidualBlock(wide))
        self.unet = nn.Sequential(_ResidualBlock(size), middle, _ResidualBlock(size))
        self.pixel_context = _PixelLinear(size, _PIXEL_WIDTH * 4, gain=0.5)
        self.pixel_hidden = _PixelLinear(3 * image_count, _PIXEL_WIDTH)
        self.pixel_output = _PixelLinear(_PIXEL_WIDTH, colour_count + 6, gain=0.0)
        self.initial_logits: Tensor
        initial_logits = _INITIAL_LOGIT * (torch.arange(colour_count) == self.base_index)
        self.register_buffer("initial_logits", initial_logits.view(-1, 1, 1), persistent=False)

    def forward(self, inputs: HeadInputs) -> Tensor:
        height, width = inputs.decoded.shape[-2:]
        images = [inputs.decoded, inputs.history, *(inputs.images[:, index] for index in self.colour_indices)]
        base = images[self.base_index]
        differences = [
            _DIFFERENCE_GAIN * (image - base) for index, image in enumerate(images) if index != self.base_index
        ]
        masks = [inputs.images[:, index] + 1 for index in self.spec.masks]
        features = torch.cat([base, *differences, *masks], 1)  # N 3K H W
        if height % _SIZE_MULTIPLE or width % _SIZE_MULTIPLE:
            features = F.pad(features, (0, -width % _SIZE_MULTIPLE, 0, -height % _SIZE_MULTIPLE))
        outputs = _OUTPUT_GAIN * self._run_network(features, inputs.vectors)[..., :height, :width].float()
        logits, gain, sharpening, offset, gate = outputs.split([len(images), 1, 1, 3, 1], 1)
        weights = (logits + self.initial_logits).softmax(1)
        blend = torch.zeros_like(base)
        for weight, image in zip(weights.split(1, 1), images):
            blend = blend.addcmul(weight, image)
        detail = blend - F.avg_pool2d(blend, 3, 1, 1, count_include_pad=False)
        return blend + gate.sigmoid() * (0.2 * (gain * (blend + 1) + offset) + sharpening * detail)

    def _run_network(self, images: Tensor, vectors: Tensor) -> Tensor:
        features = self.patch_embedding(F.pixel_unshuffle(images, _PATCH_SIZE))  # N size H/4 W/4
        features = features + F.interpolate(self.positions, features.shape[2:], mode="bilinear")
        if self.vector_embedding:
            features = features + self.vector_embedding(vectors)[..., None, None]
        features = self.unet(features.contiguous(memory_format=torch.channels_last)).contiguous()
        # Interpolation keeps the context smooth, so that fine detail comes from the images and is not memorized.
        context = F.interpolate(F.pixel_shuffle(self.pixel_context(features), 2), scale_factor=2, mode="bilinear")
        return self.pixel_output(F.relu(self.pixel_hidden(images) + context, inplace=True))
