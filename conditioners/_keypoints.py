"""Detect the red, green and blue objects as sub-pixel keypoints, and render their predicted positions as heatmaps.

Tokens localize a small object to about a centimeter, which is the whole tolerance of a grasp. The centroid of its color
is three times as precise. Positions are (x, y) in normalized image coordinates, from -1 to 1.
"""

import torch
from torch import Tensor, nn

from ioi_lightning.conditioner import Spec, zero_linear

from ._gated_block import GatedResidualBlock
from ._grid import CELLS_PER_SIDE, compute_cell_centers, group_cells_by_token

KEYPOINT_COUNT = 3
_COLOR_THRESHOLD = 0.25
"""The margin, out of 1, by which a channel must exceed the mean of the other two."""
_MASK_SLOPE = 30.0
_UNIT_AREA_FRACTION = 0.01
"""The fraction of the image that a keypoint of size 1 covers."""
_HEATMAP_STD = 0.08
_HEATMAP_PEAK = 3.0


def detect_keypoints(frames: Tensor) -> Tensor:
    """Return the centroid x, y and size (..., keypoints, 3) of each color in uint8 ``frames`` (..., H, W, 3)."""
    height, width = frames.shape[-3:-1]
    opponent_matrix = (1.5 * torch.eye(3, device=frames.device) - 0.5) / 255
    color_margins = frames.flatten(-3, -2).float() @ opponent_matrix
    masks = (_MASK_SLOPE * (color_margins - _COLOR_THRESHOLD)).clamp(0, 1).mT  # ... keypoints HW
    pixel_centers = compute_cell_centers(height, width, frames.device).flatten(0, 1)
    areas = masks.sum(-1, keepdim=True)
    centroids = masks @ pixel_centers / (areas + 1e-3)
    sizes = (areas / (_UNIT_AREA_FRACTION * len(pixel_centers))).sqrt()
    return torch.cat([centroids, sizes], -1)


class KeypointHeatmapRenderer(nn.Module):
    """Predict each keypoint's positions during one latent frame, and embed Gaussian heatmaps of them as tokens.

    A keypoint moves by a predicted fraction of the end effector's displacement, plus a predicted offset.
    """

    def __init__(self, spec: Spec, hidden_width: int) -> None:
        super().__init__()
        self.heatmap_size = CELLS_PER_SIDE * spec.grid[1], CELLS_PER_SIDE * spec.grid[2]
        heatmap_count = KEYPOINT_COUNT * spec.stride
        self.motion_head = nn.Sequential(GatedResidualBlock(hidden_width), zero_linear(hidden_width, 3 * heatmap_count))
        self.cells_to_token = nn.Linear(heatmap_count * CELLS_PER_SIDE**2, spec.width)

    def forward(self, keypoints: Tensor, proximity: Tensor, trajectory: Tensor, features: Tensor) -> Tensor:
        """Return tokens (B, N, D).

        Args:
            keypoints: (B, keypoints, 3) in the last context frame.
            proximity: (B, keypoints, 1) the weight of each heatmap, from 0 to 1.
            trajectory: (B, 1 + stride, features) of the end effector, from the last context frame on.
            features: (B, hidden_width) from which the motion is predicted.
        """
        motion = self.motion_head(features).float().view(len(trajectory), KEYPOINT_COUNT, -1, 3)
        displacement = trajectory[:, None, 1:, :2] - trajectory[:, None, :1, :2]  # B 1 stride 2
        carried = keypoints[:, :, None, :2] + motion[..., :1].sigmoid() * displacement
        positions = carried + _HEATMAP_STD * motion[..., 1:]  # B keypoints stride 2
        cell_centers = compute_cell_centers(*self.heatmap_size, trajectory.device)
        squared_distances = (cell_centers - positions[..., None, None, :]).square().sum(-1)
        peaks = _HEATMAP_PEAK * proximity[..., None, None]
        heatmaps = peaks * torch.exp(-0.5 * squared_distances / _HEATMAP_STD**2)
        return self.cells_to_token(group_cells_by_token(heatmaps.flatten(1, 2)))
