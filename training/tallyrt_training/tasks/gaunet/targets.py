"""Density targets (equation 1), annotation noise (section 4.5), and the loss."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.special import ndtr
from torch import Tensor

_MIN_SIGMA, _MAX_SIGMA = 2.0, 10.0  # pixels
_REGION_SIDES = (32, 128)  # pixels


def compute_kernel_sigmas(points: NDArray[Any]) -> NDArray[Any]:
    """Return each point's standard deviation in pixels: a quarter of its mean distance to its 3 nearest neighbors."""
    distances = KDTree(points).query(points, k=[2, 3, 4])[0]
    return np.asarray(np.clip(distances.mean(axis=1) / 4, _MIN_SIGMA, _MAX_SIGMA))


def build_density_target(points: NDArray[Any], size: tuple[int, int], cell: int) -> NDArray[np.float32]:
    """Return the density map [rows, columns] of `points` in an image of `size` (width, height).

    Every point adds exactly 1, even if it is outside the image.
    """
    points = np.clip(points, 0, size)
    sigmas = compute_kernel_sigmas(points)
    column_edges, row_edges = (np.append(np.arange(0, side, cell), side) for side in size)
    density = np.zeros((len(row_edges) - 1, len(column_edges) - 1))
    for (x, y), sigma in zip(points.tolist(), sigmas.tolist(), strict=True):
        left, column_masses = _integrate_gaussian(column_edges, x, sigma)
        top, row_masses = _integrate_gaussian(row_edges, y, sigma)
        density[top : top + len(row_masses), left : left + len(column_masses)] += row_masses[:, None] * column_masses
    return density.astype(np.float32)


def _integrate_gaussian(edges: NDArray[Any], center: float, sigma: float) -> tuple[int, NDArray[Any]]:
    """Return the index of the first cell within 4 `sigma`, and the Gaussian's normalized mass in each such cell."""
    first, last = edges.searchsorted((center - 4 * sigma, center + 4 * sigma))
    first = max(first - 1, 0)
    cdf = ndtr((edges[first : last + 1] - center) / sigma)
    return first, (cdf[1:] - cdf[:-1]) / (cdf[-1] - cdf[0])


def add_annotation_noise(points: NDArray[Any], distance: float, rng: np.random.Generator) -> NDArray[Any]:
    """Return `points`, each moved by `distance` pixels in a random direction."""
    angles = rng.uniform(0, 2 * np.pi, len(points))
    return np.asarray(points + distance * np.stack([np.cos(angles), np.sin(angles)], axis=1))


def compute_density_loss(rates: Tensor, density: Tensor, target: Tensor, cell: int) -> Tensor:
    """Return the loss in objects per crop. The tensors are [batch, rows, columns].

    It sums the Poisson deviance of `rates` in each cell, which localizes the objects, and the count errors of `density`
    in square regions.
    """
    loss = (rates - target + torch.xlogy(target, target) - target * (rates + 1e-8).log()).sum()
    for side in _REGION_SIDES:
        count_errors = F.avg_pool2d(density - target, side // cell, ceil_mode=True, divisor_override=1)
        loss = loss + count_errors.abs().sum() / len(_REGION_SIDES)
    return loss / len(target)
