"""SAM's ViT image encoder, for square inputs of 1024 or 1536 pixels."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS, TOKEN_STRIDE

from .config import ViTConfig
from .layers import MLP, SAM_GRID_SIDE, ChannelNorm, fit_position_table
from .windows import WindowAttention

_WINDOW_SIDE = 14


def _gather_relative_positions(table: Tensor, side: int) -> Tensor:
    """Return [query, key, channels] for an axis of `side` tokens. `table`, by offset, is interpolated to fit."""
    table = F.interpolate(table.T[None, :, None], (1, 2 * side - 1), mode="bilinear")[0, :, 0].T
    indices = torch.arange(side, device=table.device)
    return F.embedding(indices[:, None] - indices + (side - 1), table)


class RelativeAttention(WindowAttention):
    """Attention with decomposed relative positions: each score gets a row bias and a column bias.

    With `uses_fused_attention`, the reference ops pass the biases to PyTorch's fused kernel, as a tuned baseline would.
    """

    uses_fused_attention = False

    def __init__(self, width: int, head_count: int, window_side: int) -> None:
        super().__init__(width, width, head_count, window_side)
        offset_count = 2 * (window_side or SAM_GRID_SIDE) - 1
        self.rel_pos_h = nn.Parameter(torch.zeros(offset_count, width // head_count))
        self.rel_pos_w = nn.Parameter(torch.zeros(offset_count, width // head_count))

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, rows: int, columns: int) -> Tensor:
        if self.uses_reference_ops:
            return self._attend_with_added_bias(query, key, value, rows, columns)
        return self._attend_with_bias_channels(query, key, value, rows, columns)

    def _attend_with_added_bias(self, query: Tensor, key: Tensor, value: Tensor, rows: int, columns: int) -> Tensor:
        """Compute attention as published, adding the biases to the scores."""
        query_grid = query.reshape(-1, rows, columns, query.shape[-1])
        row_bias = torch.einsum("bhwc,hkc->bhwk", query_grid, _gather_relative_positions(self.rel_pos_h, rows))
        column_bias = torch.einsum("bhwc,wkc->bhwk", query_grid, _gather_relative_positions(self.rel_pos_w, columns))
        row_bias, column_bias = (bias.reshape(*query.shape[:3], -1) for bias in (row_bias, column_bias))
        if self.uses_fused_attention:
            total_bias = (row_bias[..., None] + column_bias[..., None, :]).flatten(-2)
            return F.scaled_dot_product_attention(query, key, value, total_bias)
        scores = ((query * self.scale) @ key.mT).unflatten(-1, (rows, columns))
        return (scores + row_bias[..., None] + column_bias[..., None, :]).flatten(-2).softmax(dim=-1) @ value

    def _attend_with_bias_channels(self, query: Tensor, key: Tensor, value: Tensor, rows: int, columns: int) -> Tensor:
        """Append the biases to the queries, and one-hot rows and columns to the keys.

        The scores are then one matrix product with no addition, a pattern that back ends fuse. The intermediate tensors
        are 3-D, which OpenVINO does not reorder.
        """
        batch_size, _, token_count, head_size = query.shape
        query_by_row = query.reshape(-1, rows, columns * head_size).transpose(0, 1).reshape(rows, -1, head_size)
        row_bias = query_by_row @ _gather_relative_positions(self.rel_pos_h / self.scale, rows).mT
        row_bias = row_bias.reshape(rows, -1, columns * rows).transpose(0, 1).reshape(-1, token_count, rows)
        query_by_column = query.reshape(-1, columns, head_size).transpose(0, 1)
        column_bias = query_by_column @ _gather_relative_positions(self.rel_pos_w / self.scale, columns).mT
        column_bias = column_bias.transpose(0, 1).reshape(-1, token_count, columns)

        row, column = (torch.arange(side, device=key.device) for side in (rows, columns))
        row_one_hot = (row[:, None] == row)[:, None].expand(-1, columns, -1)
        column_one_hot = (column[:, None] == column)[None].expand(rows, -1, -1)
        one_hot = torch.cat([row_one_hot.to(key.dtype), column_one_hot.to(key.dtype)], dim=-1).flatten(0, 1)

        batch_shape = (batch_size, self.head_count)
        query = torch.cat([query.flatten(0, 1), row_bias, column_bias], dim=-1).unflatten(0, batch_shape)
        key = torch.cat([key.flatten(0, 1), one_hot[None].repeat(batch_size * self.head_count, 1, 1)], dim=-1)
        return (query @ key.unflatten(0, batch_shape).mT).softmax(dim=-1) @ value


class _Block(nn.Module):
    def __init__(self, width: int, head_count: int, window_side: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.attn = RelativeAttention(width, head_count, window_side)
        self.mlp = MLP(width, 4 * width, width, activation=nn.GELU)

    def forward(self, x: Tensor, rows: int, columns: int) -> Tensor:
        x = x + self.attn(self.norm1(x), rows, columns)
        return x + self.mlp(self.norm2(x))


class ViT(nn.Module):
    """A vision transformer with windowed attention, except in `config.global_blocks`."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.first_global_index = config.global_blocks[0]
        self.patch_embed = nn.Conv2d(3, config.width, TOKEN_STRIDE, stride=TOKEN_STRIDE)
        self.pos_embed = nn.Parameter(torch.zeros(1, SAM_GRID_SIDE, SAM_GRID_SIDE, config.width))
        self.blocks = nn.ModuleList(
            _Block(config.width, config.heads, 0 if index in config.global_blocks else _WINDOW_SIDE)
            for index in range(config.depth)
        )
        self.neck = nn.Sequential(
            nn.Conv2d(config.width, EMBEDDING_CHANNELS, 1, bias=False),
            ChannelNorm(EMBEDDING_CHANNELS),
            nn.Conv2d(EMBEDDING_CHANNELS, EMBEDDING_CHANNELS, 3, padding=1, bias=False),
            ChannelNorm(EMBEDDING_CHANNELS),
        )

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """Encode a normalized [1, 3, side, side] image.

        Returns the embedding and the output of the first global attention block, both channels-last.
        """
        x = self.patch_embed(image)
        _, _, rows, columns = x.shape
        x = x.flatten(2).mT + fit_position_table(self.pos_embed, rows, columns, interpolate=True).flatten(1, 2)
        early_features = x
        for index, block in enumerate(self.blocks):
            x = block(x, rows, columns)
            if index == self.first_global_index:
                early_features = x
        embedding = self.neck(x.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return embedding, early_features.unflatten(1, (rows, columns))
