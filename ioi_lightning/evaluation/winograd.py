"""3 x 3 convolution on CPUs by Winograd's F(4 x 4, 3 x 3) algorithm, which needs a quarter of the multiplications.

A 6 x 6 input tile d and a filter g give 4 x 4 outputs as A [(G g G^T) * (B d B^T)] A^T. The matrices evaluate
polynomials at five points and at infinity, and interpolate their product. Results differ from direct convolution by
a few times 1e-6.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = _OUTPUT_TILE_SIZE + 2
_INTERPOLATION_POINTS = (0.0, 0.625, -0.625, 1.5, -1.5)
"""These have less rounding error than the usual integer points."""
_MAX_CHUNK_PIXELS = 2**11
"""Small enough for the tiles to fit in the CPU cache."""


def _build_vandermonde(coefficient_count: int) -> Tensor:
    """Return the (6, coefficient_count) matrix that evaluates a polynomial at the points and at infinity."""
    finite_rows = torch.tensor(_INTERPOLATION_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficient_count)
    return torch.cat([finite_rows, torch.eye(coefficient_count)[-1:]])


def _expand_to_2d(matrix: Tensor) -> Tensor:
    """Return the float32 matrix that applies ``matrix`` along both axes of a flattened tile."""
    matrix = matrix.contiguous()
    return torch.kron(matrix, matrix).float()


class WinogradConv2d(nn.Module):
    """Replaces a frozen 3 x 3 ``Conv2d`` with bias, stride 1 and padding 1. It is fastest on channels-last input."""

    filters: Tensor
    input_transform: Tensor
    output_transform: Tensor
    bias: Tensor

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        assert convolution.bias is not None
        weights = convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)  # 9 C_in C_out
        self.register_buffer("filters", torch.tensordot(_expand_to_2d(_build_vandermonde(3)), weights, 1))
        self.register_buffer("input_transform", _expand_to_2d(_build_vandermonde(_INPUT_TILE_SIZE).inverse().T))
        self.register_buffer("output_transform", _expand_to_2d(_build_vandermonde(_OUTPUT_TILE_SIZE).T))
        self.register_buffer("bias", convolution.bias.detach())

    def forward(self, images: Tensor) -> Tensor:
        """Convolve ``images`` (N, C_in, H, W) to (N, C_out, H, W)."""
        batch_size, input_channels, height, width = images.shape
        tile_size = _OUTPUT_TILE_SIZE
        rows = math.ceil(height / tile_size)
        columns = math.ceil(width / tile_size)
        padding = (0, 0, 1, 1 + columns * tile_size - width, 1, 1 + rows * tile_size - height)
        output = images.new_empty(batch_size, rows, tile_size, columns, tile_size, len(self.bias))
        chunk_size = max(1, _MAX_CHUNK_PIXELS // (height * width))
        for chunk, output_chunk in zip(images.split(chunk_size), output.split(chunk_size)):
            padded = F.pad(chunk.movedim(1, -1), padding)
            tiles = padded.unfold(1, _INPUT_TILE_SIZE, tile_size).unfold(2, _INPUT_TILE_SIZE, tile_size)
            tiles = tiles.permute(4, 5, 0, 1, 2, 3).reshape(_INPUT_TILE_SIZE**2, -1)  # 36 (tiles C_in)
            transformed = (self.input_transform @ tiles).unflatten(1, (-1, input_channels))  # 36 tiles C_in
            products = torch.bmm(transformed, self.filters)  # 36 tiles C_out
            output_tiles = self.output_transform @ products.flatten(1)  # 16 (tiles C_out)
            output_tiles = output_tiles.view(tile_size, tile_size, len(chunk), rows, columns, -1)
            torch.add(output_tiles.permute(2, 3, 0, 4, 1, 5), self.bias, out=output_chunk)
        output = output.view(batch_size, rows * tile_size, columns * tile_size, -1)
        return output[:, :height, :width].movedim(-1, 1)
