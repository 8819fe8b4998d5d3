"""Calibration of GeCo's score threshold on held-out views."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tallyrt.core.boxes import suppress_overlaps
from tallyrt.core.settings import GeCoSettings
from tallyrt_training.geco.config import GeCoConfig
from tallyrt_training.geco.model import Head

from .episodes import Episode
from .feature_cache import View
from .losses import Prediction

ScoredView = tuple[NDArray[Any], int]
"""The scores of a view's detections after NMS, and its true count."""

_MAX_ERROR_RATIO = 1.02
_CANDIDATE_FLOORS = np.arange(0.1, 0.61, 0.02).round(2).tolist()
_CANDIDATE_RATIOS = np.arange(0.0, 0.61, 0.05).round(2).tolist()


@torch.no_grad()
def score_views(config: GeCoConfig, head: Head, views: list[View]) -> list[ScoredView]:
    """Run `head` on each of `views` that has an exemplar, and return its scores and its true count."""
    scored_views = []
    for view in views:
        tensors = view.load(next(head.parameters()).device)
        exemplars = tensors["exemplars"] if len(tensors["exemplars"]) else tensors["boxes"][tensors["traced"]]
        if len(exemplars):
            episode = Episode(tensors, tensors, exemplars[:3].cpu().numpy() if config.few_shot else None)
            scored_views.append((_compute_scores_after_nms(episode.run_head(config, head)), len(tensors["points"])))
    return scored_views


def _compute_scores_after_nms(prediction: Prediction) -> NDArray[Any]:
    peaks = prediction.find_peaks(_CANDIDATE_FLOORS[0])
    scores = prediction.scores.flatten()[peaks].cpu().numpy()
    boxes = prediction.decode_boxes(peaks).cpu().numpy()
    return np.asarray(scores[suppress_overlaps(boxes, scores, prediction.settings.nms_iou)])


def calibrate_threshold(settings: GeCoSettings, scored_views: list[ScoredView]) -> tuple[GeCoSettings, float]:
    """Return `settings` with the floor and ratio that count `scored_views` best, and their mean absolute error.

    Every labeled view has objects, so the error barely constrains the floor, which is what keeps an empty scene's count
    at 0. Of the candidates within `_MAX_ERROR_RATIO` of the lowest error, the one with the highest floor is selected.
    """

    def compute_mae(floor: float, ratio: float) -> float:
        count_errors = [
            (scores > max(floor, ratio * scores.max(initial=0))).sum() - true_count
            for scores, true_count in scored_views
        ]
        return float(np.abs(count_errors).mean())

    errors = {(floor, ratio): compute_mae(floor, ratio) for floor in _CANDIDATE_FLOORS for ratio in _CANDIDATE_RATIOS}
    max_error = _MAX_ERROR_RATIO * min(errors.values())
    candidates = [candidate for candidate, error in errors.items() if error <= max_error]
    floor, ratio = min(candidates, key=lambda candidate: (-candidate[0], errors[candidate]))
    return replace(settings, floor=floor, ratio=ratio, zero_shot_ratio=ratio), errors[floor, ratio]
