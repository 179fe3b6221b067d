"""A control that reads the history, and a head that learns where to keep the history frame."""

import numpy as np
import torch
from torch import Tensor, nn

from conditioners.channels import Channels
from ioi_lightning import VideoControl
from ioi_lightning.head import HeadInputs, HeadSpec, PixelHead
from ioi_lightning.render.camera import Calibration


class Overlay(VideoControl):
    calibrated = True
    reads_history = True

    def __call__(self, joints: np.ndarray, camera: Calibration, history: np.ndarray) -> np.ndarray:
        render = self.rig.perspective(joints, camera, self.data.size, self.renderer)
        return np.where(render.parts[..., None] >= 0, render.rgb, history[-1])


class CopyGate(PixelHead):
    def __init__(self, spec: HeadSpec, size: int) -> None:
        super().__init__(spec, size)
        self.gate = nn.Sequential(nn.Conv2d(6 + 3 * spec.images, size, 3, padding=1), nn.ReLU(), nn.Conv2d(size, 1, 1))

    def forward(self, inputs: HeadInputs) -> Tensor:
        features = torch.cat([inputs.decoded, inputs.history, inputs.images.flatten(1, 2)], 1)
        return inputs.decoded + self.gate(features).sigmoid() * (inputs.history - inputs.decoded)


class GatedOverlay(Channels):
    requires = (Overlay,)
    pixel_head = CopyGate
