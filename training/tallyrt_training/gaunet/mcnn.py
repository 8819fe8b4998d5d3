"""MCNN (Zhang et al., 2016): three columns with different receptive fields."""

from __future__ import annotations

from torch import nn

from .layers import EARLY_SPREAD, ConvolutionFactory, ParallelBranches, PyramidPooling


def _build_column(build_conv: ConvolutionFactory, width: int, kernel_size: int, kernel_count: int) -> nn.Sequential:
    return nn.Sequential(
        *(build_conv(3, width, kernel_size + 2, 16, EARLY_SPREAD), nn.ReLU(), nn.MaxPool2d(2)),
        *(build_conv(width, 2 * width, kernel_size, 16, EARLY_SPREAD), nn.ReLU(), nn.MaxPool2d(2)),
        *(build_conv(2 * width, width, kernel_size, kernel_count), nn.ReLU()),
        *(build_conv(width, width // 2, kernel_size, kernel_count), nn.ReLU()),
    )


class MCNN(nn.Sequential):
    """Maps [batch, 3, height, width] to one channel at stride 4."""

    def __init__(self, build_conv: ConvolutionFactory) -> None:
        super().__init__()
        self.columns = ParallelBranches(
            [
                _build_column(build_conv, width=16, kernel_size=7, kernel_count=6),
                _build_column(build_conv, width=20, kernel_size=5, kernel_count=4),
                _build_column(build_conv, width=24, kernel_size=3, kernel_count=2),
            ]
        )
        self.pyramid = PyramidPooling(build_conv, 30, 16, kernel_count=8)
        self.output = nn.Conv2d(30 + 3 * 16, 1, 1)
