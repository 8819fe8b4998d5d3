"""The Gaussian pretraining loss, and the dense detection loss (section 3.4)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tallyrt.core.protocols import BOX_SIGNS, get_protocol
from tallyrt.core.settings import GeCoSettings
from tallyrt_training.geco.peaks import find_local_maxima
from tallyrt_training.geco.query_decoder import QueryDecoder

_L1_UNIT = 256.0  # network pixels
_EXTRA_CANDIDATE_COUNT = 200
_MIN_NORMALIZER = 8  # objects. A loss that is divided by the true count would let nearly empty scenes dominate
_NO_OVERLAP_COST = 1e3
_POINTS_PER_CHUNK = 32


class Prediction:
    """The head's output for one scene. `size` is the scene's (width, height) in network pixels, without padding."""

    def __init__(self, settings: GeCoSettings, decoder: QueryDecoder, unpacked: Tensor, size: Tensor) -> None:
        self.settings, self.decoder, self.unpacked = settings, decoder, unpacked
        self.logits = decoder.compute_logits(unpacked)
        self.scores = decoder.activate_logits(self.logits)
        rows, columns = self.logits.shape
        self.protocol = get_protocol(settings)
        self.tile_size = (columns * self.protocol.peak_stride, rows * self.protocol.peak_stride)
        self.valid_columns, self.valid_rows = (size / self.protocol.peak_stride).ceil().int().tolist()

    def get_cell_indices(self, points: Tensor) -> Tensor:
        """Return the flat indices into `scores` of the cells that contain `points` [n, 2]."""
        x, y = (points / self.protocol.peak_stride).long().unbind(dim=1)
        return y * self.logits.shape[1] + x

    def find_peaks(self, threshold: Tensor | float) -> Tensor:
        """Return the flat indices of the local maxima of `scores` above `threshold`, excluding the padding."""
        peaks, columns = find_local_maxima(self.scores.detach(), threshold), self.logits.shape[1]
        return peaks[(peaks % columns < self.valid_columns) & (peaks // columns < self.valid_rows)]

    def decode_boxes(self, cell_indices: Tensor) -> Tensor:
        """Return the boxes [n, 4], in network pixels, that are predicted at the flat `cell_indices`."""
        distances = self.decoder.predict_distances(self.unpacked, cell_indices)
        points = distances.new_tensor(self.protocol.locate_peaks(cell_indices.cpu().numpy(), self.tile_size))
        return points.tile(2) + distances * distances.new_tensor(BOX_SIGNS) * self.protocol.get_box_unit(self.tile_size)


def compute_generalized_iou(first_boxes: Tensor, second_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gIoU and the intersection area of [..., 4] boxes, broadcast over the leading axes."""

    def compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
        sides = (bottom_right - top_left).clamp(min=0)
        return sides[..., 0] * sides[..., 1]

    first_min, first_max = first_boxes.split(2, dim=-1)
    second_min, second_max = second_boxes.split(2, dim=-1)
    intersection = compute_area(torch.maximum(first_min, second_min), torch.minimum(first_max, second_max))
    union = compute_area(first_min, first_max) + compute_area(second_min, second_max) - intersection
    hull = compute_area(torch.minimum(first_min, second_min), torch.maximum(first_max, second_max))
    return intersection / (union + 1e-6) - (hull - union) / (hull + 1e-6), intersection


def _compute_box_loss(predicted_boxes: Tensor, true_boxes: Tensor) -> Tensor:
    giou, _ = compute_generalized_iou(predicted_boxes, true_boxes)
    return (1 - giou).sum() + (predicted_boxes - true_boxes).abs().sum() / _L1_UNIT


def _render_gaussian_target(logits: Tensor, points: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """Return a map of the shape of `logits`: the maximum over the points of a Gaussian of height 1 at each."""
    centers = (points / stride).floor()
    sigmas = ((boxes[:, 2:] - boxes[:, :2]) / (6 * stride)).clamp(min=0.7)
    coordinates = [torch.arange(length, device=logits.device) for length in logits.shape[::-1]]
    x_profiles, y_profiles = (
        (-0.5 * ((coordinates[axis] - centers[:, axis, None]) / sigmas[:, axis, None]) ** 2).exp() for axis in (0, 1)
    )
    target = torch.zeros_like(logits)
    for start in range(0, len(points), _POINTS_PER_CHUNK):
        chunk = slice(start, start + _POINTS_PER_CHUNK)
        target = torch.maximum(target, (y_profiles[chunk, :, None] * x_profiles[chunk, None]).amax(0))
    return target


def compute_gaussian_loss(prediction: Prediction, points: Tensor, boxes: Tensor) -> Tensor:
    """Return the pretraining loss for the true `points` [n, 2] and `boxes` [n, 4].

    The objectness target is a Gaussian on each point, whose standard deviation is a sixth of the box's side. The box
    loss applies to the box that is predicted at the point.
    """
    logits = prediction.logits[: prediction.valid_rows, : prediction.valid_columns]
    target = _render_gaussian_target(logits, points, boxes, prediction.protocol.peak_stride)
    scores = prediction.decoder.activate_logits(logits)
    if prediction.decoder.scores_are_probabilities:  # a sigmoid trains much faster with a focal loss than squared error
        positive_losses = (1 - scores) ** 2 * F.softplus(-logits)
        negative_losses = (1 - target) ** 4 * scores**2 * F.softplus(logits)
        cell_losses = torch.where(target == 1, positive_losses, negative_losses)
    else:
        cell_losses = (scores - target) ** 2 * (len(points) + 1) / (target.square().sum() + 1)
    objectness_loss = cell_losses.sum()
    box_loss = _compute_box_loss(prediction.decode_boxes(prediction.get_cell_indices(points)), boxes)
    return (objectness_loss + box_loss) / max(len(points), _MIN_NORMALIZER)


def match_boxes(predicted_boxes: Tensor, scores: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the predicted and the true boxes that Hungarian matching pairs, if they overlap.

    The cost is the release's, L1 - 2 gIoU, minus the score: model-labeled boxes are too inaccurate to decide alone
    which of two peaks on an object is better.
    """
    giou, intersection = compute_generalized_iou(predicted_boxes[:, None], true_boxes[None])
    cost = torch.cdist(predicted_boxes, true_boxes, p=1) / _L1_UNIT - 2 * giou - scores[:, None]
    assignment = linear_sum_assignment(torch.where(intersection > 0, cost, _NO_OVERLAP_COST).cpu().numpy())
    predicted_indices, true_indices = (torch.as_tensor(indices, device=true_boxes.device) for indices in assignment)
    has_overlap = intersection[predicted_indices, true_indices] > 0
    return predicted_indices[has_overlap], true_indices[has_overlap]


def compute_dense_detection_loss(prediction: Prediction, points: Tensor, boxes: Tensor) -> Tensor:
    """Return equation 3's loss, with the release's L1 term and its division by the number of objects."""
    scores = prediction.scores.flatten()
    peaks = prediction.find_peaks(scores.detach().median())
    peaks = peaks[scores[peaks].argsort(descending=True)[: 2 * len(points) + _EXTRA_CANDIDATE_COUNT]]
    predicted_boxes = prediction.decode_boxes(peaks)
    predicted_indices, true_indices = match_boxes(predicted_boxes.detach(), scores[peaks].detach(), boxes)
    is_missed = torch.ones(len(points), dtype=torch.bool, device=points.device).index_fill(0, true_indices, False)
    peak_targets = torch.zeros_like(peaks).index_fill(0, predicted_indices, 1)
    peak_loss = (scores[peaks] - peak_targets).square().sum()  # true and false positives
    missed_loss = (scores[prediction.get_cell_indices(points[is_missed])] - 1).square().sum()  # false negatives
    box_loss = _compute_box_loss(predicted_boxes[predicted_indices], boxes[true_indices])
    return (peak_loss + missed_loss + box_loss) / max(len(points), _MIN_NORMALIZER)
