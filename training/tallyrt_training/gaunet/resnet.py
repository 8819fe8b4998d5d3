"""ResNet-50's first three stages, named as in its published weights, and a small decoder."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import ConvolutionFactory, build_plain_conv, upsample_bilinear

KERNEL_COUNT = 4
"""The number of Gaussian kernels in each bottleneck."""


class Bottleneck(nn.Module):
    """ResNet's residual block, whose 3 x 3 convolution comes from `build_conv`."""

    def __init__(self, build_conv: ConvolutionFactory, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(in_channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = build_conv(width, width, 3, KERNEL_COUNT, stride=stride, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Sequential()
        if in_channels != 4 * width:
            self.downsample.extend(
                [nn.Conv2d(in_channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width)]
            )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn1(self.conv1(x)).relu_()
        residual = self.bn2(self.conv2(residual)).relu_()
        return self.bn3(self.conv3(residual)).add_(self.downsample(x)).relu_()


def _build_stage(
    build_conv: ConvolutionFactory, in_channels: int, width: int, stride: int, block_count: int
) -> nn.Sequential:
    other_blocks = (Bottleneck(build_conv, 4 * width, width) for _ in range(block_count - 1))
    return nn.Sequential(Bottleneck(build_conv, in_channels, width, stride), *other_blocks)


class ResNet50(nn.Module):
    """Maps [batch, 3, height, width] to one channel at stride 4.

    The paper runs the third stage at stride 8. Here it keeps its stride of 16, at a quarter of the computation,
    and the decoder takes the detail from the second stage. Each decoder cell predicts 2 x 2 cells of the output.
    """

    def __init__(self, build_conv: ConvolutionFactory) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = _build_stage(build_conv, 64, 64, 1, block_count=3)
        self.layer2 = _build_stage(build_conv, 256, 128, 2, block_count=4)
        self.layer3 = _build_stage(build_conv, 512, 256, 2, block_count=6)
        self.fine, self.coarse = nn.Conv2d(512, 128, 1), nn.Conv2d(1024, 128, 1, bias=False)
        self.decoder = build_plain_conv(128, 64, 3)
        self.output = nn.Conv2d(64, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, stride=2, padding=1)
        stride_8 = self.layer2(self.layer1(x))
        merged = F.relu(self.fine(stride_8) + upsample_bilinear(self.coarse(self.layer3(stride_8)), 2))
        return F.pixel_shuffle(self.output(self.decoder(merged).relu_()), 2)
