"""The last stage of the patch autoencoder's decoder, which sharpens a decoded frame with the help of a context frame.

Its output blends three sources: the context frame where nothing has changed, the context frame warped by a predicted
optical flow where objects have moved slightly, and the corrected decoded frame elsewhere.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.storage.migrations.weight_keys import upgrade_keys_on_load

_UNSHUFFLE_FACTOR = 4
"""The downsampling factor of the U-Net's first level. Its bottleneck has twice this factor."""
_INPUT_CHANNELS = 16
_OUTPUT_CHANNELS = (3, 2, 1, 1)
"""Per pixel: an RGB correction, an optical flow, and the blend logits of the warped and the unwarped reference."""
_FLOW_SCALE_PIXELS = 4.0
_DETAIL_WIDTH = 16
_CHROMA_GAIN = 4.0


class RefinerInputs(NamedTuple):
    """The inputs for refining a batch of frames. Each is (B, 3, H, W), from -1 to 1."""

    frame: Tensor
    """The patch-wise decoding of the frame."""
    previous_frame: Tensor
    """The decoding of the previous frame, clamped to the same latent frame."""
    next_frame: Tensor
    """The decoding of the next frame, clamped to the same latent frame."""
    reference: Tensor
    """The original pixels of a context frame."""
    decoded_reference: Tensor
    """The patch-wise decoding of that context frame."""


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width, width, 3, padding=1)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv2(F.leaky_relu(self.conv1(features), 0.1, inplace=True))


class Refiner(nn.Module):
    """A two-level U-Net of ``width`` channels. Untrained, it copies the reference wherever the two decodings agree."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.conv_in = nn.Conv2d(_INPUT_CHANNELS * _UNSHUFFLE_FACTOR**2, width, 1)
            self.encoder = _ResidualBlock(width)
            self.bottleneck = nn.Sequential(
                nn.Conv2d(width, 2 * width, 2, stride=2),
                _ResidualBlock(2 * width),
                _ResidualBlock(2 * width),
                nn.Conv2d(2 * width, 4 * width, 1),
                nn.PixelShuffle(2),
            )
            self.decoder = nn.Sequential(_ResidualBlock(width), _ResidualBlock(width))
            self.conv_out = nn.Conv2d(width, sum(_OUTPUT_CHANNELS) * _UNSHUFFLE_FACTOR**2, 1)
        for parameter in self.conv_out.parameters():
            nn.init.zeros_(parameter)
        self.register_load_state_dict_pre_hook(upgrade_keys_on_load)

    def forward(self, inputs: RefinerInputs) -> Tensor:
        """Return the refined frames (B, 3, H, W)."""
        frame = inputs.frame
        change = frame - inputs.decoded_reference
        change_magnitude = F.avg_pool2d(change.abs().mean(1, keepdim=True), 3, 1, 1)
        differences = [
            inputs.previous_frame - frame,
            inputs.next_frame - frame,
            change,
            inputs.reference - inputs.decoded_reference,
            change_magnitude,
        ]
        outputs = self._run_unet(torch.cat([frame, *(2 * difference for difference in differences)], 1))
        correction, flow, warp_logits, copy_logits = outputs.split(_OUTPUT_CHANNELS, 1)
        warped_reference = _warp_images(inputs.reference, _FLOW_SCALE_PIXELS * flow)
        warp_weight = (4 * warp_logits - 1).sigmoid()
        synthesized = frame.lerp(warped_reference, warp_weight) + 0.5 * correction
        copy_weight = (4 * copy_logits + 4 - 60 * change_magnitude.clamp(max=0.12)).sigmoid()
        return synthesized.lerp(inputs.reference, copy_weight)

    def _run_unet(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        multiple = 2 * _UNSHUFFLE_FACTOR
        padded = F.pad(images, (0, -width % multiple, 0, -height % multiple))
        features = F.pixel_unshuffle(padded, _UNSHUFFLE_FACTOR).contiguous(memory_format=torch.channels_last)
        features = self.encoder(self.conv_in(features))
        features = self.decoder(features + self.bottleneck(features))
        outputs = F.pixel_shuffle(self.conv_out(features).float().contiguous(), _UNSHUFFLE_FACTOR)
        return outputs[:, :, :height, :width]


class FineTunedRefiner(Refiner):
    """A copy of ``base`` for one world model, with added full-resolution layers that sharpen edges.

    Its reference is the first context frame. With memory that is a real frame, so rollout errors do not accumulate.
    """

    def __init__(self, base: Refiner) -> None:
        super().__init__(base.width)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            output_layer = nn.Conv2d(_DETAIL_WIDTH, 3, 1)
            layers: list[nn.Module] = [nn.Conv2d(3, _DETAIL_WIDTH, 5, padding=2), nn.ReLU(inplace=True)]
            for _ in range(2):
                layers += [nn.Conv2d(_DETAIL_WIDTH, _DETAIL_WIDTH, 3, padding=1), nn.ReLU(inplace=True)]
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)
        self.detail_head = nn.Sequential(*layers, output_layer)
        self.load_state_dict(self.state_dict() | base.state_dict())

    def forward(self, inputs: RefinerInputs) -> Tensor:
        frame = super().forward(inputs)
        saturated = frame.mean(1, keepdim=True).lerp(frame, _CHROMA_GAIN)
        correction = self.detail_head(saturated.contiguous(memory_format=torch.channels_last)).float()
        change_mask = (10 * (frame - inputs.reference).abs().sum(1, keepdim=True)).clamp(max=1)
        return frame + change_mask * correction


def _warp_images(images: Tensor, flow: Tensor) -> Tensor:
    """Backward-warp ``images`` (B, C, H, W) by ``flow`` (B, 2, H, W), the x and y offsets in pixels."""
    height, width = images.shape[2:]
    x = torch.arange(width, device=images.device) + 0.5 + flow[:, 0]
    y = torch.arange(height, device=images.device)[:, None] + 0.5 + flow[:, 1]
    grid = torch.stack([2 * x / width - 1, 2 * y / height - 1], -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
