"""The host's part of SAM refinement: a window of tokens for each box, and boxes and masks from mask logits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes, clip_boxes, get_box_centers, get_box_sizes, shift_boxes
from tallyrt.core.result import Mask
from tallyrt.core.settings import MAX_BOXES_PER_CALL, TOKEN_STRIDE
from tallyrt.core.tiling import Size, compute_linear_taps

LOGIT_STRIDE = 4
_WINDOW_SIDES = np.array([6, 8, 12, 16, 24, 32, 48, 64, 96])
_MARGIN_TOKENS = 3  # SAM needs to see the background: with one token, boxes have IoU 0.92 with the full decoder's
_TOKENS_PER_CPU_CALL = 4096  # keeps the decoder's activations in cache, and memory flat in the number of objects
_TOKENS_PER_GPU_CALL = 16384
_MASK_PIXELS_PER_BATCH = 1 << 17  # stays in cache


def plan_windows(
    boxes: Boxes, tile_size: Size, full: bool, on_gpu: bool = False, margin: int = _MARGIN_TOKENS
) -> Iterator[tuple[NDArray[Any], NDArray[np.int32], NDArray[Any]]]:
    """Group the boxes of a tile into batches of one window size.

    A window leaves a quarter of the box and `margin` tokens free on each side; `full` takes the whole tile.

    Yields:
        Indices into `boxes`, their windows' token indices [n, rows, columns], and the windows' corners (x, y) in tile
        pixels.
    """
    grid, token_budget = np.array(tile_size) // TOKEN_STRIDE, _TOKENS_PER_GPU_CALL if on_gpu else _TOKENS_PER_CPU_CALL
    min_sides = 1.5 * get_box_sizes(boxes).max(axis=1) / TOKEN_STRIDE + 2 * margin
    sides = _WINDOW_SIDES[np.searchsorted(_WINDOW_SIDES[:-1], np.full(len(boxes), np.inf) if full else min_sides)]
    for side in np.unique(sides):
        shape, members = np.minimum(side, grid), np.flatnonzero(sides == side)
        batch_size = np.clip(token_budget / shape.prod(), 1, MAX_BOXES_PER_CALL)
        for batch in np.array_split(members, math.ceil(len(members) / batch_size)):
            corners = np.round(get_box_centers(boxes[batch]) / TOKEN_STRIDE - shape / 2)
            corners = np.clip(corners, 0, grid - shape).astype(int)
            rows = corners[:, 1, None, None] + np.arange(shape[1])[:, None]
            columns = corners[:, 0, None, None] + np.arange(shape[0])
            yield batch, (rows * grid[0] + columns).astype(np.int32), corners * TOKEN_STRIDE


def sample_masks(logits: NDArray[Any], xs: NDArray[Any], ys: NDArray[Any]) -> NDArray[np.bool_]:
    """Return masks [n, height, width] from `logits` [n, rows, columns], at `xs` [n, width] and `ys` [n, height].

    Positions are in pixels from each window's corner. Both passes gather whole lines, which is faster than cells.
    """
    mask_indices = np.arange(len(logits))[:, None]
    for positions in (xs, ys):
        lines = np.ascontiguousarray(logits.swapaxes(1, 2))
        (low, high), (low_weight, high_weight) = compute_linear_taps(positions / LOGIT_STRIDE, lines.shape[1])
        logits = lines[mask_indices, low] * low_weight[..., None]
        logits += lines[mask_indices, high] * high_weight[..., None]
    return np.asarray(logits > 0)


def masks_to_boxes(masks: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the half-open boxes [n, 4] around the set pixels of [n, height, width]. An empty mask's is all zero."""
    columns, rows = (np.asarray(masks.any(axis=axis)) for axis in (1, 2))
    ends = (profile.shape[1] - profile[:, ::-1].argmax(axis=1) for profile in (columns, rows))
    return np.stack([columns.argmax(axis=1), rows.argmax(axis=1), *ends], axis=1) * rows.any(axis=1, keepdims=True)


def logits_to_boxes(logits: NDArray[Any]) -> NDArray[Any]:
    """Return `masks_to_boxes` of the masks at network resolution. It enlarges only the part near positive logits."""
    coarse, window = masks_to_boxes(logits > 0) * LOGIT_STRIDE, np.array(logits.shape[:0:-1]) * LOGIT_STRIDE
    size = np.minimum(get_box_sizes(coarse).max(axis=0) + LOGIT_STRIDE, window)
    corners = np.clip(coarse[:, :2] - LOGIT_STRIDE // 2, 0, window - size)
    positions = (corners[:, axis, None] + np.arange(size[axis]) + 0.5 for axis in (0, 1))
    fine = masks_to_boxes(sample_masks(logits, *positions))
    return shift_boxes(fine, corners) * fine.any(axis=1, keepdims=True)


def crop_masks(
    logits: NDArray[Any], corners: NDArray[Any], boxes: Boxes, scale: float, image_size: Size
) -> Iterator[Mask]:
    """Yield each object's mask inside its box, at the image's resolution.

    `boxes` and the windows' `corners` are in network pixels of the whole image, at `scale`.
    """
    regions = np.hstack([np.floor(boxes[:, :2] / scale), np.ceil(boxes[:, 2:] / scale)])
    regions = clip_boxes(regions, image_size).astype(int)
    batch_size = max(1, _MASK_PIXELS_PER_BATCH // max(1, get_box_sizes(regions).max(axis=0).prod()))
    for batch in (slice(start, start + batch_size) for start in range(0, len(boxes), batch_size)):
        xs, ys = (
            (regions[batch, axis, None] + np.arange(length) + 0.5) * scale - corners[batch, axis, None]
            for axis, length in enumerate(get_box_sizes(regions[batch]).max(axis=0))
        )
        for (x1, y1, x2, y2), mask in zip(regions[batch].tolist(), sample_masks(logits[batch], xs, ys), strict=True):
            yield Mask(x1, y1, mask[: y2 - y1, : x2 - x1].copy())
