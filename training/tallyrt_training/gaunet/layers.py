"""Layers that the four density networks share."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .gaussian_conv import GaussianConv2d

EARLY_SPREAD, LATE_SPREAD = 0.5, 0.1
"""The spread of the variances in a network's first two layers, and in the others (section 4.3)."""


@dataclass(frozen=True)
class ConvolutionFactory:
    """Builds the layers that the paper replaces: `GaussianConv2d` if `gaussian`, and `nn.Conv2d` otherwise."""

    gaussian: bool
    sigma: float = 1.0

    def __call__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        kernel_count: int,
        spread: float = LATE_SPREAD,
        *,
        stride: int = 1,
        dilation: int = 1,
        bias: bool = True,
    ) -> nn.Module:
        """Return a He-initialized layer with "same" padding. `nn.Conv2d` ignores `kernel_count` and `spread`."""
        padding, groups = dilation * (kernel_size // 2), 1
        conv_args = (in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        layer = (
            GaussianConv2d(*conv_args, kernels=kernel_count, spread=spread, sigma=self.sigma)
            if self.gaussian
            else nn.Conv2d(*conv_args)
        )
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer


def build_plain_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    """Return an `nn.Conv2d` that is padded and initialized like the layers that the paper replaces."""
    return ConvolutionFactory(gaussian=False)(in_channels, out_channels, kernel_size, kernel_count=0)


class ParallelBranches(nn.ModuleList):
    """Applies each module to the same input, and concatenates the outputs' channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    """Multiply the height and width of [batch, channels, height, width] by `factor`."""
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


class PyramidPooling(nn.Module):
    """Figure 3's block. Its pooling windows have a fixed size, not a fraction of the image, so it can run in tiles."""

    POOL_SIZES = (1, 2, 4)

    def __init__(
        self, build_conv: ConvolutionFactory, in_channels: int, level_channels: int, kernel_count: int
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(build_conv(in_channels, level_channels, 3, kernel_count) for _ in self.POOL_SIZES)

    def forward(self, x: Tensor) -> Tensor:
        outputs = [
            F.relu(level(x)) if size == 1 else upsample_bilinear(F.relu(level(F.avg_pool2d(x, size))), size)
            for size, level in zip(self.POOL_SIZES, self.levels, strict=True)
        ]
        return torch.cat([x, *outputs], dim=1)
