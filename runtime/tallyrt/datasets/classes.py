"""Selecting and merging classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tallyrt.errors import DataError

from .labeled_image import LabeledImage

type ClassFilter = Sequence[str] | None
"""The names of the classes to keep, or None for every class."""


def validate_classes(root: Path, classes: ClassFilter, available: Collection[str]) -> None:
    """Raise `DataError` unless `classes` is None, or names one or more of the `available` classes of `root`."""
    if classes is not None and (isinstance(classes, str) or not classes):
        raise DataError(f"classes must be a list of one or more names, got {classes!r}")
    for name in classes or ():
        if not name or name not in available:
            choices = ", ".join(sorted(filter(None, available))) or "no class names"
            raise DataError(f"{root} has no class {name!r}; it has: {choices}")


def select_classes[Label](labels: Mapping[str, list[Label]], classes: ClassFilter) -> list[tuple[str, list[Label]]]:
    """Return one image's (class name, labels) pairs for `classes`, sorted by name, or [("", [])] if it has none."""
    return [(name, labels[name]) for name in sorted(labels) if classes is None or name in classes] or [("", [])]


def merge_classes(samples: Sequence[LabeledImage]) -> list[LabeledImage]:
    """Return one sample for each image, with the objects of all its classes.

    Exemplars show one class, so a sample of several classes has none.
    """
    samples_by_image: dict[Path, dict[str, LabeledImage]] = {}
    for sample in samples:
        samples_by_image.setdefault(sample.path, {})[sample.category] = sample
    return [_merge_samples(list(samples_by_class.values())) for samples_by_class in samples_by_image.values()]


def _merge_samples(samples: list[LabeledImage]) -> LabeledImage:
    if len(samples) == 1:
        return samples[0]
    boxes = [sample.boxes for sample in samples if sample.boxes is not None]
    return replace(
        samples[0],
        points=np.concatenate([sample.points for sample in samples]),
        exemplars=np.empty((0, 4)),
        category="+".join(sample.category for sample in samples),
        boxes=np.concatenate(boxes) if len(boxes) == len(samples) else None,
    )
