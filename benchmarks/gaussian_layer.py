"""The GauNet paper's Table 2: what each acceleration of the Gaussian convolution saves in MCNN, on one 256 x 256 image.

python benchmarks/gaussian_layer.py
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt_training.gaunet.bank import SAMPLED_BANK_SIZE
from tallyrt_training.gaunet.gaussian_conv import GaussianConv2d, translate_gaussians
from tallyrt_training.gaunet.layers import ConvolutionFactory
from tallyrt_training.gaunet.mcnn import MCNN

ROUND_COUNT = 3
REFERENCE = "low rank and translation"


def convolve_with_gaussian(layer: GaussianConv2d, padded: Tensor, gaussian: Tensor, taps: Tensor) -> Tensor:
    """Convolve each channel of `padded` with `gaussian`, translated by `taps`."""
    return F.conv2d(padded, translate_gaussians(gaussian, taps), stride=layer.stride, groups=layer.in_channels)


def compute_vanilla_readings(layer: GaussianConv2d, x: Tensor) -> list[Tensor]:
    """Compute equation 7: a convolution for each Gaussian, which has its own mean and covariance."""
    padded = F.pad(x, layer.pads)
    return [
        convolve_with_gaussian(layer, padded, *pair)
        for pair in zip(layer.bank, layer.compute_taps().split(1, dim=1), strict=True)
    ]


def compute_low_rank_readings(layer: GaussianConv2d, x: Tensor) -> list[Tensor]:
    """Compute equation 10: a convolution for each of K means and K covariances."""
    padded, weighted = F.pad(x, layer.pads), layer.logits.softmax(dim=0)[:, None, None] * layer.bank
    means = layer.compute_taps().split(1, dim=1)
    return [
        sum((convolve_with_gaussian(layer, padded, gaussian, taps) for gaussian in weighted), x.new_zeros(()))
        for taps in means
    ]


def build_mcnn(
    readings: Callable[[GaussianConv2d, Tensor], list[Tensor]] | None, kernel_count: int | None = None
) -> nn.Module:
    """Return a seeded GauNet-MCNN whose layers call `readings`. With None, they keep the form that training uses."""

    def create_layer(inputs: int, outputs: int, side: int, default_count: int, *spread: float) -> nn.Module:
        layer: Any = ConvolutionFactory(gaussian=True)(inputs, outputs, side, kernel_count or default_count, *spread)
        if readings:
            layer.form, layer.compute_readings = "factored", partial(readings, layer)
        return layer

    torch.manual_seed(0)
    return MCNN(cast(ConvolutionFactory, create_layer))


def main() -> None:
    networks = {
        "vanilla": build_mcnn(compute_vanilla_readings, SAMPLED_BANK_SIZE),
        "low rank": build_mcnn(compute_low_rank_readings),
        REFERENCE: build_mcnn(GaussianConv2d.compute_readings),
        "the same, half-folded": build_mcnn(None),
        "plain convolutions": MCNN(ConvolutionFactory(gaussian=False)),
    }
    image = torch.randn(1, 256, 256, 3).permute(0, 3, 1, 2)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in networks}
    outputs = {}
    for name in [*networks] * ROUND_COUNT:
        start = time.perf_counter()
        output = networks[name](image)
        backward_start = time.perf_counter()
        output.sum().backward()
        times[name].append((backward_start - start, time.perf_counter() - backward_start))
        outputs[name] = output.detach()
    for name in ("low rank", "the same, half-folded"):
        torch.testing.assert_close(outputs[name], outputs[REFERENCE], rtol=0, atol=1e-4)

    min_ms = {name: 1000 * torch.tensor(rounds).amin(dim=0) for name, rounds in times.items()}
    print(f"{'':26}{'forward, ms':>13}{'backward, ms':>14}{'forward':>10}{'backward':>10}")
    for name, (forward, backward) in min_ms.items():
        ratios = "".join(f"{ratio:9.2f}x" for ratio in min_ms[name] / min_ms[REFERENCE])
        print(f"{name:26}{forward:13.0f}{backward:14.0f}{ratios}")


if __name__ == "__main__":
    main()
