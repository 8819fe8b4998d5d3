"""A CSV file with one point per row."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tallyrt.datasets.classes import ClassFilter, select_classes, validate_classes
from tallyrt.datasets.directories import find_image, select_label_file
from tallyrt.datasets.label_files import add_path_to_errors, normalize_class_name, parse_number, read_text
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.splits import select_split_or_whole
from tallyrt.errors import DataError, format_exception_message

MARKER_PATTERNS = ("*.[Cc][Ss][Vv]",)
_REQUIRED_COLUMNS = ("image", "x", "y")
_COLUMNS = (*_REQUIRED_COLUMNS, "class", "split")
_COLUMN_ALIASES = {
    "image": ("image_path", "image_name", "file_name", "filename"),
    "class": ("label", "class_name", "category"),
    "split": ("subset",),
}

type _PointsByClass = dict[str, list[list[float]]]


def read_csv_points(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one split. `root` is the CSV file, or a directory with exactly one."""
    csv_file = select_label_file(root, MARKER_PATTERNS)
    splits, first_locations = _group_points(csv_file)
    class_names = {name for images in splits.values() for labels in images.values() for name in labels}
    validate_classes(csv_file, classes, class_names)
    image_directories = [csv_file.parent, csv_file.parent / "images"]
    paths = {}
    for image_name in first_locations:
        with suppress(ValueError):  # only the selected split's images must exist
            paths[image_name] = find_image(image_name, image_directories)
    _reject_divided_images(splits, paths, first_locations)
    unsplit_images = splits.pop("", {})
    labels_by_path: dict[Path, _PointsByClass] = {}
    for image_name, labels in select_split_or_whole(csv_file, splits, unsplit_images, split).items():
        with add_path_to_errors(first_locations[image_name]):
            path = paths.get(image_name) or find_image(image_name, image_directories)
        merged_labels = labels_by_path.setdefault(path, {})  # two image names may resolve to one file
        for class_name, points in labels.items():
            merged_labels.setdefault(class_name, []).extend(points)
    return [
        LabeledImage(path, np.reshape(points, (-1, 2)), category=class_name)
        for path, labels in labels_by_path.items()
        for class_name, points in select_classes(labels, classes)
    ]


def _reject_divided_images(
    splits: dict[str, dict[str, _PointsByClass]], paths: dict[str, Path], first_locations: dict[str, str]
) -> None:
    """Raise `DataError` if an image has different points in two splits, because each would lack some objects."""
    first_entries: dict[Path | str, tuple[str, _PointsByClass]] = {}
    for split, images in splits.items():
        for name, labels in images.items():
            first_split, first_labels = first_entries.setdefault(paths.get(name, name), (split, labels))
            if first_split != split and first_labels != labels:
                raise DataError(
                    f"{first_locations[name]}: {name} has rows in the splits {first_split!r} and {split!r}: "
                    "all rows of an image must have one split"
                )


def _group_points(csv_file: Path) -> tuple[dict[str, dict[str, _PointsByClass]], dict[str, str]]:
    """Return the points by split, image name and class, and the location of each image name's first row."""
    splits: dict[str, dict[str, _PointsByClass]] = {}
    first_locations: dict[str, str] = {}
    for location, row, delimiter in _iterate_rows(csv_file):
        with add_path_to_errors(location):
            has_point = bool(row["x"] or row["y"])
            for column in row if has_point else ("image", "split"):
                if row.get(column) == "":
                    raise ValueError(f"its {column} is empty")
            first_locations.setdefault(row["image"], location)
            labels = splits.setdefault(row.get("split", "").lower(), {}).setdefault(row["image"], {})
            if has_point:
                point = [_parse_coordinate(row[axis], delimiter) for axis in "xy"]
                labels.setdefault(normalize_class_name(row.get("class", "")), []).append(point)
    return splits, first_locations


def _parse_coordinate(text: str, delimiter: str) -> float:
    if delimiter != ";" and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise ValueError(
            f"the comma in {text!r} may be a decimal or a thousands separator: use a decimal point, or no separator"
        )
    return parse_number(text)


def _find_header(csv_file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index of the header line, its delimiter and its column names. A title may precede it."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            columns = [cell.strip().lower() for cell in cells]
            for column, aliases in _COLUMN_ALIASES.items():
                alias = next((name for name in (column, *aliases) if name in columns), None)
                columns = [column if name == alias else name for name in columns]
            if set(columns).issuperset(_REQUIRED_COLUMNS):
                if duplicates := [column for column in _COLUMNS if columns.count(column) > 1]:
                    raise DataError(f"{csv_file}, line {index + 1}: two columns are named {duplicates[0]}")
                return index, delimiter, columns
    raise DataError(f"{csv_file} has no header with the columns image, x and y")


def _iterate_rows(csv_file: Path) -> Iterator[tuple[str, dict[str, str], str]]:
    """Yield each non-empty row's location for error messages, its cells in `_COLUMNS`, and the delimiter."""
    lines, line_number = read_text(csv_file).splitlines(keepends=True), 1
    try:
        header_index, delimiter, columns = _find_header(csv_file, lines)
        reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
        line_number = first_line_number = header_index + 2
        for cells in reader:
            location = f"{csv_file}, line {line_number}"
            line_number = first_line_number + reader.line_num  # the next row's: a quoted cell may span lines
            cells = [cell.strip() for cell in cells] + [""] * (len(columns) - len(cells))
            if any(cells[len(columns) :]):
                raise DataError(f"{location}: it has {len(cells)} cells, but the header has {len(columns)}")
            if any(cells):
                row = {column: cell for column, cell in zip(columns, cells, strict=False) if column in _COLUMNS}
                yield location, row, delimiter
    except csv.Error as error:
        raise DataError(f"{csv_file}, line {line_number}: {format_exception_message(error)}") from error
