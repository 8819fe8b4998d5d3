"""Shared by the box formats: an image's boxes by class, and the selection of exemplars among them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tallyrt.core.boxes import Boxes, get_box_centers, get_box_sizes
from tallyrt.core.images import read_image_size
from tallyrt.core.tiling import Size
from tallyrt.errors import DataError, ImageError

from .classes import ClassFilter, select_classes
from .label_files import parse_number
from .labeled_image import LabeledImage
from .shapes import bound_points

EXEMPLAR_COUNT = 3
_EDGE_MARGIN = 1  # pixels: some tools count from 1, and some stop at the last pixel


@dataclass
class BoxLabels:
    """Collects the boxes (x1, y1, x2, y2) of one image, by class name."""

    path: Path
    size: Size
    boxes_by_class: dict[str, list[list[float]]] = field(default_factory=dict)
    point_classes: set[str] = field(default_factory=set)
    """The classes with an object that is only a point. It is stored as a box of size 0."""
    _boxes_by_group: dict[tuple[str, Hashable], list[float]] = field(default_factory=dict)

    @classmethod
    def from_image(cls, path: Path, width: Any = None, height: Any = None) -> BoxLabels:
        """Return empty labels for the image at `path`.

        Raises `ValueError` if the `width` and `height` that a label file declares are not the upright image's,
        because its boxes would then be misplaced.
        """
        try:
            labels = cls(path, read_image_size(path))
        except ImageError as error:
            raise DataError(str(error)) from error
        labels.validate_size(width, height)
        return labels

    def validate_size(self, width: Any, height: Any) -> None:
        """Raise `ValueError` if `width` and `height` are both declared, and are not the upright image's."""
        declared_size = parse_size(width, height)
        if all(declared_size) and declared_size != self.size:
            raise ValueError(
                f"the labels are for {declared_size[0]} x {declared_size[1]} pixels, but {self.path.name} is "
                f"{self.size[0]} x {self.size[1]} when upright: was it resized or rotated after labeling?"
            )

    def add_box(self, class_name: str, box: list[float], group: Hashable = None) -> None:
        """Add one object, or extend the object that has the same `class_name` and `group`, unless that is None.

        Raises `ValueError` for an empty `class_name` or an inverted `box`.
        """
        if not class_name:
            raise ValueError("the class has no name")
        if box[2] < box[0] or box[3] < box[1]:
            raise ValueError(f"the box has a negative width or height: (x1, y1, x2, y2) is {tuple(box)}")
        group_box = box if group is None else self._boxes_by_group.setdefault((class_name, group), box)
        if group_box is box:
            self.boxes_by_class.setdefault(class_name, []).append(box)
        else:
            group_box[:] = bound_points([box[:2], box[2:], group_box[:2], group_box[2:]])

    def add_point(self, class_name: str, point: Sequence[Any]) -> None:
        """Add one object that is labeled with only an (x, y) `point`."""
        self.add_box(class_name, bound_points([point]))
        self.point_classes.add(class_name)


def parse_size(width: Any, height: Any) -> Size:
    """Return a declared image size as integers. An absent side is 0."""
    return round(parse_number(width or 0)), round(parse_number(height or 0))


def build_box_samples(images: Iterable[BoxLabels], classes: ClassFilter) -> list[LabeledImage]:
    """Return a sample for each image and selected class, with exemplars, and the boxes' centers as its points.

    A sample has no `boxes` if any of its objects is only a point. Raises `DataError` if an image occurs twice.
    """
    samples, seen_paths = [], set()
    for image in images:
        if image.path in seen_paths:
            raise DataError(f"{image.path} has two sets of labels: keep one")
        seen_paths.add(image.path)
        for class_name, class_boxes in select_classes(image.boxes_by_class, classes):
            boxes = np.reshape(class_boxes, (-1, 4)).astype(np.float64)
            exemplars = _select_exemplars(boxes, image.size)
            known_boxes = None if class_name in image.point_classes else boxes
            samples.append(LabeledImage(image.path, get_box_centers(boxes), exemplars, class_name, boxes=known_boxes))
    return samples


def collect_class_names(images: Iterable[BoxLabels]) -> set[str]:
    """Return the names of the classes that have an object in `images`."""
    return {name for image in images for name in image.boxes_by_class}


def _select_exemplars(boxes: Boxes, image_size: Size) -> Boxes:
    """Of the boxes that are valid exemplars, prefer those clear of the edge, and then those nearest the median area."""
    rounded = boxes.round(2)  # so that a format's rounding errors break no ties
    centers = get_box_centers(rounded)
    is_valid = ((get_box_sizes(rounded) > 1) & (centers > 0) & (centers < image_size)).all(axis=1)
    boxes, rounded = boxes[is_valid], rounded[is_valid]
    if len(boxes) == 0:
        return boxes
    far_edge = np.subtract(image_size, _EDGE_MARGIN)
    touches_edge = ((rounded[:, :2] <= _EDGE_MARGIN) | (rounded[:, 2:] >= far_edge)).any(axis=1)
    areas = get_box_sizes(rounded).prod(axis=1)
    order = np.lexsort((np.abs(areas - np.median(areas)), touches_edge))
    return boxes[order[:EXEMPLAR_COUNT]]


def read_stored_size(path: Path) -> Size | None:
    """Return the size that Pillow reports, which ignores EXIF orientation, or None if Pillow cannot open the image."""
    try:
        with Image.open(path) as image:
            return image.size
    except (OSError, Image.DecompressionBombError):
        return None
