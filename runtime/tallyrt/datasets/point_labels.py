"""Shared by the point formats: a directory of images with one label file for each."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from .directories import glob_visible, list_images, report_orphan_labels, require_label_file
from .labeled_image import LabeledImage


def read_point_samples(
    image_directory: Path, label_directory: Path, label_template: str, read_points: Callable[[Path], NDArray[Any]]
) -> list[LabeledImage]:
    """Return each image with the points of its label file, which is named `label_template.format(image.stem)`.

    Raises `DataError` for an image without a label file. A label file without an image is reported and skipped.
    """
    images = list_images(image_directory)
    label_files = [
        require_label_file(label_directory / label_template.format(image.stem), image.name) for image in images
    ]
    orphan_labels = set(glob_visible(label_directory, label_template.format("*"))) - set(label_files)
    report_orphan_labels(orphan_labels)
    return [LabeledImage(image, read_points(label_file)) for image, label_file in zip(images, label_files, strict=True)]
