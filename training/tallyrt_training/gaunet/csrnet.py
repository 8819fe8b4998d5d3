"""CSRNet (Li et al., 2018): VGG-16's first ten layers, then dilated branches."""

from __future__ import annotations

from itertools import pairwise

from torch import nn

from .layers import ConvolutionFactory, ParallelBranches, PyramidPooling, build_plain_conv

_BRANCH_SPECS = {"A": ((1,) * 6, 2), "B": ((2,) * 6, 4), "C": ((2, 2, 2, 4, 4, 4), 6), "D": ((4,) * 6, 8)}
"""Each branch's dilations, and its number of Gaussian kernels."""

_BRANCH_WIDTHS = (512, 512, 512, 512, 256, 128, 64)


def build_front_end() -> nn.Sequential:
    """Return VGG-16's first ten convolutions, with the layer indices of its published weights."""
    layers: list[nn.Module] = []
    for widths in ((3, 64, 64), (64, 128, 128), (128, 256, 256, 256), (256, 512, 512, 512)):
        for in_channels, out_channels in pairwise(widths):
            layers += [build_plain_conv(in_channels, out_channels, 3), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers[:-1])


def build_branch(build_conv: ConvolutionFactory, name: str) -> nn.Sequential:
    """Return the dilated back end that CSRNet's paper calls `name`: "A", "B", "C" or "D"."""
    dilations, kernel_count = _BRANCH_SPECS[name]
    layers = []
    for (in_channels, out_channels), dilation in zip(pairwise(_BRANCH_WIDTHS), dilations, strict=True):
        layers += [build_conv(in_channels, out_channels, 3, kernel_count, dilation=dilation), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class CSRNet(nn.Sequential):
    """Maps [batch, 3, height, width] to one channel at stride 8."""

    def __init__(self, build_conv: ConvolutionFactory) -> None:
        super().__init__()
        self.features = build_front_end()
        self.branches = ParallelBranches(build_branch(build_conv, name) for name in _BRANCH_SPECS)
        self.pyramid = PyramidPooling(build_conv, 256, 64, kernel_count=8)
        self.output = nn.Conv2d(256 + 3 * 64, 1, 1)
