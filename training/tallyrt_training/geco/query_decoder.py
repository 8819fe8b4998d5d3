"""The dense object query decoder (section 3.2): the paper's, at stride 2, and the narrow head's, at stride 4."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import GeCoConfig
from .layers import MLP


class QueryDecoder(nn.Module, ABC):
    """Unpacks the queries to stride 4, and predicts the objectness y^O and the box distances y^BB from them.

    The paper's high-resolution queries Q^HR are the unpacked queries at the stride of y^O.
    """

    scores_are_probabilities: ClassVar[bool]
    """Whether the objectness is the sigmoid of its logits."""

    _align_corners: ClassVar[bool]

    def __init__(self, config: GeCoConfig, stride_8_channels: int, objectness_bias: float, box_bias: float) -> None:
        """`stride_8_channels` is the width of the HQ map at stride 8, or 0 if the backbone has none.

        The initial biases start near the targets: few objects, with box edges about 20 pixels from a peak.
        """
        super().__init__()
        first_width, second_width, out_width = config.decoder_widths
        self.convs = nn.ModuleList(
            [
                nn.Conv2d(config.width, first_width, 3, padding=1),
                nn.Conv2d(first_width + stride_8_channels, second_width, 3, padding=1),
                nn.Conv2d(second_width + 32, out_width, 3, padding=1),
            ]
        )
        self.objectness_projection = nn.Linear(out_width, 1)
        hidden_width = max(out_width, 64)
        self.box_mlp = MLP(out_width, hidden_width, hidden_width, 4)
        nn.init.constant_(self.objectness_projection.bias, objectness_bias)
        nn.init.constant_(self.box_mlp.layers[-1].get_parameter("bias"), box_bias)

    def forward(self, queries: Tensor, hq_maps: list[Tensor]) -> Tensor:
        """Unpack `queries` [1, width, rows, columns] to stride 4. `hq_maps`, finest last, feed the last stages."""
        x = queries
        for stage, conv in enumerate(self.convs):
            if stage > 0:
                x = self._upsample_2x(x)
            hq_index = stage + len(hq_maps) - len(self.convs)
            if hq_index >= 0:
                x = torch.cat([x, hq_maps[hq_index]], dim=1)
            x = F.leaky_relu(conv(x))
        return x

    def predict_dense(self, unpacked: Tensor) -> tuple[Tensor, Tensor]:
        """Return y^O [height, width] and y^BB [height, width, 4], computed as published, from the whole of Q^HR."""
        queries = self._resize_to_output(unpacked)[0].permute(1, 2, 0)
        return self.activate_logits(self.objectness_projection(queries)[..., 0]), self.box_mlp(queries).sigmoid()

    def compute_logits(self, unpacked: Tensor) -> Tensor:
        """Return y^O [height, width] before its activation.

        The projection commutes with upsampling, so it runs first and only one channel is upsampled.
        """
        weight, bias = self.objectness_projection.weight, self.objectness_projection.bias
        return self._resize_to_output(F.conv2d(unpacked, weight[..., None, None], bias))[0, 0]

    def predict_distances(self, unpacked: Tensor, peaks: Tensor) -> Tensor:
        """Return y^BB [n, 4] (left, top, right, bottom, in 0..1) at `peaks`, flat indices into y^O."""
        return self.box_mlp(self._gather_queries(unpacked, peaks)).sigmoid()

    @abstractmethod
    def activate_logits(self, logits: Tensor) -> Tensor:
        """Convert objectness logits to scores."""

    @abstractmethod
    def _resize_to_output(self, x: Tensor) -> Tensor:
        """Resize [1, channels, rows, columns] from stride 4 to the stride of y^O."""

    @abstractmethod
    def _gather_queries(self, unpacked: Tensor, peaks: Tensor) -> Tensor:
        """Return Q^HR at `peaks`, [n, channels], without computing the rest of it."""

    def _upsample_2x(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=self._align_corners)


class Stride2QueryDecoder(QueryDecoder):
    """The paper's decoder, which ends with a third upsampling."""

    scores_are_probabilities = False
    _align_corners = True

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__(config, stride_8_channels=0, objectness_bias=0.0, box_bias=-4.0)

    def activate_logits(self, logits: Tensor) -> Tensor:
        return F.leaky_relu(logits)

    def _resize_to_output(self, x: Tensor) -> Tensor:
        return self._upsample_2x(x)

    def _gather_queries(self, unpacked: Tensor, peaks: Tensor) -> Tensor:
        _, _, rows, columns = unpacked.shape
        table = unpacked[0].flatten(1).T
        peak_rows = peaks // (2 * columns)
        queries = sum(
            F.embedding(y * columns + x, table) * (y_weight * x_weight)
            for y, y_weight in _compute_corner_aligned_taps(peak_rows, rows)
            for x, x_weight in _compute_corner_aligned_taps(peaks - peak_rows * (2 * columns), columns)
        )
        return cast(Tensor, queries)


class Stride4QueryDecoder(QueryDecoder):
    """The narrow head's decoder, which predicts directly from the unpacked queries."""

    scores_are_probabilities = True
    _align_corners = False

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__(config, stride_8_channels=64, objectness_bias=-3.0, box_bias=-2.5)

    def activate_logits(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _resize_to_output(self, x: Tensor) -> Tensor:
        return x

    def _gather_queries(self, unpacked: Tensor, peaks: Tensor) -> Tensor:
        return F.embedding(peaks, unpacked[0].flatten(1).T)


def build_query_decoder(config: GeCoConfig) -> QueryDecoder:
    """Return a newly initialized decoder for the head of `config`."""
    return Stride4QueryDecoder(config) if config.uses_sam2 else Stride2QueryDecoder(config)


def _compute_corner_aligned_taps(index: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Return the two (source index, weight) pairs of `index` on an axis upsampled from `length` to `2 * length`.

    Integer arithmetic keeps the indices exact at any precision.
    """
    denominator = torch.full_like(index, 2 * length - 1)
    lower = index * (length - 1) // denominator
    remainder = index * (length - 1) - lower * denominator
    fraction = (remainder.float() / denominator.float())[:, None]
    return [(lower, 1 - fraction), (lower + (remainder > 0).to(lower.dtype), fraction)]
