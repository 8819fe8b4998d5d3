"""Box arithmetic. Boxes are [n, 4] as (x1, y1, x2, y2)."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tallyrt.errors import PromptError

from .settings import MAX_EXEMPLARS, TOKEN_STRIDE
from .tiling import Size, compute_linear_taps

Boxes = NDArray[np.floating[Any]]


def get_box_sizes(boxes: Boxes) -> NDArray[Any]:
    """Return each box's (width, height)."""
    return np.asarray(boxes[..., 2:] - boxes[..., :2])


def get_box_centers(boxes: Boxes) -> NDArray[Any]:
    """Return each box's center (x, y)."""
    return np.asarray(boxes[..., :2] + boxes[..., 2:]) / 2


def shift_boxes(boxes: Boxes, offset: ArrayLike) -> Boxes:
    """Return `boxes` translated by `offset`, which is (x, y) or [n, 2]."""
    return np.asarray(boxes + np.tile(offset, 2))


def clip_boxes(boxes: Boxes, size: Size) -> Boxes:
    """Return `boxes` clipped to an image of `size` (width, height)."""
    return np.asarray(np.clip(boxes, 0, np.tile(size, 2)))


def normalize_exemplars(boxes: ArrayLike, size: Size) -> Boxes:
    """Return a user's boxes as [n, 4], clipped to an image of `size` (width, height).

    Raises `PromptError` if their number or shape is invalid, or if one is empty or has its center outside the image.
    """
    try:
        array = np.atleast_2d(np.asarray(boxes, dtype=np.float64))
    except (TypeError, ValueError):
        raise PromptError("boxes must be a list of (x1, y1, x2, y2) numbers") from None
    if array.size == 0 or len(array) > MAX_EXEMPLARS:
        box_count = len(array) if array.size else 0
        raise PromptError(f"give 1 to {MAX_EXEMPLARS} exemplar boxes, not {box_count} (omit them to count zero-shot)")
    if array.shape[1:] != (4,) or not np.isfinite(array).all():
        raise PromptError("each box must be four finite numbers: x1, y1, x2, y2")
    for box in array:
        label = "box " + ",".join(f"{value:g}" for value in box)
        if (get_box_sizes(box) <= 0).any():
            raise PromptError(f"{label} is empty: boxes are x1,y1,x2,y2 with x2 > x1 and y2 > y1")
        if (get_box_centers(box) < 0).any() or (get_box_centers(box) >= size).any():
            raise PromptError(f"{label} lies outside the {size[0]} x {size[1]} image")
        if (get_box_sizes(box) < 1).any():
            raise PromptError(f"{label} is under one pixel wide or high: boxes are in pixels, not fractions")
    return clip_boxes(array, size)


def compute_iou(first: Boxes, second: Boxes) -> NDArray[Any]:
    """Return the intersection over union, broadcast over the leading axes."""
    overlap = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    intersection = np.maximum(overlap, 0).prod(axis=-1)
    union = get_box_sizes(first).prod(axis=-1) + get_box_sizes(second).prod(axis=-1) - intersection
    return np.asarray(intersection / np.maximum(union, 1e-9))


def suppress_overlaps(boxes: Boxes, scores: NDArray[Any], max_iou: float) -> NDArray[np.intp]:
    """Return the indices that greedy non-maximum suppression keeps, best first.

    A spatial hash of the kept boxes makes the time linear in their number.
    """
    if len(boxes) == 0:
        return np.empty(0, dtype=np.intp)
    bucket_side = max(2 * float(get_box_sizes(boxes).mean()), 1.0)
    buckets: dict[tuple[int, int], list[int]] = defaultdict(list)
    spans = np.floor(boxes / bucket_side).astype(int).tolist()
    kept = []
    for index in np.argsort(-scores, kind="stable").tolist():
        x1, y1, x2, y2 = spans[index]
        overlapped_buckets = [buckets[x, y] for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)]
        neighbors = [neighbor for bucket in overlapped_buckets for neighbor in bucket]
        if not neighbors or compute_iou(boxes[index], boxes[neighbors]).max() <= max_iou:
            kept.append(index)
            for bucket in overlapped_buckets:
                bucket.append(index)
    return np.array(kept, dtype=np.intp)


def compute_pooling_weights(boxes: Boxes, size: Size) -> NDArray[np.float32]:
    """Return [n, tokens] weights that average each box over the tokens of a tile of `size`.

    A MatMul with them equals aligned RoIAlign to one cell, and TensorRT has a MatMul.
    """

    def compute_axis_weights(low: float, high: float, length: int) -> NDArray[Any]:
        sample_count = max(1, math.ceil(high - low))
        indices, weights = compute_linear_taps(
            low + (np.arange(sample_count) + 0.5) * (high - low) / sample_count, length
        )
        return np.bincount(indices.ravel(), weights.ravel(), length) / sample_count

    columns, rows = size[0] // TOKEN_STRIDE, size[1] // TOKEN_STRIDE
    pooled = [
        np.outer(compute_axis_weights(y1, y2, rows), compute_axis_weights(x1, x2, columns))
        for x1, y1, x2, y2 in boxes / TOKEN_STRIDE
    ]
    return np.array(pooled, dtype=np.float32).reshape(len(boxes), -1)
