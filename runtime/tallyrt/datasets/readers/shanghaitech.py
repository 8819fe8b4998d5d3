"""ShanghaiTech parts A and B: points in MATLAB files."""

from pathlib import Path

from tallyrt.datasets.label_files import read_mat_points
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.point_labels import read_point_samples
from tallyrt.datasets.splits import select_split

MARKER_PATTERNS = ("*_data/images",)


def read_shanghaitech(root: Path, split: str) -> list[LabeledImage]:
    """Read the directory `SPLIT_data`."""
    directory = select_split(root, {path.name.removesuffix("_data"): path for path in root.glob("*_data")}, split)
    label_directory = min(directory.glob("ground[-_]truth"), default=directory / "ground_truth")
    return read_point_samples(
        directory / "images", label_directory, "GT_{}.mat", lambda path: read_mat_points(path, "image_info", "location")
    )
