"""What is compared of GauNet, and the tolerances."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.tiling import Size
from tallyrt.counters.gaunet import GauNetCounter
from tallyrt.samples import render_crowd_scene

SAMPLES = {"a sparse crowd": ((500, 375), 80), "a dense crowd": ((352, 480), 700)}
"""The size of each sample scene, and its number of people."""

TOLERANCES = {
    "fp32": {"count": 0.001, "map": 0.001, "points": 0.01},
    "bf16": {"count": 0.005, "map": 0.08, "points": 0.08},  # half of the 1% that must hold for every image
    "int8": {"count": 0.015, "map": 0.15, "points": 0.08},
    "fp16": {"count": 0.01, "map": 0.03, "points": 0.04},
}
"""The maximum of each of `compute_errors`, by precision."""


@dataclass(frozen=True)
class GauNetOutputs:
    """`rates` is the map before faint values become zero, so that a model of other objects is still checked."""

    count: float
    rates: NDArray[Any]
    point_count: int


def collect_outputs(counter: GauNetCounter, sample: tuple[Size, int], is_reference: bool) -> GauNetOutputs:
    """Count one of `SAMPLES`. A reference's outputs are no different."""
    pixels = render_crowd_scene(*sample)
    result = counter.count(pixels)
    return GauNetOutputs(result.count, counter.compute_rates(pixels), len(result.points))


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the summed absolute error of a density map, over the expected map's sum."""
    return float(np.abs(actual - expected).sum() / max(expected.sum(), 1e-3))


def compute_errors(expected: GauNetOutputs, actual: GauNetOutputs) -> dict[str, float]:
    """Return the relative errors. The number of points may also differ by two, since a peak can lie on the floor."""
    return {
        "count": abs(actual.count - expected.count) / max(expected.count, 1),
        "map": compute_relative_error(actual.rates, expected.rates),
        "points": max(abs(actual.point_count - expected.point_count) - 2, 0) / max(expected.point_count, 1),
    }
