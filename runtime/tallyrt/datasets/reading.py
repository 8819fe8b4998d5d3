"""Detects a data set's format and calls its reader."""

from pathlib import Path

from tallyrt.errors import DataError

from .classes import ClassFilter
from .directories import glob_visible
from .labeled_image import LabeledImage
from .readers.registry import DATASET_FORMATS, DatasetFormat
from .splits import is_split_name, select_split_or_whole


def read_dataset(root: str | Path, split: str, classes: ClassFilter = None) -> list[LabeledImage]:
    """Read one split of a data set.

    Args:
        root: A directory in any of `DATASET_FORMATS`, its parent directory, or a JSON, XML, YAML or CSV label file.
        split: The split's name; "all" for a data set without splits.
        classes: The names of the classes to keep, or None for every class.

    Returns:
        One `LabeledImage` for each image and class in it. An image without objects gives one with no points.

    Raises:
        DataError: The format, split or a class is unknown, or a label is missing, malformed or ambiguous.
    """
    root = Path(root).absolute()
    formats = detect_formats(root)
    if len(formats) == 1:
        path, inner_split = next(iter(formats)), split
    elif all(is_split_name(path.name) for path in formats):  # each split was exported separately
        path, inner_split = select_split_or_whole(root, {path.name: path for path in formats}, root, split), "all"
    else:
        raise DataError(f"{root} holds several data sets: name one of {', '.join(path.name for path in formats)}")
    dataset_format = formats[path]
    samples = dataset_format.read(path, inner_split, classes)
    if not samples:
        raise DataError(f"{path}, in the {dataset_format.name} format, has no images in split {split!r}")
    return samples


def detect_formats(root: Path) -> dict[Path, DatasetFormat]:
    """Return the format of `root`, or else of each subdirectory that holds a data set. Raises `DataError` if none."""
    if root.is_file():
        for dataset_format in DATASET_FORMATS:
            if root.suffix.lower() in dataset_format.file_suffixes and dataset_format.matches_content(root):
                return {root: dataset_format}
        raise DataError(f"{root} is not a COCO, Label Studio, LabelMe, CVAT, data.yaml or CSV file")
    if not root.is_dir():
        raise DataError(f"{root} is not a directory or a label file")
    subdirectories = [path for path in glob_visible(root, "*") if path.is_dir()]
    for is_fallback in (False, True):
        formats = [dataset_format for dataset_format in DATASET_FORMATS if dataset_format.is_fallback == is_fallback]
        if matches := _match_formats([root], formats) or _match_formats(subdirectories, formats):
            return matches
    choices = (f"{dataset_format.name} ({dataset_format.marker_patterns[0]})" for dataset_format in DATASET_FORMATS)
    raise DataError(f"{root} is in no layout that tallyrt knows: {', '.join(choices)}")


def _match_formats(directories: list[Path], formats: list[DatasetFormat]) -> dict[Path, DatasetFormat]:
    """Return the first matching format of each directory that matches any."""
    matches = {}
    for directory in directories:
        for dataset_format in formats:
            if any(map(dataset_format.matches_content, glob_visible(directory, *dataset_format.marker_patterns))):
                matches[directory] = dataset_format
                break
    return matches
