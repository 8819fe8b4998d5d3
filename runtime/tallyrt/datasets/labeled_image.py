"""The sample type that every reader returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes
from tallyrt.core.images import Pixels, read_image
from tallyrt.errors import DataError


@dataclass(frozen=True)
class LabeledImage:
    """An image and the labels of one class in it. Coordinates are pixels of the upright image.

    Attributes:
        path: The image file.
        points: [n, 2], a point (x, y) on each object.
        exemplars: [k, 4], boxes (x1, y1, x2, y2) to prompt GeCo with.
        category: The class name. An image with several classes is one `LabeledImage` for each.
        read_region: Returns the [height, width] mask of the labeled region, if that is not the whole image.
        boxes: [n, 4], each point's box, if the format has boxes.
    """

    path: Path
    points: NDArray[Any]
    exemplars: Boxes = field(default_factory=lambda: np.empty((0, 4)))
    category: str = ""
    read_region: Callable[[], NDArray[np.bool_]] | None = None
    boxes: Boxes | None = None

    def read_pixels(self) -> Pixels:
        """Read the image, and set the pixels outside the labeled region to black."""
        pixels = read_image(self.path)
        if self.read_region is None:
            return pixels
        if (region := self.read_region()).shape != pixels.shape[:2]:
            raise DataError(f"{self.path} is {pixels.shape[1::-1]} pixels, but its mask is {region.shape[::-1]}")
        return np.asarray(pixels * region[..., None])
