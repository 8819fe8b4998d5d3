"""Arithmetic on density maps."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import Error

from .tiling import Size, Tile

_NEIGHBOR_OFFSETS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])


def allocate_density_map(size: Size, cell: int) -> NDArray[np.float32]:
    """Return an uninitialized map for an image of `size` (width, height), with one value per `cell` x `cell` pixels."""
    return np.empty((-(-size[1] // cell), -(-size[0] // cell)), np.float32)


def copy_tile_core(density: NDArray[Any], tile_density: NDArray[Any], tile: Tile, cell: int) -> None:
    """Copy the cells in the core of `tile` from its own map into `density`, the whole image's map."""
    (x, y), (x1, y1, x2, y2) = (np.array(pixels, int) // cell for pixels in (tile.origin, tile.core))
    core = density[y1:y2, x1:x2]
    core[:] = tile_density[y1 - y :, x1 - x :][: core.shape[0], : core.shape[1]]


def resize_density(
    density: NDArray[Any], cell: tuple[float, float], image_size: Size, size: Size
) -> NDArray[np.float32]:
    """Return `density` resampled to `size` (width, height), with the same sum.

    Each cell's value is divided among the new cells that it overlaps. `cell` is a cell's (width, height) in pixels; the
    last row and column are truncated at `image_size`.
    """
    if len(size) != 2 or not all(isinstance(side, int | np.integer) and side >= 1 for side in size):
        raise Error(f"a density map's size must be (width, height) as integers of at least 1, got {size}")
    for axis in (0, 1):  # each pass resizes the rows, and transposes the map
        edges = np.append(np.arange(density.shape[1]) * cell[axis], image_size[axis])
        new_edges = np.linspace(0, image_size[axis], size[axis] + 1)
        resized = np.empty((size[axis], len(density)), np.float32)
        for index, row in enumerate(density):
            resized[:, index] = np.diff(np.interp(new_edges, edges, np.append(0, row.cumsum(dtype=np.float64))))
        density = np.maximum(resized, 0, out=resized)
    return density


def compute_peak_centroids(density: NDArray[Any], cells: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the centroids and the heights of the peaks at [n, 2] `cells` (x, y), highest first.

    A centroid is the center of mass of the 3 x 3 neighborhood, in cells. Of neighbors that tie, only the first is kept.
    """
    x, y = (cells[:, None] + _NEIGHBOR_OFFSETS + 1).transpose(2, 0, 1)
    neighborhoods = np.pad(density, 1)[y, x]
    kept = np.flatnonzero(neighborhoods[:, :4].max(axis=1) < neighborhoods[:, 4])
    kept = kept[np.argsort(-neighborhoods[kept, 4], kind="stable")]
    neighborhoods = neighborhoods[kept]
    offsets = neighborhoods @ _NEIGHBOR_OFFSETS / neighborhoods.sum(axis=1, keepdims=True)
    return cells[kept] + 0.5 + offsets, neighborhoods[:, 4]
