"""Measuring how closely the results of two benchmark targets agree."""

from __future__ import annotations

import numpy as np

from tallyrt.core.boxes import compute_iou
from tallyrt.core.result import Mask, Result
from tallyrt.verification.gaunet import compute_relative_error


def compute_agreement(actual: Result, expected: Result) -> dict[str, float | None]:
    """Return the density map's relative error, or the mean IoU of each expected box and mask with its best match."""
    if actual.density is not None and expected.density is not None:
        return {"density_error": compute_relative_error(actual.density, expected.density)}
    if not (actual.masks and expected.masks):
        return {"box_iou": None, "mask_iou": None}
    overlaps = compute_iou(expected.xyxy[:, None], actual.xyxy[None])
    mask_ious = map(compute_mask_iou, expected.masks, (actual.masks[index] for index in overlaps.argmax(axis=1)))
    return {"box_iou": float(overlaps.max(axis=1).mean()), "mask_iou": float(np.mean(list(mask_ious)))}


def compute_mask_iou(first: Mask, second: Mask) -> float:
    """Return the IoU of two masks in first_pixels image, or 1 if both are empty."""
    x, y = min(first.x, second.x), min(first.y, second.y)
    shifted = [Mask(mask.x - x, mask.y - y, mask.pixels) for mask in (first, second)]
    size = max(mask.region[1].stop for mask in shifted), max(mask.region[0].stop for mask in shifted)
    first_pixels, second_pixels = (mask.full(size) for mask in shifted)
    union = int((first_pixels | second_pixels).sum())
    return int((first_pixels & second_pixels).sum()) / union if union else 1.0
