"""The low-rank Gaussian convolution (equations 9 to 14), as defined in docs/gaussian-convolution.md."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .bank import SAMPLED_BANK_SIZE, compute_initial_logits, select_representatives

Pair = tuple[int, int]
Form = Literal["factored", "half-folded", "folded"]

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
# With fewer output channels, computing K maps costs more than the smaller matrix product saves.
_MIN_FACTORED_CHANNELS = 64


def compute_bilinear_taps(offsets: Tensor, window: Sequence[int]) -> Tensor:
    """Return kernels [in, K, *window] that hold equation 13's four bilinear weights for `offsets` [in, K, 2]."""
    rows, columns = (
        F.relu(1 - (offset[..., None] + (side - 1) / 2 - torch.arange(side, device=offset.device)).abs())
        for offset, side in zip(offsets.unbind(-1), window, strict=True)
    )
    return rows[..., None] * columns[..., None, :]


def translate_gaussians(blur: Tensor, taps: Tensor) -> Tensor:
    """Return `blur` translated to the offset of each of `taps` (equation 12), as [in, K, height, width]."""
    return F.conv_transpose2d(taps.flatten(0, 1)[:, None], blur[None, None])[:, 0].unflatten(0, taps.shape[:2])


def fold_kernel(weight: Tensor, taps: Tensor) -> Tensor:
    """Return the kernel [out, in / groups, height, width] that mixes `taps` [in, K, height, width] by `weight`."""
    groups = len(taps) // weight.shape[1]
    grouped = (tensor.unflatten(0, (groups, -1)) for tensor in (weight, taps))
    return torch.einsum("goik,gikyx->goiyx", *grouped).flatten(0, 1)


class GaussianConv2d(nn.Module):
    """A drop-in replacement for `nn.Conv2d`: the same arguments give the same output shape.

    It blurs the input, reads each channel at `kernels` sub-pixel offsets, and mixes the readings. `kernel_size` and
    `dilation` bound the offsets to the window that `nn.Conv2d` would see (a side of 1 gets one pixel each way). The
    blur mixes `kernels` Gaussians whose variances lie within `spread` of 1, in units of `sigma` squared.
    Every `form` computes the same function.
    """

    bank: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | str = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        kernels: int = 4,
        spread: float = 0.1,
        sigma: float = 1.0,
    ) -> None:
        super().__init__()
        if not (1 <= kernels <= SAMPLED_BANK_SIZE and 0 <= spread <= 0.5 and sigma > 0):
            raise ValueError(
                f"kernels must be from 1 to {SAMPLED_BANK_SIZE}, spread from 0 to 0.5, and sigma above 0, "
                f"got kernels={kernels}, spread={spread}, sigma={sigma}"
            )
        conv: Any = nn.Conv2d(  # validates the arguments, and resolves the paddings "same" and "valid"
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, "meta"
        )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding = conv.kernel_size, conv.stride, conv.padding
        self.dilation, self.padding_mode, self.kernels = conv.dilation, padding_mode, kernels

        bank = select_representatives(kernels, spread, sigma)
        extents = [spacing * (side - 1) for side, spacing in zip(self.kernel_size, self.dilation, strict=True)]
        self.window = tuple((extent or 2) + 1 for extent in extents)
        self.margins = tuple(bank.shape[1] // 2 + (extent == 0) for extent in extents)
        # Left, right, top and bottom, as `F.pad` takes them.
        left, right, top, bottom = conv._reversed_padding_repeated_twice
        y_margin, x_margin = self.margins
        self.pads = (left + x_margin, right + x_margin, top + y_margin, bottom + y_margin)
        factored_is_cheaper = kernels < math.prod(self.window) and out_channels // groups >= _MIN_FACTORED_CHANNELS
        # The gradient of a strided depthwise convolution is slow on a CPU.
        self.form: Form = "factored" if factored_is_cheaper and self.stride == (1, 1) else "half-folded"

        factory_kwargs = {"device": device, "dtype": dtype or torch.get_default_dtype()}
        self.register_buffer("bank", torch.tensor(bank, **factory_kwargs))
        self.logits = nn.Parameter(torch.tensor(compute_initial_logits(bank, sigma), **factory_kwargs))
        # A sunflower spiral covers the window evenly for any K. Each channel has its own random rotation.
        ordinals = torch.arange(kernels, **factory_kwargs) + 0.5
        angles = _GOLDEN_ANGLE * ordinals + 2 * math.pi * torch.rand(in_channels, 1, **factory_kwargs)
        spiral = 0.9 * (ordinals / kernels).sqrt()[:, None] * torch.stack([angles.sin(), angles.cos()], dim=-1)
        self.raw_offsets = nn.Parameter(spiral.atanh())
        init_bound = (in_channels // groups * kernels) ** -0.5
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, kernels, **factory_kwargs))
        self.bias = (
            nn.Parameter(torch.empty(out_channels, **factory_kwargs).uniform_(-init_bound, init_bound))
            if bias
            else None
        )
        nn.init.uniform_(self.weight, -init_bound, init_bound)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "kernels")
        keywords = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {keywords}"

    def compute_blur_kernel(self) -> Tensor:
        """Return the blur kernel [side, side]: the bank mixed by equation 9's softmax weights."""
        return torch.einsum("k,kyx->yx", self.logits.softmax(dim=0), self.bank)

    def compute_offsets(self) -> Tensor:
        """Return the offsets [in, K, 2] at which each channel is read, as (y, x) pixels from the window's center."""
        return self.raw_offsets.tanh() * (self.raw_offsets.new_tensor(self.window) - 1) / 2

    def compute_taps(self) -> Tensor:
        """Return the bilinear kernels [in, K, *window] that read at the offsets."""
        return compute_bilinear_taps(self.compute_offsets(), self.window)

    def _pad_and_convolve(self, x: Tensor, kernel: Tensor, **options: Any) -> Tensor:
        left, right, top, bottom = self.pads
        if self.padding_mode == "zeros" and (left, top) == (right, bottom):
            return F.conv2d(x, kernel, padding=(top, left), **options)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.conv2d(F.pad(x, self.pads, mode), kernel, **options)

    def _blur_input(self, x: Tensor) -> Tensor:
        """Pad and blur `x`.

        This is the only padding, so the blur extends into the border and the layer folds exactly.
        """
        return self._pad_and_convolve(
            x, self.compute_blur_kernel().expand(self.in_channels, 1, -1, -1), groups=self.in_channels
        )

    def compute_readings(self, x: Tensor) -> list[Tensor]:
        """Return K maps [batch, in, height, width]: the blurred `x`, read at each offset.

        One convolution with K outputs for each channel would be much slower on a CPU.
        """
        blurred = self._blur_input(x)
        return [
            F.conv2d(blurred, taps, stride=self.stride, groups=self.in_channels)
            for taps in self.compute_taps().split(1, dim=1)
        ]

    def forward(self, x: Tensor) -> Tensor:
        options = {"bias": self.bias, "stride": self.stride, "groups": self.groups}
        if self.form == "folded":
            kernel = fold_kernel(self.weight, translate_gaussians(self.compute_blur_kernel(), self.compute_taps()))
            return self._pad_and_convolve(x, kernel, **options)
        if self.form == "half-folded":
            return F.conv2d(self._blur_input(x), fold_kernel(self.weight, self.compute_taps()), **options)
        chunked_readings = [reading.chunk(self.groups, dim=-3) for reading in self.compute_readings(x)]
        readings = torch.cat([chunks[group] for group in range(self.groups) for chunks in chunked_readings], dim=-3)
        mixing_kernel = self.weight.transpose(1, 2).flatten(1)[..., None, None]
        return F.conv2d(readings, mixing_kernel, self.bias, groups=self.groups)
