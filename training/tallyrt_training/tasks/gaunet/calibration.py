"""Calibration of GauNet's peak threshold, and its counting error, on held-out images."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tallyrt.core.density_maps import allocate_density_map, compute_peak_centroids, copy_tile_core
from tallyrt.core.images import Pixels
from tallyrt.core.settings import GauNetSettings
from tallyrt.core.tiling import crop_tile, plan_density_tiles
from tallyrt.datasets import LabeledImage
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.peaks import find_local_maxima

MATCH_DISTANCE = 8.0  # pixels
_CANDIDATE_FLOORS = np.geomspace(5e-5, 1e-2, 24)  # objects per pixel


@torch.no_grad()
def predict_density(model: GauNet, pixels: Pixels) -> NDArray[np.float32]:
    """Return the density map [rows, columns] of an image, computed in the same tiles as at inference."""
    settings, device = model.config.settings, next(model.parameters()).device
    size = (pixels.shape[1], pixels.shape[0])
    density = allocate_density_map(size, settings.cell)
    for tile in plan_density_tiles(settings, size):
        tile_density = model(torch.from_numpy(crop_tile(pixels, tile))[None].to(device))[0]
        copy_tile_core(density, tile_density.cpu().numpy(), tile, settings.cell)
    return density


def count_point_matches(predicted_points: NDArray[Any], true_points: NDArray[Any]) -> int:
    """Count the pairs of predicted and true points that are mutual nearest neighbors within `MATCH_DISTANCE`."""
    if len(predicted_points) == 0 or len(true_points) == 0:
        return 0
    distances, nearest_true = KDTree(true_points).query(predicted_points)
    _, nearest_predicted = KDTree(predicted_points).query(true_points)
    is_mutual = nearest_predicted[nearest_true] == np.arange(len(predicted_points))
    return int((is_mutual & (distances <= MATCH_DISTANCE)).sum())


def calibrate_floor(model: GauNet, samples: list[LabeledImage]) -> tuple[GauNetSettings, dict[str, float]]:
    """Return the settings whose `floor` maximizes the F1 score of the points on `samples`, and the MAE and that F1."""
    settings = model.config.settings
    floors = _CANDIDATE_FLOORS * settings.cell**2
    count_errors = []
    match_counts, point_counts = np.zeros(len(floors)), np.zeros(len(floors))
    for sample in samples:
        density = predict_density(model, sample.read_pixels())
        count_errors.append(abs(float(density.sum()) - len(sample.points)))
        rows, columns = np.divmod(find_local_maxima(torch.from_numpy(density), floors[0]).numpy(), density.shape[1])
        centroids, peak_values = compute_peak_centroids(density, np.stack([columns, rows], axis=1))
        for index, floor in enumerate(floors):
            predicted_points = centroids[peak_values > floor] * settings.cell
            match_counts[index] += count_point_matches(predicted_points, sample.points)
            point_counts[index] += len(predicted_points) + len(sample.points)
    f1_scores = 2 * match_counts / np.maximum(point_counts, 1)
    best_index = int(f1_scores.argmax())
    metrics = {"held_out_mae": float(np.mean(count_errors)), "held_out_point_f1": float(f1_scores[best_index])}
    return replace(settings, floor=round(float(floors[best_index]), 5)), metrics
