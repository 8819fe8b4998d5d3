"""Density maps: resizing, tiles and peaks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tallyrt.core.density_maps import compute_peak_centroids, resize_density
from tallyrt.core.settings import GauNetSettings
from tallyrt.core.tiling import SIDE_MULTIPLE, plan_density_tiles

SEEDS = st.integers(0, 9999)


def generate_sizes(max_side):
    return st.tuples(st.integers(1, max_side), st.integers(1, max_side))


@given(generate_sizes(200), generate_sizes(300), SEEDS)
def test_resize_density_preserves_sum(image_size, size, seed):
    density = np.random.default_rng(seed).random((-(-image_size[1] // 4), -(-image_size[0] // 4)), np.float32) ** 8
    resized = resize_density(density, (4, 4), image_size, size)
    assert resized.shape == size[::-1] and resized.min() >= 0
    assert resized.sum(dtype=float) == pytest.approx(density.sum(dtype=float), rel=1e-5)


def test_resize_density_preserves_positions():
    density = np.array([[0, 0, 6], [16, 0, 0]], np.float32)  # the image ends inside the last column
    expected = np.zeros((8, 10))
    expected[:4, 8:], expected[4:, :4] = 0.75, 1
    np.testing.assert_allclose(resize_density(density, (4, 4), (10, 8), (10, 8)), expected)


@given(generate_sizes(6000), st.sampled_from([512, 2048]), st.sampled_from([32, 128]))
def test_plan_density_tiles_covers_each_block_once_with_halo(size, side, halo):
    block_counts = -(-np.array(size) // SIDE_MULTIPLE)
    coverage = np.zeros(block_counts, int)
    for tile in plan_density_tiles(GauNetSettings(4, side, halo, 0.01), size):
        start, end = np.array(tile.origin), np.add(tile.origin, tile.size)
        core_start, core_end = np.reshape(tile.core, (2, 2))
        assert max(tile.size) <= side and not (np.array([start, end]) % SIDE_MULTIPLE).any()
        assert ((start == 0) | (core_start - start >= halo)).all()
        assert ((end == block_counts * SIDE_MULTIPLE) | (end - core_end >= halo)).all()
        x1, y1, x2, y2 = (int(coordinate // SIDE_MULTIPLE) for coordinate in tile.core)
        coverage[x1:x2, y1:y2] += 1
    assert (coverage == 1).all()


def test_compute_peak_centroids_merges_tied_neighbors():
    density = np.zeros((5, 6), np.float32)
    density[1, 1:3], density[4, 5] = 1, 2
    centroids, heights = compute_peak_centroids(density, np.array([[1, 1], [2, 1], [5, 4]]))
    assert (centroids.tolist(), heights.tolist()) == ([[5.5, 4.5], [2, 1.5]], [2, 1])
