"""What is compared of GeCo, and the tolerances."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes, compute_iou
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.fixed_boxes import create_fixed_box_counter
from tallyrt.samples import COINS, GALAXIES, SampleImage

SAMPLES = {sample.path.name: sample for sample in (COINS, GALAXIES)}
_COMPARED_BOX_COUNT = 24
_THRESHOLD_MARGIN = 0.05  # a peak within this share of the threshold can fall on either side of it

TOLERANCES = {
    "fp32": {"objectness": 1e-3, "count": 0.005, "decoder_boxes": 0.01, "refined_boxes": 0.01, "masks": 0.01},
    "bf16": {"objectness": 0.15, "count": 0.04, "decoder_boxes": 0.07, "refined_boxes": 0.05, "masks": 0.05},
    "int8": {"objectness": 0.15, "count": 0.04, "decoder_boxes": 0.07, "refined_boxes": 0.05, "masks": 0.05},
    "fp16": {"objectness": 0.05, "count": 0.02, "decoder_boxes": 0.03, "refined_boxes": 0.03, "masks": 0.03},
}
"""The maximum of each of `compute_errors`, by precision."""


@dataclass(frozen=True)
class GeCoOutputs:
    """One counter's outputs on one sample. A reference's `nearby_counts` are at a higher and a lower threshold."""

    objectness: NDArray[Any]
    count: int
    nearby_counts: list[int]
    proposals: Boxes
    refined_boxes: Boxes
    mask_areas: NDArray[Any]


def collect_outputs(counter: GeCoCounter, sample: SampleImage, is_reference: bool) -> GeCoOutputs:
    """Run every stage on `sample`. The refiner gets the sample's objects, whatever the head finds."""
    encoded = counter.encode(sample.path)
    exemplars = np.array(sample.exemplars, dtype=float) if counter.supports_exemplars else None
    pipeline = counter.create_pipeline(encoded, exemplars)
    tile = pipeline.image.tiles[0]
    prompts = [] if exemplars is None else [pipeline.compute_prototypes(exemplars * pipeline.image.scale)]
    prompts += [pipeline.compute_zero_shot_prototype(tile)] if counter.supports_zero_shot else []
    objectness = np.array([pipeline.compute_objectness(tile, prototypes) for prototypes in prompts])

    unrefined = counter.count(encoded, exemplars, refine="none")
    factors = (1 + _THRESHOLD_MARGIN, 1 - _THRESHOLD_MARGIN) if is_reference else ()
    nearby_counts = [
        _scale_thresholds(counter, factor).count(encoded, exemplars, refine="none").count for factor in factors
    ]
    refined = create_fixed_box_counter(counter, np.array(sample.objects, dtype=float)).count(
        encoded, exemplars, masks=True
    )
    mask_areas = np.array([mask.area for mask in refined.masks or ()])
    return GeCoOutputs(objectness, unrefined.count, nearby_counts, unrefined.xyxy, refined.xyxy, mask_areas)


def compute_errors(expected: GeCoOutputs, actual: GeCoOutputs) -> dict[str, float]:
    """Return the largest error of objectness, 1 - IoU of the boxes, and the relative errors of count and mask areas."""
    best_proposals = expected.proposals[:_COMPARED_BOX_COUNT]
    overlaps = compute_iou(best_proposals[:, None], actual.proposals[None]).max(axis=1, initial=0)
    top_score = max(1.0, float(expected.objectness.max()))
    accepted_counts = [*expected.nearby_counts, expected.count - 1, expected.count + 1]
    count_error = max(min(accepted_counts) - actual.count, actual.count - max(accepted_counts), 0)
    return {
        "objectness": float(np.abs(actual.objectness - expected.objectness).max()) / top_score,
        "count": count_error / max(expected.count, 1),
        "decoder_boxes": float(np.median(1 - overlaps)) if len(best_proposals) else 0.0,
        "refined_boxes": float(np.mean(1 - compute_iou(expected.refined_boxes, actual.refined_boxes))),
        "masks": float(np.abs(actual.mask_areas - expected.mask_areas).sum() / max(expected.mask_areas.sum(), 1)),
    }


def _scale_thresholds(counter: GeCoCounter, factor: float) -> GeCoCounter:
    scaled = {name: getattr(counter.settings, name) * factor for name in ("floor", "ratio", "zero_shot_ratio")}
    return counter.derive_counter(settings=replace(counter.settings, **scaled))
