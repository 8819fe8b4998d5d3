"""SANet (Cao et al., 2018): scale aggregation modules, then a decoder of transposed convolutions.

Batch norm replaces its instance norm, whose statistics would differ from tile to tile.
"""

from __future__ import annotations

from torch import nn

from .layers import EARLY_SPREAD, LATE_SPREAD, ConvolutionFactory, ParallelBranches, PyramidPooling

_KERNEL_SIZES = (1, 3, 5, 7)


def _add_norm_and_relu(layer: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return _add_norm_and_relu(conv, out_channels)


def _build_upsampling_block(channels: int) -> nn.Sequential:
    return _add_norm_and_relu(nn.ConvTranspose2d(channels, channels, 2, stride=2, bias=False), channels)


def _build_aggregation_module(
    build_conv: ConvolutionFactory,
    in_channels: int,
    branch_channels: int,
    kernel_counts: tuple[int, ...],
    spread: float,
) -> ParallelBranches:
    """Return one branch for each kernel size. After the first module, those above 1 x 1 first halve the channels."""
    branches = ParallelBranches()
    for kernel_size, kernel_count in zip(_KERNEL_SIZES, kernel_counts, strict=True):
        has_reduction = kernel_size > 1 and in_channels > 3
        conv_channels = in_channels // 2 if has_reduction else in_channels
        reduction = [_build_conv_block(in_channels, conv_channels, 1)] if has_reduction else []
        conv = build_conv(conv_channels, branch_channels, kernel_size, kernel_count, spread, bias=False)
        branches.append(nn.Sequential(*reduction, _add_norm_and_relu(conv, branch_channels)))
    return branches


class SANet(nn.Sequential):
    """Maps [batch, 3, height, width] to one channel at stride 4."""

    def __init__(self, build_conv: ConvolutionFactory) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(_build_aggregation_module(build_conv, 3, 16, (16,) * 4, EARLY_SPREAD), nn.MaxPool2d(2)),
            *(_build_aggregation_module(build_conv, 64, 32, (16,) * 4, EARLY_SPREAD), nn.MaxPool2d(2)),
            *(_build_aggregation_module(build_conv, 128, 32, (8, 6, 4, 2), LATE_SPREAD), nn.MaxPool2d(2)),
            _build_aggregation_module(build_conv, 128, 16, (8, 6, 4, 2), LATE_SPREAD),
        )
        self.pyramid = PyramidPooling(build_conv, 64, 16, kernel_count=16)
        self.decoder = nn.Sequential(
            *(_build_conv_block(64 + 3 * 16, 64, 9), _build_upsampling_block(64)),
            *(_build_conv_block(64, 32, 7), _build_upsampling_block(32)),
            *(_build_conv_block(32, 16, 5), _build_upsampling_block(16)),
            *(_build_conv_block(16, 16, 3), _build_conv_block(16, 16, 5), nn.AvgPool2d(4)),
        )
        self.output = nn.Conv2d(16, 1, 1)
