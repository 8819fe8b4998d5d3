"""Training episodes: a cached view, a prompt for the head, and the labels that the head should predict."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tallyrt.core.boxes import compute_pooling_weights, get_box_sizes
from tallyrt.core.protocols import TiledProtocol
from tallyrt.core.settings import TOKEN_STRIDE
from tallyrt.errors import DataError
from tallyrt_training.engine.trainer import autocast_bf16
from tallyrt_training.geco.config import GeCoConfig
from tallyrt_training.geco.model import Head, flatten_to_tokens

from .feature_cache import View, ViewTensors, get_features
from .losses import Prediction

# The source of the prompt. At inference, tiles and saved prompts use prototypes from other pixels than they search.
_PROMPT_PROBABILITIES = {
    "same view": 0.62,
    "other view": 0.14,
    "same class": 0.04,
    "other class": 0.09,
    "zero-shot": 0.11,
}
_DISTRACTOR_PROBABILITY = 0.25  # that a view with exemplars is concatenated with a view of another class
_MAX_CONCATENATED_SIDE = 16  # tokens from each view
_MAX_SIZE_RATIO = 1.5


@dataclass(frozen=True)
class Episode:
    """One training example.

    `exemplars` are boxes on `exemplar_view`, or None for zero-shot counting. If `is_negative`, `view` has no object of
    the exemplars' class.
    """

    view: ViewTensors
    exemplar_view: ViewTensors
    exemplars: NDArray[Any] | None
    is_negative: bool = False

    @property
    def labels(self) -> tuple[Tensor, Tensor]:
        """The target points [n, 2] and boxes [n, 4]. A negative episode has none."""
        stop = 0 if self.is_negative else None
        return self.view["points"][:stop], self.view["boxes"][:stop]

    def run_head(self, config: GeCoConfig, head: Head, rng: np.random.Generator | None = None) -> Prediction:
        """Return the prediction of `head` for this episode.

        With `rng`, the narrow head gets the position encoding of a random offset in the largest tile, so that small
        views train every position.
        """
        feature_maps = head.features(*get_features(self.view))
        if self.exemplar_view is self.view:
            embedding = feature_maps[0]
        else:
            embedding = head.features(*get_features(self.exemplar_view))[0]
        prototypes, valid = self._compute_prototypes(head, embedding)
        positions = None
        if rng is not None and config.uses_sam2:
            _, _, rows, columns = feature_maps[0].shape
            positions = _sample_position_encoding(head, rows, columns, rng)
        with autocast_bf16(embedding.device):
            unpacked = head(feature_maps, prototypes, valid, positions)
        return Prediction(config.settings, head.query_decoder, unpacked.float(), self.view["size"])

    def _compute_prototypes(self, head: Head, embedding: Tensor) -> tuple[Tensor, Tensor]:
        """Return the prototypes [2, slots, 256] and their validity mask [2, slots]."""
        tokens = flatten_to_tokens(embedding)
        if self.exemplars is None:
            return head.zero_shot(tokens).expand(2, -1, -1), embedding.new_tensor([[1.0], [0.0]])
        _, _, rows, columns = embedding.shape
        pooling_weights = compute_pooling_weights(self.exemplars, (columns * TOKEN_STRIDE, rows * TOKEN_STRIDE))
        sizes = embedding.new_tensor(get_box_sizes(self.exemplars))
        prototypes = head.exemplars(tokens, embedding.new_tensor(pooling_weights), sizes)
        return prototypes, embedding.new_ones(prototypes.shape[:2])


def _sample_position_encoding(head: Head, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    side = TiledProtocol.tile_sides[-1] // TOKEN_STRIDE
    table = head.query_encoder.positions.encode_grid(side, side).unflatten(1, (side, side))
    top, left = rng.integers(side - rows + 1), rng.integers(side - columns + 1)
    return table[:, top : top + rows, left : left + columns].flatten(1, 2)


class EpisodeSampler:
    """Samples episodes from cached views, with the types of prompt that the head of `config` supports.

    Raises `DataError` if no view has a labeled object.
    """

    def __init__(self, config: GeCoConfig, views: list[View], device: torch.device) -> None:
        self.config, self.views, self.device = config, views, device
        self.labeled_views = [view for view in views if view.category is not None]
        if not self.labeled_views:
            raise DataError("the training images have no labeled object")
        self.views_by_image_and_class: dict[tuple[Path | None, str | None], list[View]] = defaultdict(list)
        self.views_by_class: dict[str | None, list[View]] = defaultdict(list)
        for view in self.labeled_views:
            self.views_by_image_and_class[view.image_path, view.category].append(view)
            self.views_by_class[view.category].append(view)
        # The head must generalize to unseen classes, so frequent classes are undersampled.
        weights = np.array(
            [0.5 if view.category is None else len(self.views_by_class[view.category]) ** -0.35 for view in views]
        )
        self.probabilities = weights / weights.sum()

    def _image_has_class(self, view: View, category: str | None) -> bool:
        """Return whether the image of `view` has objects of `category`. An image has views for each of its classes."""
        return (view.image_path, category) in self.views_by_image_and_class

    def sample_episode(self, rng: np.random.Generator) -> Episode:
        """Return a random episode."""
        view = self.views[rng.choice(len(self.views), p=self.probabilities)]
        tensors = view.load(self.device)
        prompt_source = rng.choice(list(_PROMPT_PROBABILITIES), p=list(_PROMPT_PROBABILITIES.values()))
        if not self.config.few_shot or (prompt_source == "zero-shot" and self.config.zero_shot):
            return Episode(tensors, tensors, None)
        if view.sample is None and rng.random() < 0.6:  # exemplars on a blank scene must give no detection
            sizes = rng.uniform(20, 60, (rng.integers(1, 4), 2))
            corners = rng.random(sizes.shape) * (tensors["size"].cpu().numpy() - sizes)
            return Episode(tensors, tensors, np.concatenate([corners, corners + sizes], axis=1))

        exemplar_tensors, is_negative = tensors, False
        other_view = _choose_view(self.labeled_views, rng)
        if view.category is None or prompt_source == "other class":
            is_negative = not self._image_has_class(view, other_view.category)
            if is_negative:
                exemplar_tensors = other_view.load(self.device)
        elif prompt_source in ("other view", "same class"):
            if prompt_source == "other view":
                related_views = self.views_by_image_and_class[view.image_path, view.category]
            else:
                related_views = self.views_by_class[view.category]
            related_tensors = _choose_view(related_views, rng).load(self.device)
            if _have_similar_sizes(related_tensors["boxes"], tensors["boxes"]):
                exemplar_tensors = related_tensors
        exemplars = _sample_exemplars(exemplar_tensors, rng)
        if exemplars is None:  # the crop removed every object
            return self.sample_episode(rng)

        accepts_distractor = (
            self.config.uses_sam2 and not is_negative and not self._image_has_class(other_view, view.category)
        )
        if accepts_distractor and rng.random() < _DISTRACTOR_PROBABILITY:
            tensors = concatenate_views(tensors, other_view.load(self.device), rng)
        return Episode(tensors, exemplar_tensors, exemplars, is_negative)


def _choose_view(views: list[View], rng: np.random.Generator) -> View:
    return views[rng.integers(len(views))]


def concatenate_views(view: ViewTensors, distractor: ViewTensors, rng: np.random.Generator) -> ViewTensors:
    """Concatenate random crops of two views, on a random axis and in a random order, with the labels of `view` only.

    It concatenates features, not pixels, so the backbone does not run again.
    """
    axis, is_view_first = int(rng.integers(2)), bool(rng.integers(2))  # axis 0 is x
    sources = (view, distractor)
    # Sizes and corners are (x, y) in tokens.
    grids = [np.maximum(source["size"].cpu().numpy().astype(int) // TOKEN_STRIDE, 1) for source in sources]
    crop_sizes = [
        np.where(np.arange(2) == axis, np.minimum(grid, _MAX_CONCATENATED_SIDE), np.minimum(*grids)) for grid in grids
    ]
    corners = [rng.integers(grid - crop_size + 1) for grid, crop_size in zip(grids, crop_sizes, strict=True)]

    features = {}
    for name in (name for name in view if name.startswith("features.")):
        cells_per_token = view[name].shape[1] // view["features.0"].shape[1]
        crops = []
        for source, corner, crop_size in zip(sources, corners, crop_sizes, strict=True):
            x1, y1, x2, y2 = cells_per_token * np.concatenate([corner, corner + crop_size])
            crops.append(source[name][:, y1:y2, x1:x2])
        features[name] = torch.cat(crops if is_view_first else crops[::-1], dim=2 - axis)

    origin, size, distractor_extent = (  # in network pixels
        view["size"].new_tensor(TOKEN_STRIDE * tokens)
        for tokens in (corners[0], crop_sizes[0], np.eye(2)[axis] * crop_sizes[1])
    )
    offset = torch.zeros_like(size) if is_view_first else distractor_extent
    is_inside = ((view["points"] >= origin) & (view["points"] < origin + size)).all(dim=1)
    boxes = torch.minimum((view["boxes"][is_inside] - origin.tile(2)).clamp(min=0), size.tile(2))
    labels = {"points": view["points"][is_inside] - origin + offset, "boxes": boxes + offset.tile(2)}
    return {**features, **labels, "size": size + distractor_extent}


def _have_similar_sizes(first_boxes: Tensor, second_boxes: Tensor) -> bool:
    """Return whether the median widths, and the median heights, differ by a factor below `_MAX_SIZE_RATIO`."""
    if len(first_boxes) == 0 or len(second_boxes) == 0:
        return False
    first_size, second_size = (
        np.median(get_box_sizes(boxes.cpu().numpy()), axis=0) for boxes in (first_boxes, second_boxes)
    )
    return bool(np.abs(np.log(first_size / second_size)).max() < np.log(_MAX_SIZE_RATIO))


def _sample_exemplars(view: ViewTensors, rng: np.random.Generator) -> NDArray[Any] | None:
    """Return a few of the data set's exemplars or, for variety, of the `traced` boxes. None if `view` has no box.

    The edges are jittered, as in boxes that a user draws.
    """
    labeled, traced = view["exemplars"].cpu().numpy(), view["boxes"][view["traced"]].cpu().numpy()
    uses_labeled_only = len(labeled) and (len(traced) < 3 or rng.random() < 0.6)
    candidates = labeled if uses_labeled_only else np.concatenate([labeled, traced])
    if len(candidates) == 0:
        candidates = view["boxes"].cpu().numpy()
    if len(candidates) == 0:
        return None
    boxes = rng.permutation(candidates)[: rng.choice([1, 2, 3, 8], p=[0.2, 0.1, 0.65, 0.05])]
    margins = np.tile(get_box_sizes(boxes), 2) * rng.uniform(-0.05, 0.08, boxes.shape)
    return np.asarray(boxes + margins * (-1, -1, 1, 1))
