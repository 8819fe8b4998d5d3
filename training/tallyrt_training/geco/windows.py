"""Windowed self-attention, which both backbones use.

Feature maps are [1, rows, columns, channels]. Between blocks they are flattened to [1, tokens, channels]: OpenVINO
treats every 4-D tensor as an image, and would reorder it before and after each LayerNorm.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import split_heads


def max_pool_channels_last(x: Tensor) -> Tensor:
    """Apply 2 x 2 max pooling to [batch, rows, columns, channels]."""
    return F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


def _count_windows(length: int, side: int) -> int:
    return (length + side - 1) // side


def _partition_windows(x: Tensor, side: int) -> Tensor:
    """Zero-pad a feature map to whole windows and split it into [windows, side, side, channels]."""
    _, rows, columns, channels = x.shape
    window_rows, window_columns = _count_windows(rows, side), _count_windows(columns, side)
    x = F.pad(x, (0, 0, 0, window_columns * side - columns, 0, window_rows * side - rows))
    x = x.reshape(window_rows, side, window_columns, side, channels).transpose(1, 2)
    return x.reshape(-1, side, side, channels)


def _unpartition_windows(x: Tensor, rows: int, columns: int) -> Tensor:
    """Invert `_partition_windows`, and crop the padding."""
    _, side, _, channels = x.shape
    window_rows, window_columns = _count_windows(rows, side), _count_windows(columns, side)
    x = x.reshape(window_rows, window_columns, side, side, channels).transpose(1, 2)
    return x.reshape(1, window_rows * side, window_columns * side, channels)[:, :rows, :columns]


def _gather_into_windows(
    tokens: Tensor, rows: int, columns: int, side: int, head_count: int, part_count: int
) -> list[Tensor]:
    """Split [1, tokens, part_count * channels] into `part_count` tensors [windows, heads, side², head_size].

    A part is the query, the key or the value. Padding positions read the last token.
    """

    def arange(length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=tokens.device)

    row = (arange(_count_windows(rows, side))[:, None] * side + arange(side))[:, None, :, None]
    column = (arange(_count_windows(columns, side))[:, None] * side + arange(side))[None, :, None, :]
    token_index = torch.where((row < rows) & (column < columns), row * columns + column, tokens.shape[1] - 1)
    vectors_per_token = part_count * head_count
    first_part_index = token_index.reshape(-1, 1, side * side) * vectors_per_token + arange(head_count)[:, None]
    head_vectors = tokens.reshape(-1, tokens.shape[2] // vectors_per_token)
    return [F.embedding(first_part_index + part * head_count, head_vectors) for part in range(part_count)]


def _gather_from_windows(windows: Tensor, rows: int, columns: int, side: int) -> Tensor:
    """Convert [windows, heads, side², head_size] back to [1, rows * columns, channels], in one gather."""
    _, head_count, _, head_size = windows.shape

    def arange(length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=windows.device)

    def compute_axis_offsets(length: int, window_stride: int, token_stride: int) -> Tensor:
        offsets = arange(_count_windows(length, side))[:, None] * window_stride + arange(side) * token_stride
        return offsets.flatten().index_select(0, arange(length))

    vectors_per_window = head_count * side * side
    row_offsets = compute_axis_offsets(rows, _count_windows(columns, side) * vectors_per_window, side)[:, None]
    first_head_index = row_offsets + compute_axis_offsets(columns, vectors_per_window, 1)
    index = first_head_index.reshape(1, -1, 1) + arange(head_count) * (side * side)
    return F.embedding(index, windows.reshape(-1, head_size)).flatten(2)


class WindowAttention(nn.Module):
    """Self-attention within square windows of `window_side` tokens, or over the whole map if that is 0.

    If `out_channels` differs from `in_channels`, the queries are pooled, which halves the map's sides.
    `needs_padding` may be False only if `window_side` divides the sides of every input.
    `uses_reference_ops` selects the published computation, the baseline that exports are verified and timed against.
    """

    uses_reference_ops = False

    def __init__(
        self, in_channels: int, out_channels: int, head_count: int, window_side: int, needs_padding: bool = True
    ) -> None:
        super().__init__()
        self.head_count, self.window_side, self.needs_padding = head_count, window_side, needs_padding
        self.query_stride = 1 if in_channels == out_channels else 2
        self.qkv = nn.Linear(in_channels, 3 * out_channels)
        self.proj = nn.Linear(out_channels, out_channels)

    @property
    def scale(self) -> float:
        """The factor of the attention scores, 1 / sqrt(head_size)."""
        return (self.proj.in_features // self.head_count) ** -0.5

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, rows: int, columns: int) -> Tensor:
        """Apply attention to [batch, heads, tokens, head_size], where the keys form a grid of `rows` and `columns`.

        Unless `uses_reference_ops` is set, `query` is already multiplied by `scale`.
        """
        return F.scaled_dot_product_attention(query, key, value, scale=None if self.uses_reference_ops else 1.0)

    def forward(self, x: Tensor, rows: int, columns: int) -> Tensor:
        if self.uses_reference_ops:
            return self._pad_then_project(x.unflatten(1, (rows, columns)), rows, columns)
        # Softmax ignores the key bias, and the value bias passes through attention unchanged.
        weight, bias, width = self.qkv.weight, self.qkv.bias, self.proj.in_features
        query_weight, query_bias = weight[:width] * self.scale, bias[:width] * self.scale
        kv_weight = weight[width:]
        if self.window_side:
            attended = self._project_then_pad(x, rows, columns, query_weight, query_bias, kv_weight)
        else:  # three matrix products avoid splitting the output of one
            parts = (
                F.linear(x, query_weight, query_bias),
                F.linear(x, kv_weight[:width]),
                F.linear(x, kv_weight[width:]),
            )
            query, key, value = (split_heads(part, self.head_count) for part in parts)
            attended = self.compute_attention(query, key, value, rows, columns).transpose(1, 2).flatten(2)
        output_bias = self.proj(bias[None, 2 * width :])[0]  # includes the value bias
        return F.linear(attended, self.proj.weight, output_bias)

    def _pad_then_project(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """Compute the layer as published, on [1, rows, columns, channels]."""
        if self.window_side:
            x = _partition_windows(x, self.window_side)
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        if self.query_stride > 1:
            query = max_pool_channels_last(query)
        output_shape, (_, key_rows, key_columns, _) = query.shape, key.shape
        query, key, value = (split_heads(part.flatten(1, 2), self.head_count) for part in (query, key, value))
        attended = self.compute_attention(query, key, value, key_rows, key_columns)
        x = self.proj(attended.transpose(1, 2).reshape(output_shape))
        if self.window_side:
            x = _unpartition_windows(x, rows // self.query_stride, columns // self.query_stride)
        return x.flatten(1, 2)

    def _project_then_pad(
        self, x: Tensor, rows: int, columns: int, query_weight: Tensor, query_bias: Tensor, kv_weight: Tensor
    ) -> Tensor:
        """Compute windowed attention, up to the output projection, without projecting the padding.

        Without their biases a padding token's key and value are zero, so one zero token serves as all the padding.
        """
        tokens = torch.cat([x, x.new_zeros(1, 1, x.shape[2])], dim=1) if self.needs_padding else x
        side, head_count = self.window_side, self.head_count
        out_rows, out_columns, out_side = (length // self.query_stride for length in (rows, columns, side))
        if self.query_stride > 1:
            query_map = F.linear(x, query_weight, query_bias).unflatten(1, (rows, columns))
            pooled_query = max_pool_channels_last(query_map).flatten(1, 2)
            (query,) = _gather_into_windows(pooled_query, out_rows, out_columns, out_side, head_count, part_count=1)
            key, value = _gather_into_windows(
                F.linear(tokens, kv_weight), rows, columns, side, head_count, part_count=2
            )
        else:
            qkv = F.linear(tokens, torch.cat([query_weight, kv_weight]), F.pad(query_bias, (0, len(kv_weight))))
            query, key, value = _gather_into_windows(qkv, rows, columns, side, head_count, part_count=3)
        attended = self.compute_attention(query, key, value, side, side)
        return _gather_from_windows(attended, out_rows, out_columns, out_side)
