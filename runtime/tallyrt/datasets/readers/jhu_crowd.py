"""JHU-CROWD++: points in text files."""

from functools import partial
from pathlib import Path

from tallyrt.datasets.label_files import read_text_points
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.point_labels import read_point_samples
from tallyrt.datasets.splits import select_split

MARKER_PATTERNS = ("*/gt",)


def read_jhu_crowd(root: Path, split: str) -> list[LabeledImage]:
    """Read the subdirectory that is named `split`."""
    directory = select_split(root, {path.parent.name.lower(): path.parent for path in root.glob("*/gt")}, split)
    read_points = partial(read_text_points, column_count=6)
    return read_point_samples(directory / "images", directory / "gt", "{}.txt", read_points)
