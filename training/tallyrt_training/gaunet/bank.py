"""The low-rank approximation (section 3.3.1): a few Gaussian kernels that represent a large sampled bank."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLED_BANK_SIZE = 256
"""The number of Gaussians in the sampled bank, as in the paper's vanilla layer."""


def build_gaussian_kernels(covariances: NDArray[Any], sigma: float) -> NDArray[Any]:
    """Return zero-mean, unit-sum kernels [n, side, side], truncated at `2 * sigma`.

    `covariances` is [n, 2, 2], in units of `sigma` squared.
    """
    radius = math.ceil(2 * sigma)
    coordinates = np.mgrid[-radius : radius + 1, -radius : radius + 1] / sigma
    kernels = np.exp(-0.5 * np.einsum("iyx,nij,jyx->nyx", coordinates, np.linalg.inv(covariances), coordinates))
    return kernels / kernels.sum(axis=(1, 2), keepdims=True)


def sample_bank(spread: float, sigma: float) -> NDArray[Any]:
    """Return `SAMPLED_BANK_SIZE` Gaussian kernels whose variances are within `spread` of 1. The seed is fixed.

    The off-diagonal element is within `spread / 2` of 0, which keeps each covariance matrix positive definite.
    """
    y_delta, x_delta, cross_delta = np.random.default_rng(0).uniform(-spread, spread, (3, SAMPLED_BANK_SIZE))
    covariances = np.array([[1 + y_delta, cross_delta / 2], [cross_delta / 2, 1 + x_delta]]).transpose(2, 0, 1)
    return build_gaussian_kernels(covariances, sigma)


@cache
def select_representatives(kernel_count: int, spread: float, sigma: float) -> NDArray[Any]:
    """Return `kernel_count` members of the sampled bank, selected by PCA.

    Eigenvectors have negative lobes and do not blur, so they only partition the bank: the cluster with the largest
    total variance is halved along its first principal component until there are `kernel_count` clusters. Each cluster
    contributes the member nearest to its mean.
    """
    bank = sample_bank(spread, sigma)
    clusters = [bank.reshape(SAMPLED_BANK_SIZE, -1)]
    while len(clusters) < kernel_count:
        clusters.sort(key=lambda cluster: (cluster.var(axis=0).sum() * len(cluster), len(cluster)))
        cluster = clusters.pop()
        component = np.linalg.svd(cluster - cluster.mean(axis=0), full_matrices=False)[2][0]
        clusters += np.array_split(cluster[np.argsort(cluster @ component, kind="stable")], 2)
    members = [cluster[np.square(cluster - cluster.mean(axis=0)).sum(axis=1).argmin()] for cluster in clusters]
    return np.reshape(members, (kernel_count, *bank.shape[1:]))


def compute_initial_logits(bank: NDArray[Any], sigma: float) -> NDArray[Any]:
    """Return each kernel's inner product with the Gaussian of identity covariance (equation 8)."""
    return np.asarray((bank * build_gaussian_kernels(np.eye(2)[None], sigma)).sum(axis=(1, 2)))
