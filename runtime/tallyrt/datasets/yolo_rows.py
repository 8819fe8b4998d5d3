"""Parses the rows of YOLO label files. A row is a class index and then a box, a polygon, or a box with keypoints."""

from dataclasses import dataclass
from pathlib import Path

from tallyrt.errors import DataError

from .box_labels import BoxLabels
from .label_files import add_path_to_errors, parse_number, read_text
from .shapes import bound_points

_MAX_OVERHANG = 0.5  # of the image: a box may cross its edge, but larger coordinates must be pixels
_TOLERANCE = 0.01  # of the image


@dataclass(frozen=True)
class RowSchema:
    """What a data set's configuration declares about its rows."""

    class_names: dict[int, str]
    """Names by index. If it is empty, the index is the name."""
    keypoint_value_count: int | None = None
    """The number of values that follow the box in a pose data set."""
    has_polygons: bool = False
    """Whether rows of more than four values are declared to be polygons."""
    allows_track_ids: bool = False
    """Whether a row may end with an integer track id."""


@dataclass(frozen=True)
class _Row:
    labels: BoxLabels
    location: str
    class_name: str
    values: list[float]


def add_yolo_boxes(label_files: list[tuple[BoxLabels, Path]], schema: RowSchema) -> None:
    """Add the objects of each label file to the labels that it is paired with.

    The files are parsed together, because one row does not always show whether it is a polygon.
    """
    rows = [row for labels, label_file in label_files for row in _read_rows(labels, label_file, schema)]
    long_rows = [row for row in rows if len(row.values) > 4]
    has_keypoints = schema.keypoint_value_count is not None or _has_visibility_flags(long_rows)
    for row in rows:
        with add_path_to_errors(row.location):
            box = _compute_normalized_box(row.values[:4] if has_keypoints else row.values)
            box = [value * side for value, side in zip(box, row.labels.size * 2, strict=True)]
            row.labels.add_box(row.class_name, box)
    if not (has_keypoints or schema.has_polygons):
        _reject_boxes_with_extra_columns(long_rows)


def _read_rows(labels: BoxLabels, label_file: Path, schema: RowSchema) -> list[_Row]:
    rows = []
    for line_number, line in enumerate(read_text(label_file).splitlines(), start=1):
        if fields := line.split():
            with add_path_to_errors(location := f"{label_file}, line {line_number}"):
                values = _parse_values(fields[1:], schema)
                rows.append(_Row(labels, location, _parse_class(fields[0], schema.class_names), values))
    return rows


def _parse_values(fields: list[str], schema: RowSchema) -> list[float]:
    """Return the numbers that follow the class index, without a track id."""
    keypoint_value_count = schema.keypoint_value_count
    has_extra_field = len(fields) % 2 if keypoint_value_count is None else len(fields) == 5 + keypoint_value_count
    if schema.allows_track_ids and has_extra_field and fields[-1].isdecimal():
        fields = fields[:-1]
    if keypoint_value_count is not None and len(fields) not in (4, 4 + keypoint_value_count):
        raise ValueError(f"kpt_shape requires {4 + keypoint_value_count} values after the class, got {len(fields)}")
    if len(fields) < 4:
        raise ValueError(f"expected a class index and at least 4 space-separated values, got {len(fields)}")
    return [parse_number(field) for field in fields]


def _parse_class(field: str, class_names: dict[int, str]) -> str:
    index = parse_number(field)
    if not index.is_integer() or index < 0 or (class_names and int(index) not in class_names):
        expected = f"one of the {len(class_names)} classes" if class_names else "a class"
        raise ValueError(f"{field} is not the index of {expected}")
    return class_names.get(int(index), str(int(index)))


def _has_visibility_flags(rows: list[_Row]) -> bool:
    """Return whether every box is followed by (x, y, visibility) triples. No polygon has the value 2 (visible)."""
    flags = {flag for row in rows for flag in row.values[6::3]}
    return 2 in flags and flags <= {0, 1, 2} and all(len(row.values) % 3 == 1 for row in rows)


def _compute_normalized_box(values: list[float]) -> list[float]:
    """Return (x1, y1, x2, y2) as fractions of the image, from a center and a size or from a polygon's vertices."""
    if len(values) % 2:
        raise ValueError("expected a class index, then x y width height or the x y pairs of a polygon, space-separated")
    for value in values:
        if not -_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG:
            raise ValueError(f"coordinates must be fractions of the image's width and height, from 0 to 1, got {value}")
    if len(values) > 4:
        return bound_points(zip(values[::2], values[1::2], strict=True))
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _reject_boxes_with_extra_columns(rows: list[_Row]) -> None:
    """Raise `DataError` if `rows` have one length, and most of them are more plausible as boxes than as polygons."""
    if len({len(row.values) for row in rows}) != 1:
        return
    box_rows = [row for row in rows if _is_plausible_box(row.values)]
    if 2 * len(box_rows) > len(rows):
        raise DataError(
            f"{box_rows[0].location}: the row may be a polygon, or a box with {len(rows[0].values) - 4} extra columns: "
            "in data.yaml, set `task: segment` for polygons or `kpt_shape` for keypoints, or remove the extra columns"
        )


def _is_plausible_box(values: list[float]) -> bool:
    """Return whether the first four values are a box inside the image that is smaller than the polygon's bounds.

    Misread as a polygon, a box has the vertex (width, height), which is usually far from the object.
    """
    if len(values) == 8 and all(abs(sum(values[i::4]) - sum(values[i + 2 :: 4])) < _TOLERANCE for i in (0, 1)):
        return False  # an oriented box: its diagonals share their midpoint
    x1, y1, x2, y2 = _compute_normalized_box(values)
    is_inside = all(-_TOLERANCE <= value <= 1 + _TOLERANCE for value in _compute_normalized_box(values[:4]))
    return is_inside and values[2] * values[3] < (x2 - x1) * (y2 - y1)
