"""FSC147: points and exemplar boxes, of one class per image."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.boxes import Boxes
from tallyrt.datasets.label_files import add_path_to_errors, read_json_object, read_text
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.errors import DataError

MARKER_PATTERNS = ("*_FSC*147*.json",)
IMAGE_DIRECTORY_NAME = "images_384_VarV2"


def read_fsc147(root: str | Path, split: str) -> list[LabeledImage]:
    """Read one split. Without `ImageClasses_FSC147.txt`, each image is its own class."""
    root = Path(root)
    split_file, label_file = root / "Train_Test_Val_FSC_147.json", root / "annotation_FSC147_384.json"
    splits, labels = read_json_object(split_file), read_json_object(label_file)
    if not isinstance(splits.get(split), list) or not splits[split]:
        raise DataError(f"{split_file} lists no images for split {split!r}; it has: {', '.join(splits)}")
    image_names = list(map(str, splits[split]))
    categories = _read_categories(root / "ImageClasses_FSC147.txt", image_names)
    samples = []
    for name in image_names:
        with add_path_to_errors(f"{label_file}: bad labels for {name}"):
            points, exemplars = _parse_annotation(labels[name])
        path = root / IMAGE_DIRECTORY_NAME / name
        if not path.is_file():
            raise DataError(f"{path} is listed in split {split!r} but does not exist")
        samples.append(LabeledImage(path, points, exemplars, categories[name]))
    return samples


def _parse_annotation(annotation: Any) -> tuple[NDArray[Any], Boxes]:
    """Return one image's points and exemplars."""
    points = np.array(annotation["points"], dtype=np.float64).reshape(len(annotation["points"]), 2)
    corners = np.array(annotation["box_examples_coordinates"], dtype=np.float64)
    if corners.size and corners.shape[1:] != (4, 2):
        raise ValueError(f"each exemplar must be four corners (x, y), got shape {corners.shape[1:]}")
    corners = corners.reshape(-1, 4, 2)
    exemplars = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
    if not (np.isfinite(points).all() and np.isfinite(exemplars).all()):
        raise ValueError("a coordinate is not a number")
    return points, exemplars


def _read_categories(path: Path, image_names: list[str]) -> dict[str, str]:
    if not path.exists():
        return {name: name for name in image_names}
    rows = [re.split(r"[\t;,]", line) for line in read_text(path).replace('"', "").splitlines()]
    categories = {row[0].strip(): row[1].strip() for row in rows if len(row) > 1}
    for name in image_names:
        if not categories.get(name):
            raise DataError(f"{path} gives no class for {name}: each line must be a file name, a tab and a class")
    return categories
