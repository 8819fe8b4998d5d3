"""An image at one scale, and the encoder's inputs for each of its tiles."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tallyrt.core.images import HostOrDevicePixels
from tallyrt.core.protocols import GeCoProtocol
from tallyrt.core.tiling import SIDE_MULTIPLE, Tile, compute_linear_taps, compute_scaled_size, validate_tile_pixels


class ScaledImage:
    """An image of `size` network pixels, in `tiles`. The encoder does the resampling; this selects what it reads."""

    def __init__(self, protocol: GeCoProtocol, pixels: HostOrDevicePixels, scale: float) -> None:
        self.scale = scale
        image_size = pixels.shape[1], pixels.shape[0]
        self.size = compute_scaled_size(image_size, scale)
        validate_tile_pixels(math.prod(protocol.measure_tiles(self.size)), image_size, scale)
        self.tiles = protocol.plan_tiles(self.size)
        factor = protocol.get_reduction_factor(scale)
        self._pixels = np.asarray(Image.fromarray(np.asarray(pixels)).reduce(factor)) if factor > 1 else pixels
        self._step = 1 / (scale * factor)

    def build_encoder_inputs(self, tile: Tile) -> dict[str, Any]:
        """Return the source pixels that `tile` reads, and its bilinear taps along each axis."""
        columns, column_weights = self._compute_axis_taps(tile, 0)
        rows, row_weights = self._compute_axis_taps(tile, 1)
        used_rows, rows = np.unique(rows, return_inverse=True)
        left = columns.min()
        taps = {"rows": rows.astype(np.int32), "columns": columns - left}
        taps |= {"row_weights": row_weights, "column_weights": column_weights}
        crop = self._pixels[used_rows[0] : used_rows[-1] + 1, left : columns.max() + 1]
        return {
            "pixels": crop if crop.shape[0] == len(used_rows) else np.asarray(crop)[used_rows - used_rows[0]],
            **{name: array.reshape(2, -1, SIDE_MULTIPLE) for name, array in taps.items()},
        }

    def _compute_axis_taps(self, tile: Tile, axis: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
        centers = tile.origin[axis] + np.arange(tile.size[axis]) + 0.5
        positions = np.minimum(centers, self.size[axis]) * self._step
        indices, weights = compute_linear_taps(positions, self._pixels.shape[1 - axis])
        return indices, weights * (centers < self.size[axis])  # zero weights make the black padding
