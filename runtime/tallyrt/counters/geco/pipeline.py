"""GeCo's stages chained on one image at one scale. Every back end and both protocols run this code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.backends.base import Backend
from tallyrt.core.boxes import Boxes, clip_boxes, compute_pooling_weights, get_box_centers, get_box_sizes, shift_boxes
from tallyrt.core.count_options import CountOptions
from tallyrt.core.detections import Detections
from tallyrt.core.encoded import Encoded, Tensors
from tallyrt.core.protocols import GeCoProtocol
from tallyrt.core.result import Mask
from tallyrt.core.settings import EMBEDDING_CHANNELS, MAX_EXEMPLARS
from tallyrt.core.tiling import Tile
from tallyrt.counters.pagination import read_all_peaks
from tallyrt.utils.timing import Timings, record_time

from . import refinement
from .scaled_image import ScaledImage

# Two tiles can each put an object's peak on the other's side of their seam. Both report it, and NMS keeps one.
_SEAM_MARGIN = 6.0
_TILE_PIXELS_PER_WINDOW_TOKEN = 12  # the refiner's time per token, over the encoder's and decoder's per pixel


@dataclass(frozen=True)
class PeakThreshold:
    """A peak must score above `floor`, and above `ratio` times its tile's top score."""

    floor: float
    ratio: float


class Pipeline:
    """One count's stages. Boxes are in network pixels of the whole image unless stated. Times add up in `timings`."""

    def __init__(
        self, backend: Backend, protocol: GeCoProtocol, encoded: Encoded, scale: float, timings: Timings
    ) -> None:
        self.backend, self.protocol, self.encoded, self.timings = backend, protocol, encoded, timings
        self._cache_key = (backend, scale)
        with record_time(timings, "encoder"):
            self.image = ScaledImage(protocol, backend.prepare_image(encoded.pixels), scale)

    def detect_objects(
        self, prototypes: NDArray[Any] | None, threshold: PeakThreshold, options: CountOptions
    ) -> Detections:
        """Return every object, best first. Without `prototypes`, each tile uses its own zero-shot prototype."""
        parts = []
        for tile in self.image.tiles:
            tile_prototypes = self.compute_zero_shot_prototype(tile) if prototypes is None else prototypes
            proposals, scores = self.propose_boxes(tile, tile_prototypes, threshold)
            if options.refine == "none":
                parts.append(Detections(proposals, proposals, scores, [None] * len(proposals)))
            else:
                boxes, masks = self.refine_boxes(tile, proposals, options.refine == "full", options.masks)
                parts.append(Detections(proposals, boxes, scores, masks))
            self.encoded.release_features(self._cache_key, tile)
        with record_time(self.timings, "selection"):
            return self.merge_detections(parts)

    def encode_tile(self, tile: Tile) -> Tensors:
        """Return the encoder's outputs for `tile`, from the image's cache if they are there."""
        with record_time(self.timings, "encoder"):
            return self.encoded.get_features(
                self._cache_key, tile, lambda: self.backend.run("encoder", self.image.build_encoder_inputs(tile))
            )

    def group_boxes_by_tile(self, boxes: Boxes) -> dict[Tile, NDArray[np.intp]]:
        """Return the indices of the boxes whose center is in each tile's core, for the tiles that have any."""
        centers = np.clip(get_box_centers(boxes), 0, np.array(self.image.size) - 0.5)
        groups = {tile: np.flatnonzero(tile.contains_in_core(centers)) for tile in self.image.tiles}
        return {tile: indices for tile, indices in groups.items() if len(indices)}

    def compute_prototypes(self, exemplars: Boxes) -> NDArray[np.float32]:
        """Return [2, exemplars, 256]: the appearance prototypes, then the shape prototypes."""
        prototypes = np.empty((2, len(exemplars), EMBEDDING_CHANNELS), dtype=np.float32)
        for tile, indices in self.group_boxes_by_tile(exemplars).items():
            features = self.encode_tile(tile)
            with record_time(self.timings, "prototypes"):
                tile_boxes = clip_boxes(shift_boxes(exemplars[indices], np.negative(tile.origin)), tile.size)
                pooling = compute_pooling_weights(tile_boxes, tile.size)
                sizes = get_box_sizes(exemplars[indices]).astype(np.float32)
                outputs = self.backend.run("prototypes", {**features, "pooling": pooling, "sizes": sizes})
                (prototypes[:, indices],) = self.backend.read_outputs(outputs, "prototypes")
        return prototypes

    def compute_zero_shot_prototype(self, tile: Tile) -> NDArray[np.float32]:
        """Return [1, 1, 256]: the prototype of the most frequent kind of object in `tile`."""
        features = self.encode_tile(tile)
        with record_time(self.timings, "prototypes"):
            return self.backend.read_outputs(self.backend.run("zero_shot", features), "prototypes")[0]

    def compute_objectness(self, tile: Tile, prototypes: NDArray[Any]) -> NDArray[Any]:
        """Return the objectness map of `tile`, [rows, columns] at the protocol's `peak_stride`."""
        outputs = self._run_decoder(tile, prototypes, PeakThreshold(np.inf, 0), skip=0)
        return self.backend.read_outputs(outputs, "objectness")[0]

    def find_peaks(self, tile: Tile, prototypes: NDArray[Any], threshold: PeakThreshold) -> list[NDArray[Any]]:
        """Return the points, boxes and scores of a tile's peaks, in the tile's own pixels and in raster order."""

        def run_page(skip: int) -> Tensors:
            outputs = self._run_decoder(tile, prototypes, threshold, skip)
            self.backend.read_outputs(outputs, "objectness")  # raises on an overflow, which would give no peak
            return outputs

        indices, scores, distances = read_all_peaks(self.backend, run_page, "scores", "distances")
        with record_time(self.timings, "selection"):
            points = self.protocol.locate_peaks(indices, tile.size)
            return [points, self.protocol.decode_boxes(points, distances, tile.size), scores]

    def propose_boxes(
        self, tile: Tile, prototypes: NDArray[Any], threshold: PeakThreshold
    ) -> tuple[Boxes, NDArray[Any]]:
        """Return the boxes to refine for the peaks in the core of `tile`, and their scores."""
        points, boxes, scores = self.find_peaks(tile, prototypes, threshold)
        with record_time(self.timings, "selection"):
            points = points + tile.origin
            in_core = tile.contains_in_core(points, _SEAM_MARGIN) & (points < self.image.size).all(axis=1)
            boxes = shift_boxes(clip_boxes(boxes[in_core], tile.size), tile.origin)
            return self.protocol.select_proposals(boxes, scores[in_core], self.image.size)

    def predict_mask_logits(self, tile: Tile, boxes: Boxes, full: bool) -> Iterator[tuple[NDArray[Any], ...]]:
        """Yield, for each batch of boxes: their indices, their windows' corners, and SAM's logits and IoU estimates."""
        features, tile_boxes = self.encode_tile(tile), shift_boxes(boxes, np.negative(tile.origin))
        side, on_gpu = np.array([self.protocol.get_prompt_side(tile.size)], np.float32), self.backend.on_gpu
        windows = list(refinement.plan_windows(tile_boxes, tile.size, full, on_gpu))
        self.encoded.report_work(_TILE_PIXELS_PER_WINDOW_TOKEN * sum(cells.size for _, cells, _ in windows))
        for batch, cells, corners in windows:
            self.encoded.poll_cancellation()
            # A GPU replays a graph for each shape, so it gets few of them: the boxes repeat up to a power of two.
            rows = np.arange(1 << (len(batch) - 1).bit_length() if on_gpu else len(batch)) % len(batch)
            tokens = self.backend.run(
                "box_encoder", {"boxes": tile_boxes[batch[rows]].astype(np.float32), "side": side}
            )
            outputs = self.backend.run("refiner", {**features, **tokens, "cells": cells[rows]})
            logits, quality = self.backend.read_outputs(outputs, "logits", "quality")
            yield batch, corners + tile.origin, logits[: len(batch)], quality[: len(batch)]

    def logits_to_boxes(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Return the bounds of each mask, in pixels from its window's corner."""
        return refinement.logits_to_boxes(logits)

    def refine_boxes(self, tile: Tile, boxes: Boxes, full: bool, masks: bool) -> tuple[Boxes, list[Mask | None]]:
        """Refit boxes to SAM's masks, and return those too if `masks`. A box whose mask is empty stays as it was."""
        refined, crops = boxes.copy(), list[Mask | None]([None] * len(boxes))
        self.encode_tile(tile)  # so that any encoding is not timed as refinement
        with record_time(self.timings, "refiner"):
            for batch, corners, logits, _ in self.predict_mask_logits(tile, boxes, full):
                bounds = self.logits_to_boxes(logits)
                has_mask = bounds.any(axis=1)
                refined[batch[has_mask]] = shift_boxes(bounds, corners)[has_mask]
                if masks:
                    cropped = refinement.crop_masks(
                        logits, corners, refined[batch], self.image.scale, self.encoded.size
                    )
                    for index, crop in zip(batch, cropped, strict=True):
                        crops[index] = crop
                refined[batch[has_mask], 2:] += self.protocol.box_end_offset
        return refined, crops

    def merge_detections(self, parts: list[Detections]) -> Detections:
        """Return the final objects, best first, from each tile's detections."""
        return self.protocol.merge_detections(parts, self.image.size, self.image.tiles[0].size)

    def _run_decoder(self, tile: Tile, prototypes: NDArray[Any], threshold: PeakThreshold, skip: int) -> Tensors:
        """Prototypes are padded and masked, so that the decoder's shapes depend on the tile alone."""
        padded = np.zeros((2, MAX_EXEMPLARS, EMBEDDING_CHANNELS), np.float32)
        valid = np.zeros((2, MAX_EXEMPLARS), np.float32)
        kind_count, exemplar_count, _ = prototypes.shape
        padded[:kind_count, :exemplar_count], valid[:kind_count, :exemplar_count] = prototypes, 1
        inputs = {
            **self.encode_tile(tile),
            "prototypes": padded,
            "valid": valid,
            "selection": np.array([threshold.floor, threshold.ratio], np.float32),
            "skip": np.array([skip], np.int32),
        }
        with record_time(self.timings, "decoder"):
            return self.backend.run("decoder", inputs)
