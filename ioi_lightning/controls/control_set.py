"""The controls that one scheme uses, instantiated on one rig."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.base import Control, ControlInputs, VectorControl, VideoControl
from ioi_lightning.controls.rig import Rig
from ioi_lightning.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


class ControlSet:
    """Instantiates ``control_types``, and combines the tracks of their parts into one tensor per control.

    Args:
        head_frames: The number of future frames of a training clip that a pixel head needs, or 0 without a head.
    """

    def __init__(
        self, control_types: Sequence[type[Control]], rig: Rig, data: DataSettings, head_frames: int = 0
    ) -> None:
        self.head_frames = min(head_frames, data.future)
        self.rig = rig
        self.data = data
        self.controls = {control_type.name: control_type(rig, data) for control_type in control_types}
        self.parts: dict[str, Control] = {}
        """The parts of all controls. Each computes one track, with a vector or an image per frame."""
        self._part_names: dict[str, list[str]] = {}
        for name, control in self.controls.items():
            parts = control.get_parts()
            self.parts |= parts
            self._part_names[name] = list(parts)
        self.video_parts = {name: part for name, part in self.parts.items() if isinstance(part, VideoControl)}
        self.video_names = list(self.video_parts)

    @property
    def calibrated(self) -> bool:
        """Whether any control needs the recording camera's calibration."""
        return any(control.calibrated for control in self.controls.values())

    @cached_property
    def widths(self) -> dict[str, int]:
        """For each control, its vector width or its number of videos."""
        return {
            name: control.width if isinstance(control, VectorControl) else len(self._part_names[name])
            for name, control in self.controls.items()
        }

    def gather_parts(self, tracks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return each control's vectors (B, T, width) or latents (B, videos, C, F, h, w).

        Args:
            tracks: Each part's vectors (B, T, width) or latents (B, C, F, h, w).
        """
        import torch

        gathered = {}
        for name, control in self.controls.items():
            tensors = [tracks[part] for part in self._part_names[name]]
            gathered[name] = torch.cat(tensors, -1) if isinstance(control, VectorControl) else torch.stack(tensors, 1)
        return gathered

    def compute_head_images(self, inputs: Mapping[str, ControlInputs], future_indices: np.ndarray) -> np.ndarray:
        """Return one clip's head images (N, images, H, W, 3) uint8 at ``future_indices`` (N,), for all video parts.

        Args:
            inputs: The inputs of each video part.
        """
        frame_indices = self.data.memory + self.data.history + future_indices
        outputs = [np.empty((len(frame_indices), 0, *self.data.size, 3), np.uint8)]
        for name, part in self.video_parts.items():
            images = part.compute_head_images(inputs[name], frame_indices)
            shape = (len(frame_indices), part.head_image_count, *self.data.size, 3)
            if images.dtype != np.uint8 or images.shape != shape:
                raise InputError(
                    f"compute_head_images of '{name}' returned {images.dtype} {images.shape}. It must return "
                    f"uint8 {shape}."
                )
            outputs.append(images)
        return np.concatenate(outputs, 1)
