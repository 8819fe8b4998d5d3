"""TRANCOS: points in text files, and a mask of each image's labeled region."""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tallyrt.datasets.directories import glob_visible, require_file, require_listed_image
from tallyrt.datasets.label_files import read_image_list, read_mat_array, read_text_points
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.splits import select_split
from tallyrt.errors import DataError

MARKER_PATTERNS = ("image_sets",)
_SPLIT_ALIASES = {"train": "training", "val": "validation"}


def read_trancos(root: Path, split: str) -> list[LabeledImage]:
    """Read the images that `image_sets/SPLIT.txt` lists. Only the points inside each image's mask count."""
    split_files = {path.stem.lower(): path for path in glob_visible(root / "image_sets", "*.txt")}
    split_files |= {alias: split_files[name] for alias, name in _SPLIT_ALIASES.items() if name in split_files}
    split_file = select_split(root, split_files, split)
    samples = []
    for name in read_image_list(split_file):
        image = root / "images" / name
        if not require_listed_image(image, image.with_suffix(".txt"), split_file):
            continue
        points = read_text_points(image.with_suffix(".txt"), column_count=2)
        mask_file = require_file(image.with_name(f"{image.stem}mask.mat"), f"it must hold the mask of {name}")
        region = _read_region(mask_file)
        x, y = np.clip(points - 1, 0, np.subtract(region.shape[::-1], 1)).astype(int).T  # MATLAB indices start at 1
        samples.append(LabeledImage(image, points[region[y, x]], read_region=partial(_read_region, mask_file)))
    return samples


def _read_region(mask_file: Path) -> NDArray[np.bool_]:
    mask = read_mat_array(mask_file, "BW")
    if mask.ndim != 2:
        raise DataError(f"{mask_file}: BW must be a mask of rows and columns; its shape is {mask.shape}")
    return mask > 0
