"""SAM 2's Hiera-tiny image encoder with its feature pyramid."""

from __future__ import annotations

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS

from .layers import MLP, fit_position_table
from .windows import WindowAttention, max_pool_channels_last

_STAGE_WIDTHS = (96, 192, 384, 768)
_WINDOW_SIDES = ((8,), (8, 4), (4, 14, 0, 14, 0, 14, 0), (14, 7))  # by stage and block; 0 is global attention
_HEAD_SIZE = 96
_TABLE_SIDE = 256


class _Block(nn.Module):
    """A transformer block. If `out_channels` differs from `in_channels`, it also halves the map's sides."""

    def __init__(self, in_channels: int, out_channels: int, window_side: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(in_channels, eps=1e-6)
        # Image sides are multiples of 32 pixels, which windows of 8 and 4 tokens divide, and those of 14 and 7 do not.
        needs_padding = window_side % 7 == 0
        self.attn = WindowAttention(in_channels, out_channels, out_channels // _HEAD_SIZE, window_side, needs_padding)
        self.norm2 = nn.LayerNorm(out_channels, eps=1e-6)
        self.mlp = MLP(out_channels, 4 * out_channels, out_channels, activation=nn.GELU)
        self.proj = nn.Linear(in_channels, out_channels) if in_channels != out_channels else None

    def forward(self, x: Tensor, rows: int, columns: int) -> Tensor:
        normalized = self.norm1(x)
        if self.proj is not None:
            x = max_pool_channels_last(self.proj(normalized).unflatten(1, (rows, columns))).flatten(1, 2)
        x = x + self.attn(normalized, rows, columns)
        return x + self.mlp(self.norm2(x))


class Hiera(nn.Module):
    """Hiera-tiny, for images whose sides are multiples of 32 pixels, up to 1024."""

    uses_reference_ops = False

    def __init__(self) -> None:
        super().__init__()
        self.patch_embed = nn.Conv2d(3, _STAGE_WIDTHS[0], 7, stride=4, padding=3)
        self.pos_embed = nn.Parameter(torch.zeros(1, _STAGE_WIDTHS[0], 7, 7))
        self.pos_embed_window = nn.Parameter(torch.zeros(1, _STAGE_WIDTHS[0], 8, 8))
        self.blocks = nn.ModuleList()
        in_channels = _STAGE_WIDTHS[0]
        for out_channels, window_sides in zip(_STAGE_WIDTHS, _WINDOW_SIDES, strict=True):
            for window_side in window_sides:
                self.blocks.append(_Block(in_channels, out_channels, window_side))
                in_channels = out_channels
        self.neck = nn.ModuleList(nn.Conv2d(width, EMBEDDING_CHANNELS, 1) for width in reversed(_STAGE_WIDTHS))
        self.conv_s0, self.conv_s1 = nn.Conv2d(EMBEDDING_CHANNELS, 32, 1), nn.Conv2d(EMBEDDING_CHANNELS, 64, 1)
        self.no_memory_embedding = nn.Parameter(torch.zeros(1, 1, EMBEDDING_CHANNELS))
        self._table: Tensor | None = None

    def get_position_table(self) -> Tensor:
        """Return the position table of a 1024 x 1024 image. It is cached, since the weights are frozen."""
        if self._table is None or self._table.device != self.pos_embed.device:
            background = F.interpolate(self.pos_embed, (_TABLE_SIDE, _TABLE_SIDE), mode="bicubic")
            table = background + self.pos_embed_window.tile(_TABLE_SIDE // 8, _TABLE_SIDE // 8)
            self._table = table.permute(0, 2, 3, 1).contiguous().detach()
        return self._table

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Encode a normalized [1, 3, height, width] image.

        Returns channels-last feature maps at strides 16 (256 channels), 8 (64 channels) and 4 (32 channels).
        """
        x = self.patch_embed(image)
        _, _, rows, columns = x.shape
        x = x.flatten(2).mT
        x = x + fit_position_table(self.get_position_table(), rows, columns, interpolate=False).flatten(1, 2)
        blocks, stage_outputs = iter(self.blocks), []
        for window_sides in _WINDOW_SIDES:
            for block in islice(blocks, len(window_sides)):
                x = block(x, rows, columns)
                if block.proj is not None:
                    rows, columns = rows // 2, columns // 2
            stage_outputs.append(x.unflatten(1, (rows, columns)))
        stride_4, stride_8, stride_16, stride_32 = stage_outputs
        coarse = self._apply_pointwise_convs(stride_32, self.neck[0]).permute(0, 3, 1, 2)
        embedding = self._apply_pointwise_convs(stride_16, self.neck[1])
        embedding = embedding + F.interpolate(coarse, scale_factor=2.0).permute(0, 2, 3, 1)
        return (
            embedding + self.no_memory_embedding,
            self._apply_pointwise_convs(stride_8, self.neck[2], self.conv_s1),
            self._apply_pointwise_convs(stride_4, self.neck[3], self.conv_s0),
        )

    def _apply_pointwise_convs(self, x: Tensor, *convs: nn.Module) -> Tensor:
        """Apply 1 x 1 convolutions to channels-last `x`. Two are fused, which avoids a 256-channel map at stride 4."""
        layers: list[tuple[Tensor, Tensor]]
        layers = [(conv.get_parameter("weight").flatten(1), conv.get_parameter("bias")) for conv in convs]
        if len(layers) == 2 and not self.uses_reference_ops:
            (first_weight, first_bias), (second_weight, second_bias) = layers
            layers = [(second_weight @ first_weight, F.linear(first_bias[None], second_weight, second_bias)[0])]
        for weight, bias in layers:
            x = F.linear(x, weight, bias)
        return x
