"""A counter that refines given boxes, so that a check or a timing does not depend on what the weights find."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes
from tallyrt.core.detections import Detections
from tallyrt.core.tiling import Tile

from .counter import GeCoCounter
from .pipeline import PeakThreshold


def create_fixed_box_counter(counter: GeCoCounter, boxes: Boxes) -> GeCoCounter:
    """Return a counter whose results are `boxes` (in image pixels), refined and in their order.

    Its `count` runs every step of `counter`'s. Only the outcome of the selection is replaced.
    """
    ranks = np.linspace(1, 0, len(boxes))

    class FixedBoxPipeline(counter.pipeline_type):  # type: ignore[name-defined,misc]
        def propose_boxes(
            self, tile: Tile, prototypes: NDArray[Any], threshold: PeakThreshold
        ) -> tuple[Boxes, NDArray[Any]]:
            super().propose_boxes(tile, prototypes, threshold)
            scaled = boxes * self.image.scale
            indices = self.group_boxes_by_tile(scaled).get(tile, [])
            return scaled[indices], ranks[indices]

        def merge_detections(self, parts: list[Detections]) -> Detections:
            super().merge_detections(parts)
            detections = Detections.concatenate(parts)
            return detections[np.argsort(-detections.scores)]

    return counter.derive_counter(pipeline_type=FixedBoxPipeline)
