"""GauNet: density networks built on the low-rank Gaussian convolution."""

from .gaussian_conv import GaussianConv2d
from .swap import swap_convolutions

__all__ = ["GaussianConv2d", "swap_convolutions"]
