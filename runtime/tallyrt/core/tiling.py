"""Scaling an image to network pixels, and dividing it into overlapping tiles.

Network pixels are image pixels times the scale. Sizes are (width, height).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import WorkLimitError

from .images import HostOrDevicePixels
from .settings import MAX_TILE_PIXELS, GauNetSettings

Size = tuple[int, int]
Span = tuple[int, int, float, float]
"""One axis of a tile: its start, its side, and the start and end of its core."""

SIDE_MULTIPLE = 32
"""Every tile side is a multiple of this. The encoder takes its taps in such blocks, so that its graph knows it too."""


_MAX_IMAGE_SIDE = 999_999  # a longer strip can fit one tile at a tiny scale, but Pillow cannot reduce it efficiently


@dataclass(frozen=True)
class Tile:
    """One network input: `size` pixels from `origin`. It reports the peaks in `core` (x1, y1, x2, y2)."""

    origin: tuple[int, int]
    size: Size
    core: tuple[float, float, float, float]

    def contains_in_core(self, points: NDArray[Any], margin: float = 0.0) -> NDArray[np.bool_]:
        """Return which [n, 2] points (x, y), in the whole image's network pixels, lie within `margin` of the core."""
        return np.asarray(((points + margin >= self.core[:2]) & (points - margin < self.core[2:])).all(axis=1))


def compute_scaled_size(size: Size, scale: float) -> Size:
    """Return `size` times `scale`, rounded down to at least one pixel."""
    width, height = (max(1, math.floor(side * scale + 1e-6)) for side in size)
    return width, height


def validate_tile_pixels(tile_pixels: int, image_size: Size, scale: float, limit: float = MAX_TILE_PIXELS) -> None:
    """Raise `WorkLimitError` if the `tile_pixels` that an image needs at `scale` exceed `limit`.

    It also rejects an image with a side of a million pixels, at any scale.
    """
    if tile_pixels > limit:
        remedy = "count it in parts"
        if scale > 1:
            remedy += ", or lower the scale (GeCo enlarges the image for small objects: use larger exemplars)"
        raise WorkLimitError(
            f"the {image_size[0]} x {image_size[1]} image at a scale of {scale:.3g} needs {tile_pixels / 1e6:.6g} "
            f"megapixels of tiles, with overlap and padding, and the limit is {limit / 1e6:g}: {remedy}"
        )
    if max(image_size) > _MAX_IMAGE_SIDE:
        raise WorkLimitError(
            f"the {image_size[0]} x {image_size[1]} image has a side above {_MAX_IMAGE_SIDE} pixels: count it in parts"
        )


def measure_tiles(size: Size, halo: int, sides: Sequence[int]) -> tuple[int, int]:
    """Return the number of tiles that `plan_tiles` gives and the area of each, in constant time."""
    (column_count, width), (row_count, height) = (_measure_axis(length, halo, sides) for length in size)
    return column_count * row_count, width * height


def plan_tiles(size: Size, halo: int, sides: Sequence[int]) -> list[Tile]:
    """Cover `size` with the fewest tiles whose sides are among the ascending `sides`.

    The cores partition the image, and each tile extends at least `halo` pixels past its seams.
    """
    return _combine_spans(*(_split_axis(length, halo, sides) for length in size))


def plan_density_tiles(settings: GauNetSettings, size: Size) -> list[Tile]:
    """Return GauNet's tiles. They start on multiples of 32, so that every pooling sees the pixels of a single pass."""
    block_size, halo, sides = _convert_to_blocks(settings, size)
    block_spans = (_split_axis(length, halo, sides) for length in block_size)
    return _combine_spans(*([_scale_span(span, SIDE_MULTIPLE) for span in spans] for spans in block_spans))


def measure_density_tiles(settings: GauNetSettings, size: Size) -> tuple[int, int]:
    """Return the number of tiles that `plan_density_tiles` gives and the area of each, in constant time."""
    tile_count, block_count = measure_tiles(*_convert_to_blocks(settings, size))
    return tile_count, block_count * SIDE_MULTIPLE**2


def crop_tile(pixels: HostOrDevicePixels, tile: Tile) -> HostOrDevicePixels:
    """Return a tile of an image that needs no resampling, black past the image's edge."""
    (x, y), (width, height) = tile.origin, tile.size
    crop = pixels[y : y + height, x : x + width]
    if not isinstance(crop, np.ndarray):
        return crop.pad_to(height, width)
    return np.pad(crop, ((0, height - crop.shape[0]), (0, width - crop.shape[1]), (0, 0)))


def compute_linear_taps(positions: NDArray[Any], length: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return indices and weights [2, ...] that interpolate `length` samples at `positions`.

    Sample i spans i to i + 1.
    """
    position = np.clip(positions - 0.5, 0, length - 1)
    low = position.astype(np.int32)
    fraction = position - low
    return np.array([low, np.minimum(low + 1, length - 1)]), np.array([1 - fraction, fraction], dtype=np.float32)


def _convert_to_blocks(settings: GauNetSettings, size: Size) -> tuple[Size, int, Sequence[int]]:
    """Return `size`, the halo and the tile sides in units of `SIDE_MULTIPLE`."""
    width, height = (math.ceil(length / SIDE_MULTIPLE) for length in size)
    return (width, height), settings.halo // SIDE_MULTIPLE, range(1, settings.tile // SIDE_MULTIPLE + 1)


def _scale_span(span: Span, factor: int) -> Span:
    start, side, core_start, core_end = span
    return factor * start, factor * side, factor * core_start, factor * core_end


def _combine_spans(columns: list[Span], rows: list[Span]) -> list[Tile]:
    return [
        Tile((x, y), (width, height), (x1, y1, x2, y2)) for y, height, y1, y2 in rows for x, width, x1, x2 in columns
    ]


def _measure_axis(length: int, halo: int, sides: Sequence[int]) -> tuple[int, int]:
    """Return the number and the side of the fewest equal, overlapping spans that cover one axis."""
    span_count = max(1, math.ceil((length - 2 * halo) / (sides[-1] - 2 * halo)))
    return span_count, next(side for side in sides if side * span_count >= length + 2 * halo * (span_count - 1))


def _split_axis(length: int, halo: int, sides: Sequence[int]) -> list[Span]:
    """Split one axis into the fewest equal, overlapping spans."""
    span_count, side = _measure_axis(length, halo, sides)
    starts = [round(index * (length - side) / max(span_count - 1, 1)) for index in range(span_count)]
    seams = [0, *((left + side + right) / 2 for left, right in pairwise(starts)), length]
    return [(start, side, seams[index], seams[index + 1]) for index, start in enumerate(starts)]
