"""The two inference protocols of GeCo: how an image is scaled and tiled, and how peaks become objects.

A set of weights is trained for one protocol, which its `GeCoSettings.protocol` names.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .boxes import Boxes, clip_boxes, get_box_sizes, suppress_overlaps
from .detections import Detections
from .settings import GeCoSettings
from .tiling import Size, Tile, measure_tiles, plan_tiles

SAM_INPUT_SIDE = 1024

BOX_SIGNS = (-1.0, -1.0, 1.0, 1.0)
"""A box is its peak's (x, y, x, y) plus these times the box unit times the decoder's four distances."""


class GeCoProtocol(ABC):
    """The steps of GeCo's pipeline that differ between protocols. Lengths are network pixels unless stated."""

    tile_sides: ClassVar[tuple[int, ...]]
    """The sides that a tile can have, ascending."""
    typical_token_grid: ClassVar[tuple[int, int]]
    """The rows and columns of tokens that a graph is traced with, and an engine is tuned for."""
    peak_stride: ClassVar[int]
    """Pixels per cell of the objectness map."""
    peak_offset: ClassVar[float]
    """The position of a peak in its cell, in cells."""
    box_token_count: ClassVar[int]
    """The prompt tokens that SAM takes for one box."""
    box_end_offset: ClassVar[int]
    """Added to x2 and y2 of a mask's half-open bounds."""

    def __init__(self, settings: GeCoSettings) -> None:
        self.settings = settings

    @abstractmethod
    def select_scale(self, image_size: Size, exemplar_sizes: NDArray[Any] | None) -> float:
        """Return the scale for exemplars of these [n, 2] sizes in image pixels. None is zero-shot's first pass."""

    @abstractmethod
    def limit_scale(self, image_size: Size, scale: float) -> float:
        """Return `scale`, lowered if the protocol cannot cover an image of `image_size` at it."""

    @abstractmethod
    def get_reduction_factor(self, scale: float) -> int:
        """Return the integer factor by which an image is box-filtered before it is sampled bilinearly."""

    @abstractmethod
    def plan_tiles(self, size: Size) -> list[Tile]:
        """Cover `size`. The tiles' cores partition the image, and leave out the padding."""

    @abstractmethod
    def measure_tiles(self, size: Size) -> tuple[int, int]:
        """Return the number of tiles that `plan_tiles` gives and the area of each, in constant time."""

    @abstractmethod
    def get_box_unit(self, tile_size: Size) -> int:
        """Return the length that a decoder distance of 1 stands for."""

    @abstractmethod
    def get_prompt_side(self, tile_size: Size) -> int:
        """Return the length by which SAM's prompt encoder normalizes box coordinates."""

    @abstractmethod
    def select_proposals(self, boxes: Boxes, scores: NDArray[Any], size: Size) -> tuple[Boxes, NDArray[Any]]:
        """Return those of one tile's decoded boxes that are refined, with their scores. `size` is the whole image's."""

    @abstractmethod
    def merge_detections(self, parts: list[Detections], size: Size, tile_size: Size) -> Detections:
        """Return the final objects, best first, from each tile's refined detections."""

    @abstractmethod
    def plan_second_pass(self, detections: Detections, scale: float, image_size: Size) -> tuple[float, Boxes | None]:
        """Return the scale of zero-shot's second pass, and its exemplars in image pixels or None to stay zero-shot.

        `detections` are the first pass's, at `scale`, and not empty.
        """

    def locate_peaks(self, peaks: NDArray[Any], tile_size: Size) -> NDArray[Any]:
        """Convert flat indices into a tile's objectness map to [n, 2] points (x, y) in the tile."""
        rows, columns = np.divmod(peaks, tile_size[0] // self.peak_stride)
        return np.asarray((np.stack([columns, rows], axis=1) + self.peak_offset) * self.peak_stride)

    def decode_boxes(self, points: NDArray[Any], distances: NDArray[Any], tile_size: Size) -> Boxes:
        """Return the boxes around [n, 2] `points`, from the decoder's [n, 4] `distances`."""
        return np.asarray(np.tile(points, 2) + distances * BOX_SIGNS * self.get_box_unit(tile_size))


class TiledProtocol(GeCoProtocol):
    """Scales the exemplars to a fixed range of sizes, runs in tiles, and suppresses overlaps before refinement."""

    tile_sides = (128, 192, 256, 320, 384, 448, 512, 576, 640)
    typical_token_grid = (34, 38)
    peak_stride, peak_offset = 4, 0.5
    box_token_count, box_end_offset = 3, 0

    _HALO = 40  # about one object: whatever is centered in a tile's core lies whole in that tile
    _OBJECT_SIDES = (28, 44)
    _MIN_THICKNESS, _MAX_LENGTH = 16, 360  # pens and books side by side must not share a peak
    _MAX_SCALE, _SCALES_PER_OCTAVE = 4.0, 3
    _ZERO_SHOT_IMAGE_SIDE, _ZERO_SHOT_EXEMPLAR_COUNT = 512, 3
    _BOX_UNIT = 256

    def select_scale(self, image_size: Size, exemplar_sizes: NDArray[Any] | None) -> float:
        if exemplar_sizes is None:
            return self._quantize_scale(self._ZERO_SHOT_IMAGE_SIDE / max(image_size))
        side = float(np.sqrt(exemplar_sizes.prod(axis=1)).mean())
        thickness, length = np.sort(exemplar_sizes, axis=1).mean(axis=0).tolist()
        thin_object_scale = min(self._MIN_THICKNESS / thickness, self._MAX_LENGTH / length)
        return self._quantize_scale(max(float(np.clip(side, *self._OBJECT_SIDES)) / side, thin_object_scale))

    def _quantize_scale(self, scale: float) -> float:
        """Round to a few scales, so that prompts on one image can share its features."""
        step = round(math.log2(scale) * self._SCALES_PER_OCTAVE)
        return min(float(2 ** (step / self._SCALES_PER_OCTAVE)), self._MAX_SCALE)

    def limit_scale(self, image_size: Size, scale: float) -> float:
        return scale

    def get_reduction_factor(self, scale: float) -> int:
        return max(1, math.floor(1 / scale + 1e-6))  # two taps alias when they shrink by more than two

    def plan_tiles(self, size: Size) -> list[Tile]:
        return plan_tiles(size, self._HALO, self.tile_sides)

    def measure_tiles(self, size: Size) -> tuple[int, int]:
        return measure_tiles(size, self._HALO, self.tile_sides)

    def get_box_unit(self, tile_size: Size) -> int:
        return self._BOX_UNIT

    def get_prompt_side(self, tile_size: Size) -> int:
        return SAM_INPUT_SIDE

    def select_proposals(self, boxes: Boxes, scores: NDArray[Any], size: Size) -> tuple[Boxes, NDArray[Any]]:
        kept = suppress_overlaps(boxes := clip_boxes(boxes, size), scores, self.settings.nms_iou)
        return boxes[kept], scores[kept]

    def merge_detections(self, parts: list[Detections], size: Size, tile_size: Size) -> Detections:
        if len(parts) == 1:  # `select_proposals` has sorted them
            return parts[0]
        detections = Detections.concatenate(parts)
        # The decoder's boxes decide, so that the count does not depend on the refinement.
        return detections[suppress_overlaps(detections.proposals, detections.scores, self.settings.nms_iou)]

    def plan_second_pass(self, detections: Detections, scale: float, image_size: Size) -> tuple[float, Boxes | None]:
        # The exemplars are those of the more confident half that are nearest to its median area.
        boxes = detections.boxes[: max(self._ZERO_SHOT_EXEMPLAR_COUNT, len(detections.boxes) // 2)]
        log_areas = np.log(get_box_sizes(boxes).prod(axis=1))
        order = np.argsort(np.abs(log_areas - np.median(log_areas)), kind="stable")
        exemplars = boxes[order[: self._ZERO_SHOT_EXEMPLAR_COUNT]] / scale
        return self.select_scale(image_size, get_box_sizes(exemplars)), exemplars


class ReleaseProtocol(GeCoProtocol):
    """As GeCo's authors run it: one padded square of 1024 or 1536 pixels, and suppression after refinement."""

    tile_sides = (SAM_INPUT_SIDE, 1536)
    typical_token_grid = (64, 64)
    peak_stride, peak_offset = 2, 0.0
    box_token_count = 2
    box_end_offset = -1  # its boxes end on the last set pixel, not after it

    _MAX_EXEMPLAR_SIDE, _SMALL_EXEMPLAR_SIDE, _MAX_ZERO_SHOT_SIDE = 80, 25, 60

    def select_scale(self, image_size: Size, exemplar_sizes: NDArray[Any] | None) -> float:
        small_scale, large_scale = (side / max(image_size) for side in self.tile_sides)
        if exemplar_sizes is None:
            return small_scale
        max_scale = self._MAX_EXEMPLAR_SIDE / float(exemplar_sizes.mean())
        are_small = (exemplar_sizes.min(axis=0) * min(small_scale, max_scale) < self._SMALL_EXEMPLAR_SIDE).all()
        return min(large_scale if are_small else small_scale, max_scale)

    def limit_scale(self, image_size: Size, scale: float) -> float:
        return min(scale, self.tile_sides[-1] / max(image_size))

    def get_reduction_factor(self, scale: float) -> int:
        return 1  # the authors' resampling aliases, and their weights expect it

    def plan_tiles(self, size: Size) -> list[Tile]:
        side = next(side for side in self.tile_sides if side >= max(size))
        return [Tile((0, 0), (side, side), (0, 0, *size))]

    def measure_tiles(self, size: Size) -> tuple[int, int]:
        (tile,) = self.plan_tiles(size)
        return 1, math.prod(tile.size)

    def get_box_unit(self, tile_size: Size) -> int:
        return tile_size[0]

    def get_prompt_side(self, tile_size: Size) -> int:
        return tile_size[0]

    def select_proposals(self, boxes: Boxes, scores: NDArray[Any], size: Size) -> tuple[Boxes, NDArray[Any]]:
        return boxes, scores

    def merge_detections(self, parts: list[Detections], size: Size, tile_size: Size) -> Detections:
        (detections,) = parts
        kept = suppress_overlaps(detections.boxes, detections.scores, self.settings.nms_iou)
        reaches_padding = ((detections.boxes[kept, 2:] >= size) & np.less(size, tile_size)).any(axis=1)
        return detections[kept[~reaches_padding]]

    def plan_second_pass(self, detections: Detections, scale: float, image_size: Size) -> tuple[float, Boxes | None]:
        return scale * min(1.0, self._MAX_ZERO_SHOT_SIDE / float(get_box_sizes(detections.boxes).mean())), None


def get_protocol(settings: GeCoSettings) -> GeCoProtocol:
    """Return the protocol that `settings` name."""
    return (TiledProtocol if settings.protocol == "tiled" else ReleaseProtocol)(settings)
