"""Counting inside polygons."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tallyrt.errors import Error, format_exception_message

from .result import Result

_MAX_PAIRS_PER_QUERY = 1 << 20  # bounds the memory of a spatial index query


class Region:
    """A polygon of `corners` (x, y), in boundary order, in pixels of the upright image. It may exceed the image."""

    def __init__(self, corners: ArrayLike) -> None:
        import shapely  # deferred, because most programs use no regions

        try:
            points = np.array(corners, dtype=np.float64)
        except (TypeError, ValueError, OverflowError):
            points = np.empty(0)
        if points.shape[1:] != (2,) or len(points) < 3 or not np.isfinite(points).all():
            raise Error("a region must be three or more corners [x, y], all finite numbers")
        self.corners, self._edge_ends = points, np.roll(points, -1, axis=0)
        edges = shapely.linestrings(np.stack([points, self._edge_ends], axis=1))
        self._edge_index = shapely.STRtree(edges)
        # A ring that only touches itself, such as one with a slit to a hole, is valid although it is not simple.
        if not shapely.LinearRing(points).is_simple and any(
            self._edge_index.query(edges[batch], "crosses").size for batch in self._generate_batches(len(edges))
        ):
            raise Error("a region's edges must not cross: list its corners in order along its boundary")
        if abs(_compute_cross_product(points[0], points, self._edge_ends).sum()) / 2 <= 1:
            raise Error("a region must cover more than a pixel: give its corners in pixels, not as fractions")

    def count(self, result: Result) -> Any:
        """Return the number of boxes whose centers are inside, an int; or the integral of the density, a float."""
        if result.density is None:
            return int(self.contains(result.points).sum())
        return self._integrate_density(result.density, result.cell, result.size)

    def contains(self, points: ArrayLike) -> NDArray[np.bool_]:
        """Return which of [n, 2] points are inside. One on the edge between two regions is in exactly one of them."""
        import shapely

        points = np.reshape(np.asarray(points, dtype=np.float64), (-1, 2))
        inside, left, right = np.zeros(len(points), bool), self.corners[:, 0].min(), self.corners[:, 0].max()
        # Shapely's own predicates put a boundary point in both adjacent regions or in neither, so it only finds edges.
        for batch in self._generate_batches(len(points)):
            rows = points[batch, 1]
            point_indices, edge_indices = self._edge_index.query(shapely.box(left, rows, right, rows))
            starts, ends = self.corners[edge_indices], self._edge_ends[edge_indices]
            top, bottom = np.where(starts[:, 1:] < ends[:, 1:], [starts, ends], [ends, starts])
            is_left = _compute_cross_product(top, bottom, points[batch][point_indices]) > 0
            crosses = is_left & (rows[point_indices] < bottom[:, 1])
            inside[batch] = np.bincount(point_indices[crosses], minlength=len(rows)) % 2
        return inside

    def _generate_batches(self, item_count: int) -> Iterator[slice]:
        """Yield slices of so few items that pairing each with every edge takes bounded memory."""
        batch_size = max(1, _MAX_PAIRS_PER_QUERY // len(self.corners))
        return (slice(start, start + batch_size) for start in range(0, item_count, batch_size))

    def _integrate_density(self, density: NDArray[Any], cell: tuple[float, float], size: tuple[int, int]) -> float:
        """Integrate each row's prefix sum along the boundary (Green's theorem). Density is uniform within a cell."""
        grid = [np.append(np.arange(density.shape[1 - axis]) * cell[axis], size[axis]) for axis in (0, 1)]
        prefix_sums, total = density.cumsum(axis=1, dtype=np.float64) - density, 0.0
        for start, edge in zip(self.corners, self._edge_ends - self.corners, strict=True):
            grid_crossings = [(grid[axis] - start[axis]) / edge[axis] for axis in (0, 1) if edge[axis]]
            fractions = np.unique(np.concatenate([[0, 1], *grid_crossings]).clip(0, 1))
            path = start + fractions[:, None] * edge  # each segment lies in one cell
            x, y = (np.interp(path[:, axis], grid[axis], np.arange(len(grid[axis]))) for axis in (0, 1))  # in cells
            midpoints = (np.stack([y[1:] + y[:-1], x[1:] + x[:-1]]) / 2).T
            row, column = np.minimum(midpoints.astype(int), np.subtract(density.shape, 1)).T
            total += np.diff(y) @ (prefix_sums[row, column] + (midpoints[:, 1] - column) * density[row, column])
        return abs(float(total))


def _compute_cross_product(start: NDArray[Any], end: NDArray[Any], point: NDArray[Any]) -> NDArray[Any]:
    """Return twice the triangle's signed area. Its sign gives the side of the line on which `point` lies."""
    edge, to_point = end - start, point - start
    return edge[..., 0] * to_point[..., 1] - edge[..., 1] * to_point[..., 0]


def load_regions(path: str | os.PathLike[str]) -> dict[str, Region]:
    """Return the named regions of a JSON file such as {"door": [[0, 0], [200, 0], [200, 300]]}."""
    try:
        pairs = json.loads(Path(path).read_bytes(), object_pairs_hook=tuple)  # a dict would hide a repeated name
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot read the regions in {path}, which must be JSON: {format_exception_message(error)}"
        ) from error
    if not pairs or not isinstance(pairs, tuple):
        raise Error(f'{path} must name its regions, as in {{"door": [[0, 0], [200, 0], [200, 300]]}}')
    regions = {}
    for name, corners in pairs:
        try:
            if name in regions:
                raise Error("two regions have this name")
            regions[name] = Region(corners)
        except Error as error:
            raise Error(f"{path}, {name!r}: {error}") from None
    return regions
