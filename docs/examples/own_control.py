"""A custom control, and a scheme that adds an embedding of the end effector's pixel to each frame's tokens."""

import numpy as np
from torch import Tensor, nn

from ioi_lightning import Conditioner, Controls, Spec, Stream, VectorControl
from ioi_lightning.conditioner import zero_linear
from ioi_lightning.render.camera import Calibration


class HandPixel(VectorControl):
    """The pixel coordinates (x, y) of the first end effector."""

    calibrated = True

    def __call__(self, joints: np.ndarray, camera: Calibration) -> np.ndarray:
        embodiment = self.rig.embodiment
        position = embodiment.pose_of(embodiment.hands[0], joints)[:, :3, 3]
        return camera.project(position)  # T 2


class Shift(Conditioner):
    requires = (HandPixel,)
    reads = "vectors"

    def __init__(self, spec: Spec, hidden: int = 64) -> None:
        super().__init__(spec)
        input_size = spec.stride * spec.vectors
        self.encoder = nn.Sequential(nn.Linear(input_size, hidden), nn.GELU(), zero_linear(hidden, spec.width))

    def encode(self, controls: Controls) -> Tensor:
        return self.encoder(self.spec.by_latent_frame(controls.vectors).flatten(2))  # B F D

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(tokens=stream.tokens + embedding[:, :, None])
