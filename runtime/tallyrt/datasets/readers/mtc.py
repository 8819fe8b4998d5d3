"""MTC (Maize Tassels Counting): points in MATLAB files, in one directory for each image sequence."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tallyrt.datasets.directories import glob_visible, require_listed_image
from tallyrt.datasets.label_files import read_image_list, read_mat_points
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.point_labels import read_point_samples
from tallyrt.datasets.splits import select_split

MARKER_PATTERNS = ("*/Annotations/*.mat",)


def read_mtc(root: Path, split: str) -> list[LabeledImage]:
    """Read the images that `SPLIT.txt` lists. The split "all" needs no list."""
    split_files: dict[str, Path | None] = {"all": None}
    split_files |= {path.stem.lower(): path for path in glob_visible(root, "*.txt")}
    split_file = select_split(root, split_files, split)
    samples = []
    if split_file is None:
        for directory in glob_visible(root, "*/Images"):
            samples += read_point_samples(directory, directory.with_name("Annotations"), "{}.mat", _read_points)
        return samples
    for name in read_image_list(split_file):
        image = root / name
        label_file = image.parent.with_name("Annotations") / f"{image.stem}.mat"
        if require_listed_image(image, label_file, split_file):
            samples.append(LabeledImage(image, _read_points(label_file)))
    return samples


def _read_points(label_file: Path) -> NDArray[Any]:
    return read_mat_points(label_file, "annotation", "bndbox")  # points, despite the field's name
