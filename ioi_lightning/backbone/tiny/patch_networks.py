"""Per-patch MLPs that add nonlinear corrections to the patch autoencoder's PCA encoding and decoding.

PCA spends its few channels on large structures. A small, saturated, moving object also has few degrees of freedom, its
color and positions, but they are not linear functions of the pixels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.kernels.linear import use_onednn_linear
from ioi_lightning.storage.migrations.weight_keys import upgrade_keys_on_load

_CHROMA_GAIN = 4.0


class _GatedResidualBlock(nn.Module):
    """A ReGLU feed-forward layer with a residual connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj_in = nn.Linear(width, 2 * width)
        self.proj_out = nn.Linear(width, width)

    def forward(self, features: Tensor) -> Tensor:
        gate, value = self.proj_in(features).chunk(2, -1)
        return features + self.proj_out(F.relu(gate) * value)


def _build_mlp(input_width: int, hidden_width: int, block_count: int, output_width: int) -> nn.Sequential:
    output_layer = nn.Linear(hidden_width, output_width)
    for parameter in output_layer.parameters():
        nn.init.zeros_(parameter)
    input_layer = nn.Linear(input_width, hidden_width)
    blocks = [_GatedResidualBlock(hidden_width) for _ in range(block_count)]
    return nn.Sequential(input_layer, *blocks, output_layer)


class PatchNetworks(nn.Module):
    """An ``encoder`` and a ``decoder`` correction, both initially zero.

    The encoder is the smaller one, because it processes every training clip and every video control.

    Args:
        patch_dim: The number of values in a flattened RGB patch.
        channels: The number of latent channels.
        width: The hidden width of the decoder. That of the encoder is half of it.
    """

    def __init__(self, patch_dim: int, channels: int, width: int) -> None:
        super().__init__()
        self.width = width
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.encoder = _build_mlp(patch_dim, (width + 1) // 2, 1, channels)
            self.decoder = _build_mlp(channels, width, 2, patch_dim)
        use_onednn_linear(self)
        # Chroma varies much less than luminance, so the first layer starts with amplified chroma weights.
        with torch.no_grad():
            rgb_weights = self.encoder.get_parameter("0.weight").unflatten(1, (-1, 3))
            rgb_weights.add_(rgb_weights - rgb_weights.mean(2, keepdim=True), alpha=_CHROMA_GAIN - 1)
        self.register_load_state_dict_pre_hook(upgrade_keys_on_load)
