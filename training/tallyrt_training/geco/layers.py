"""Small layers that several components of GeCo and SAM share."""

from __future__ import annotations

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SAM_GRID_SIDE = 64
"""Tokens along each side of SAM's 1024 x 1024 input."""


class MLP(nn.Module):
    """Linear layers of the given widths, with an activation between them."""

    def __init__(self, *widths: int, activation: type[nn.Module] = nn.ReLU) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(in_width, out_width) for in_width, out_width in pairwise(widths))
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(self.activation(x) if index else x)
        return x


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of [batch, channels, height, width]."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def build_upscaler(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    """Return SAM's 4x upsampling block of two transposed convolutions."""
    return nn.Sequential(
        nn.ConvTranspose2d(in_channels, hidden_channels, 2, stride=2),
        ChannelNorm(hidden_channels),
        nn.GELU(),
        nn.ConvTranspose2d(hidden_channels, out_channels, 2, stride=2),
    )


def split_heads(tokens: Tensor, head_count: int) -> Tensor:
    """Reshape [batch, tokens, head_count * head_size] to [batch, head_count, tokens, head_size]."""
    return tokens.unflatten(-1, (head_count, -1)).transpose(1, 2)


class Attention(nn.Module):
    """Multi-head attention with its four projections, computed in `inner_width` channels (default: `width`)."""

    def __init__(self, width: int, head_count: int, inner_width: int | None = None) -> None:
        super().__init__()
        inner_width = inner_width or width
        self.head_count = head_count
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, inner_width) for _ in range(3))
        self.out_proj = nn.Linear(inner_width, width)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.attend_projected(self.q_proj(query), self.k_proj(key), self.v_proj(value), bias)

    def attend_projected(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply attention and the output projection to already projected [batch, tokens, inner_width] inputs."""
        query, key, value = (split_heads(tokens, self.head_count) for tokens in (query, key, value))
        attended = F.scaled_dot_product_attention(query, key, value, bias)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


def fit_position_table(table: Tensor, rows: int, columns: int, interpolate: bool) -> Tensor:
    """Return a [1, height, width, channels] position table resized or cropped to `rows` and `columns`.

    The release protocol interpolates its tables over the input. Tiles crop the table's top left corner instead, so that
    a step of one token has the same encoding at every input shape.
    """
    if not interpolate:
        return table.narrow(1, 0, rows).narrow(2, 0, columns)
    resized = F.interpolate(table.permute(0, 3, 1, 2), (rows, columns), mode="bilinear", align_corners=True)
    return resized.permute(0, 2, 3, 1)


class FourierPositionEncoding(nn.Module):
    """SAM's position encoding by random spatial frequencies. `interpolate` is that of `fit_position_table`."""

    frequencies: Tensor

    def __init__(self, width: int, interpolate: bool, frequency_std: float = 1.0) -> None:
        super().__init__()
        self.interpolate = interpolate
        self.register_buffer("frequencies", frequency_std * torch.randn(2, width // 2))

    def forward(self, points: Tensor) -> Tensor:
        """Encode [..., 2] points (x, y) in 0..1."""
        x, y = (2 * points - 1).split(1, dim=-1)  # avoids a matrix product, which autocast would round to 16 bits
        phase = 2 * math.pi * (x * self.frequencies[0] + y * self.frequencies[1])
        return torch.cat([phase.sin(), phase.cos()], dim=-1)

    def encode_grid(self, rows: int, columns: int) -> Tensor:
        """Return the encoding of every token of a grid, [1, rows * columns, width]."""
        centers = (torch.arange(SAM_GRID_SIDE, device=self.frequencies.device) + 0.5) / SAM_GRID_SIDE
        table = self(torch.stack(torch.meshgrid(centers, centers, indexing="xy"), dim=-1))
        return fit_position_table(table[None], rows, columns, self.interpolate).flatten(1, 2)
