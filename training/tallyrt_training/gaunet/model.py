"""GauNet: computes a density map from pixels with any of the four networks."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from .config import GauNetConfig
from .csrnet import CSRNet
from .layers import ConvolutionFactory
from .mcnn import MCNN
from .resnet import ResNet50
from .sanet import SANet

_NETWORK_TYPES = {"mcnn": MCNN, "csrnet": CSRNet, "sanet": SANet, "resnet50": ResNet50}

_IMAGENET_MEAN, _IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_RATE_UNIT = 1 / 512  # objects per pixel for a network output of 1, so a dense crowd needs about 1 to 10
_RATE_THRESHOLD = 5e-6  # objects per pixel


class GauNet(nn.Module):
    """A density network, with its input normalization and its output activation."""

    def __init__(self, config: GauNetConfig) -> None:
        super().__init__()
        self.config = config
        self.network = _NETWORK_TYPES[config.network](ConvolutionFactory(config.gaussian, config.sigma))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Convert RGB [batch, height, width, 3] in 0..255 to normalized [batch, 3, height, width]."""
        x = pixels.float().permute(0, 3, 1, 2)
        return (x - x.new_tensor(_IMAGENET_MEAN)[:, None, None]) / x.new_tensor(_IMAGENET_STD)[:, None, None]

    def compute_rates(self, pixels: Tensor) -> Tensor:
        """Return the expected object count of each cell, [batch, rows, columns]. It is positive, as the loss needs."""
        outputs = self.network(self.normalize_pixels(pixels)).float()
        return F.softplus(outputs)[:, 0] * (_RATE_UNIT * self.config.settings.cell**2)

    def rates_to_density(self, rates: Tensor) -> Tensor:
        """Convert `rates` to a density map. Small rates become exactly 0, so that a large empty scene sums to 0."""
        return F.relu(rates - _RATE_THRESHOLD * self.config.settings.cell**2)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the density maps of RGB `pixels` [batch, height, width, 3], whose sides are multiples of 32."""
        return self.rates_to_density(self.compute_rates(pixels))
