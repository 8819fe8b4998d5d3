"""Model-labeled boxes, predicted by SAM, for objects that are labeled with only a point."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tallyrt.core.boxes import Boxes, get_box_centers, get_box_sizes, shift_boxes
from tallyrt.core.protocols import SAM_INPUT_SIDE
from tallyrt.core.tiling import Size
from tallyrt.counters.geco.refinement import logits_to_boxes, plan_windows
from tallyrt_training.geco.refiner import Refiner

from .augmentation import compute_point_spacing

_MAX_PROMPTED_POINTS = 20  # in each scene
_MAX_COST = 1.5


def estimate_boxes(
    refiner: Refiner, features: tuple[Tensor, ...], tile_size: Size, points: NDArray[Any], exemplar_sizes: NDArray[Any]
) -> tuple[Boxes, NDArray[np.bool_]]:
    """Return a box for each of `points`, in network pixels, and whether each box comes from a SAM mask.

    SAM segments a subset of the points, and of its four masks the one closest in size to an exemplar is kept. The other
    points take the size of their nearest segmented neighbor, which follows perspective at a fraction of the cost.
    """
    is_segmented = np.zeros(len(points), dtype=bool)
    if len(points) == 0:
        return np.empty((0, 4)), is_segmented
    boxes = build_centered_boxes(points, np.median(exemplar_sizes, axis=0))
    best_costs = np.full(len(points), _MAX_COST)
    for index, box, cost in _generate_candidate_boxes(refiner, features, tile_size, points, exemplar_sizes.max(axis=0)):
        log_ratios = np.log(get_box_sizes(box) / exemplar_sizes)
        cost += (np.abs(log_ratios).mean(axis=1) + 0.5 * np.maximum(log_ratios, 0).max(axis=1)).min()
        if cost < best_costs[index]:
            best_costs[index], boxes[index], is_segmented[index] = cost, box, True
    if is_segmented.any():
        nearest = np.linalg.norm(points[~is_segmented, None] - points[is_segmented], axis=-1).argmin(axis=1)
        boxes[~is_segmented] = build_centered_boxes(points[~is_segmented], get_box_sizes(boxes[is_segmented])[nearest])
    return boxes, is_segmented


def estimate_object_size(
    refiner: Refiner, features: tuple[Tensor, ...], tile_size: Size, points: NDArray[Any]
) -> NDArray[Any]:
    """Return the typical (width, height) of objects with no exemplar: the median of each point's lowest-cost box."""
    spacing = np.full(2, compute_point_spacing(points, default=max(tile_size) / 2))
    best_costs: dict[int, float] = {}
    best_sizes: dict[int, NDArray[Any]] = {}
    for index, box, cost in _generate_candidate_boxes(refiner, features, tile_size, points, 2 * spacing):
        if cost < best_costs.get(index, _MAX_COST):
            best_costs[index], best_sizes[index] = cost, get_box_sizes(box)
    return np.median(list(best_sizes.values()), axis=0) if best_sizes else spacing


def build_centered_boxes(centers: NDArray[Any], sizes: NDArray[Any]) -> Boxes:
    """Return boxes with `centers` [n, 2] and `sizes`, which is one (width, height) or one for each box."""
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=1)


def _generate_candidate_boxes(
    refiner: Refiner, features: tuple[Tensor, ...], tile_size: Size, points: NDArray[Any], max_size: NDArray[Any]
) -> Iterator[tuple[int, Boxes, float]]:
    """Yield (point index, box, cost) for each nonempty SAM mask of an evenly spaced subset of `points`.

    The cost increases with a low predicted IoU, with the box's offset from its point, and with the other points in it.
    """
    prompted_indices = np.unique(np.linspace(0, len(points) - 1, _MAX_PROMPTED_POINTS).round().astype(int))
    context, device = refiner.compute_context(features), features[0].device
    search_boxes = build_centered_boxes(points[prompted_indices], max_size)
    for batch, cells, corners in plan_windows(search_boxes, tile_size, full=False, margin=1):
        batch_indices = prompted_indices[batch]
        batch_points = torch.tensor(points[batch_indices], dtype=torch.float32, device=device)
        prompts = refiner.encode_points(batch_points, SAM_INPUT_SIDE)
        outputs = refiner(context, prompts, torch.tensor(cells, device=device), best_only=False)
        batch_logits, batch_ious = (output.float().cpu().numpy() for output in outputs)
        for index, corner, logits, ious in zip(batch_indices, corners, batch_logits, batch_ious, strict=True):
            for window_box, predicted_iou in zip(logits_to_boxes(logits), ious, strict=True):
                if not window_box.any():
                    continue
                box = shift_boxes(window_box.astype(float), corner)
                center_offset = (np.abs(get_box_centers(box) - points[index]) / get_box_sizes(box)).max()
                other_point_count = max(int(((points > box[:2]) & (points < box[2:])).all(axis=1).sum()) - 1, 0)
                yield index, box, float(1 - predicted_iou + 1.5 * center_offset + 0.6 * np.log1p(other_point_count))
