"""A spatial transformer that reads feature crops around an end effector, and writes crops along its trajectory.

Grasp success depends on the object's position relative to the fingers, to about a pixel. On the fixed token grid, a
model has to learn this separately at every location. A window centered on the fingers makes it translation-equivariant.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.conditioner import Spec
from ioi_lightning.controls.builtin.hand_in_view import FEATURES_PER_END_EFFECTOR

from ._forecaster import FEATURE_WIDTH, OUTPUT_WIDTH, Forecaster
from ._gated_block import GatedResidualBlock
from ._grid import CELLS_PER_SIDE, compute_cell_centers, group_cells_by_token
from ._keypoints import KeypointHeatmapRenderer, detect_keypoints

_WINDOW_SIZE = 12
"""The side length of a window, in cells."""
_INPUT_CHANNELS = 3
_OUTPUT_CHANNELS = 2
_CROP_COUNT = 3
_FORECAST_FEATURE_GAIN = 0.3
"""Keeps the forecaster's many hidden features from dominating its few outputs."""
_MOTION_GAIN = 8.0
"""Scales the end effector's displacement within a latent frame to about the magnitude of the other inputs."""


class WindowNetwork(nn.Module):
    """Compute the tokens that one end effector contributes to one future latent frame."""

    def __init__(self, spec: Spec, hidden_width: int) -> None:
        super().__init__()
        self.token_grid = spec.grid[1:]
        waypoint_count = 1 + spec.stride
        cell_counts = CELLS_PER_SIDE * torch.tensor(self.token_grid[::-1])
        self.window_extent = nn.Buffer(_WINDOW_SIZE / cell_counts, persistent=False)
        """The fractions of the image's width and height that a window covers."""
        self.token_to_cells = nn.Linear(spec.width, _INPUT_CHANNELS * CELLS_PER_SIDE**2)
        self.crop_proj = nn.Linear(_CROP_COUNT * _INPUT_CHANNELS * _WINDOW_SIZE**2, hidden_width)
        self.trajectory_proj = nn.Linear(waypoint_count * FEATURES_PER_END_EFFECTOR, hidden_width)
        self.mlp = nn.Sequential(GatedResidualBlock(hidden_width), GatedResidualBlock(hidden_width))
        self.window_decoder = nn.Linear(hidden_width, waypoint_count * _OUTPUT_CHANNELS * _WINDOW_SIZE**2)
        self.cells_to_token = nn.Linear(waypoint_count * _OUTPUT_CHANNELS * CELLS_PER_SIDE**2, spec.width)
        self.global_proj = nn.Linear(hidden_width, spec.width)
        self.forecaster = Forecaster(spec.stride).convert_parameters_to_buffers()
        self.forecast_proj = nn.Linear(OUTPUT_WIDTH + FEATURE_WIDTH, hidden_width)
        self.forecast_skip = nn.Linear(OUTPUT_WIDTH, spec.width)
        self.heatmap_renderer = KeypointHeatmapRenderer(spec, hidden_width)

    def forward(self, context_tokens: Tensor, context_frames: Tensor, trajectory: Tensor) -> Tensor:
        """Return tokens (B, N, D).

        Args:
            context_tokens: (B, 2, N, D) of the first and the last context frame.
            context_frames: (B, 2, H, W, 3) uint8 pixels of those frames.
            trajectory: (B, 1 + stride, features) of the end effector, from the last context frame on. The first two
                features are its x and y in the image, from -1 to 1.
        """
        positions = trajectory[..., :2]
        crops = self._crop_windows(context_tokens, positions)
        motion = torch.cat([positions[:, :1], _MOTION_GAIN * (positions[:, 1:] - positions[:, :1])], 1)
        relative_trajectory = torch.cat([motion, trajectory[..., 2:]], 2)

        # Disable autocast: bfloat16 has 8 significant bits, too few for sub-pixel coordinates.
        with torch.autocast("cpu" if trajectory.is_meta else trajectory.device.type, enabled=False):
            keypoints = detect_keypoints(context_frames)
            forecast = self.forecaster(keypoints, trajectory.float())
        forecast_inputs = torch.cat([forecast.bounded_mixture, _FORECAST_FEATURE_GAIN * forecast.features], 1)
        forecast_features = self.forecast_proj(forecast_inputs)
        features = self.crop_proj(crops) + self.trajectory_proj(relative_trajectory.flatten(1)) + forecast_features
        features = self.mlp(features)  # B hidden_width

        feature_maps = self._paste_windows(features, positions)
        heatmap_tokens = self.heatmap_renderer(keypoints[:, 1], forecast.proximity, trajectory, features)
        global_token = self.global_proj(features) + self.forecast_skip(forecast.bounded_mixture)
        return self.cells_to_token(group_cells_by_token(feature_maps)) + heatmap_tokens + global_token[:, None]

    def _crop_windows(self, context_tokens: Tensor, positions: Tensor) -> Tensor:
        """Return flattened crops: of both frames at the final position, and of the last frame at the current one."""
        cells = self.token_to_cells(context_tokens).float().flatten(0, 1).mT.unflatten(2, self.token_grid)
        feature_maps = F.pixel_shuffle(cells, CELLS_PER_SIDE).unflatten(0, (-1, 2))  # B 2 C rows columns
        centers = torch.stack([positions[:, -1], positions[:, -1], positions[:, 0]], 1)
        offsets = self.window_extent * compute_cell_centers(_WINDOW_SIZE, _WINDOW_SIZE, positions.device)
        inputs = torch.cat([feature_maps, feature_maps[:, 1:]], 1).flatten(0, 1)
        crops = F.grid_sample(inputs, centers.view(-1, 1, 1, 2) + offsets, align_corners=False)
        return crops.reshape(len(positions), -1)

    def _paste_windows(self, features: Tensor, positions: Tensor) -> Tensor:
        """Decode one window per waypoint, and paste it at that position into feature maps (B, C, rows, columns)."""
        rows, columns = (CELLS_PER_SIDE * count for count in self.token_grid)
        windows = self.window_decoder(features).float().view(-1, _OUTPUT_CHANNELS, _WINDOW_SIZE, _WINDOW_SIZE)
        offsets = compute_cell_centers(rows, columns, positions.device) - positions.reshape(-1, 1, 1, 2)
        feature_maps = F.grid_sample(windows, offsets / self.window_extent, align_corners=False)
        return feature_maps.reshape(len(positions), -1, rows, columns)
