"""Quantization parameters: the 256 levels that each input channel of a layer is rounded to.

Each channel has its own scale and zero point. Both are folded into the weights and the bias, so the product is still a
plain one of uint8 and int8. This is SmoothQuant (Xiao et al., 2023), with its strength chosen for each layer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .calibration import ChannelStatistics

_MIGRATION_STRENGTHS = (0.25, 0.5, 0.75)  # 1 would fit the inputs' ranges, and 0 the weights'
HEADROOM = 1.3
"""The factor on each calibrated range. Other images exceed that range, and clipping costs more than coarser levels."""


@dataclass(frozen=True)
class QuantizationParameters:
    """A channel's value is `scale * (level - zero_point)`.

    `relative_noise` is the layer's expected error, divided by its output's standard deviation.
    """

    scale: NDArray[np.float32]
    zero_point: NDArray[np.uint8]
    relative_noise: float


def select_quantization_parameters(weights: NDArray[Any], statistics: ChannelStatistics) -> QuantizationParameters:
    """Return the grid with the least noise for `weights` [outputs, inputs, taps], whose input has `statistics`."""
    low, high = np.minimum(statistics.min, 0), np.maximum(statistics.max, 0)
    magnitudes = np.abs(weights).max(axis=2)
    input_range, weight_range = (
        np.maximum(extent, 1e-3 * extent.mean() + 1e-12) for extent in (high - low, magnitudes.max(axis=0))
    )
    squared_norms, grids = np.einsum("oit,oit->i", weights, weights), []
    for strength in _MIGRATION_STRENGTHS:
        scale = input_range**strength / weight_range ** (1 - strength)
        scale = (scale * HEADROOM * (input_range / scale).max() / 255).astype(np.float32)
        # Unused levels go to the side on which the values extend far from their mean: after a GELU, all above.
        zero_point = np.round(255 * (statistics.mean - low) / input_range - statistics.mean / scale)
        zero_point = np.clip(zero_point, 0, 255) * (low.min() < 0)
        weight_scales = (magnitudes * scale).max(axis=1) / 127
        weight_noise = weights.shape[2] * np.square(weight_scales).sum() * (statistics.variance / scale**2).sum()
        input_noise, output_variance = squared_norms @ scale**2, squared_norms @ statistics.variance
        relative_noise = np.sqrt((input_noise + weight_noise) / 12 / (output_variance + 1e-30))
        grids.append(QuantizationParameters(scale, zero_point.astype(np.uint8), float(relative_noise)))
    return min(grids, key=lambda grid: grid.relative_noise)


def quantize_weights(
    weights: NDArray[Any], grid: QuantizationParameters, input_mean: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return `weights` [outputs, inputs, taps] in int8, each output's scale, and a bias.

    The bias cancels the zero points of `grid` and, for an input of `input_mean`, the weights' rounding error.
    """
    scaled = weights * grid.scale[:, None]
    output_scales = np.maximum(np.abs(scaled).max(axis=(1, 2)), 1e-20) / np.float32(127)
    quantized = np.round(scaled / output_scales[:, None, None]).astype(np.int8)
    mean_levels = input_mean / grid.scale + grid.zero_point
    bias = weights.sum(axis=2) @ input_mean - output_scales * (quantized.sum(axis=2, dtype=float) @ mean_levels)
    return quantized, output_scales, bias.astype(np.float32)
