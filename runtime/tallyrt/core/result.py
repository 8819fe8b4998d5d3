"""What a count returns. Coordinates are pixels of the upright image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import Error
from tallyrt.utils.optional_imports import import_extra

from .boxes import get_box_centers
from .density_maps import resize_density


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's mask as a crop: `pixels` [height, width], whose top left corner is at (`x`, `y`) in the image."""

    x: int
    y: int
    pixels: NDArray[np.bool_]

    @property
    def area(self) -> int:
        """The number of pixels that the object covers."""
        return int(self.pixels.sum())

    @property
    def region(self) -> tuple[slice, slice]:
        """The crop's rows and columns in the image: `image[mask.region][mask.pixels]` are the object's pixels."""
        height, width = self.pixels.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)

    def full(self, size: tuple[int, int]) -> NDArray[np.bool_]:
        """Return the mask on a whole image of `size` (width, height)."""
        canvas = np.zeros(size[::-1], dtype=bool)
        canvas[self.region] = self.pixels
        return canvas


@dataclass(frozen=True, eq=False)
class Result:
    """Objects, most confident first. `size` is the image's (width, height); `timings` are milliseconds by stage.

    GeCo gives boxes. GauNet gives none, but a `density` map with the objects in each `cell` (width, height) of the
    image, and the map's `peaks`.
    """

    xyxy: NDArray[np.float32]
    confidence: NDArray[np.float32]
    masks: list[Mask] | None
    size: tuple[int, int]
    timings: dict[str, float]
    density: NDArray[np.float32] | None = None
    cell: tuple[float, float] = (1.0, 1.0)
    peaks: NDArray[np.float32] | None = None

    @property
    def has_boxes(self) -> bool:
        """Whether the objects are boxes, as GeCo's are. GauNet's are a density map and points."""
        return self.density is None

    @property
    def count(self) -> Any:
        """The number of boxes, an int; or the sum of the density map, a float."""
        return len(self.xyxy) if self.density is None else float(self.density.sum(dtype=np.float64))

    @property
    def points(self) -> NDArray[np.float32]:
        """[n, 2] (x, y): the boxes' centers, or the density map's peaks."""
        return get_box_centers(self.xyxy) if self.peaks is None else self.peaks

    def density_at(self, size: tuple[int, int] | None = None) -> NDArray[np.float32]:
        """Return the density map resampled to `size` (width, height), by default the image's. Its sum is the count."""
        if self.density is None:
            raise Error("only GauNet's results have a density map")
        return resize_density(self.density, self.cell, self.size, size or self.size)

    def to_supervision(self, class_id: int = 0) -> Any:
        """Return the boxes as `supervision.Detections`. Masks stay crops, in a `supervision.CompactMask`."""
        if not self.has_boxes:
            raise Error("GauNet's results have no boxes to convert: use their points or density")
        supervision, masks = import_extra("supervision", "supervision"), None
        if self.masks:
            crops = [mask if mask.pixels.size else Mask(0, 0, np.zeros((1, 1), bool)) for mask in self.masks]
            corners = np.array([(crop.x, crop.y) for crop in crops])
            masks = supervision.CompactMask.from_crops([crop.pixels for crop in crops], corners, self.size[::-1])
        return supervision.Detections(self.xyxy.copy(), masks, self.confidence.copy(), np.full(self.count, class_id))

    def __repr__(self) -> str:
        return f"Result(count={round(self.count, 2)}, size={self.size}, masks={self.masks is not None})"
