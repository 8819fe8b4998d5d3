"""LabelMe: one JSON file of shapes for each image."""

import math
from functools import cache
from pathlib import Path
from typing import Any

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples, collect_class_names
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import (
    find_image,
    glob_visible,
    index_images_by_stem,
    report_orphan_labels,
    report_unlabeled_images,
)
from tallyrt.datasets.label_files import (
    add_path_to_errors,
    match_file_start,
    normalize_class_name,
    parse_number,
    read_json_object,
)
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.shapes import bound_ellipse, bound_points
from tallyrt.datasets.splits import SPLIT_DIRECTORY_PATTERNS, select_split_or_whole

_LABEL_PATTERN = "**/*.[Jj][Ss][Oo][Nn]"
MARKER_PATTERNS = ("*.json", *(f"{pattern}/{_LABEL_PATTERN}" for pattern in SPLIT_DIRECTORY_PATTERNS))
CONTENT_PATTERN = rb'"(shapes|imageData)"\s*:'
_SEGMENT_TYPES = ("polygon", "mask")
_BOUNDED_TYPES = (*_SEGMENT_TYPES, "rectangle", "oriented_rectangle", "rotation", "line", "linestrip")


def read_labelme(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one split, which is a subdirectory. `root` may also be one JSON file."""
    all_files = [root] if root.is_file() else _list_label_files(root)
    splits = {path.name: _list_label_files(path) for path in glob_visible(root, *SPLIT_DIRECTORY_PATTERNS)}
    label_files = select_split_or_whole(
        root, {name: files for name, files in splits.items() if files}, all_files, split
    )
    images = _read_label_files(label_files)
    if root.is_dir():
        labeled_paths = {image.path for image in images}
        directories = sorted({path.parent for path in labeled_paths})
        paths = [path for directory in directories for path in index_images_by_stem(directory).values()]
        report_unlabeled_images(root, [path.name for path in paths if path not in labeled_paths])
    class_names = collect_class_names(images)
    if not class_names.issuperset(classes or ()):  # LabelMe declares no classes, and another split may have this one
        class_names |= collect_class_names(_read_label_files(sorted(set(all_files) - set(label_files))))
    validate_classes(root, classes, class_names)
    return build_box_samples(images, classes)


def _list_label_files(directory: Path) -> list[Path]:
    """Return the JSON files that have LabelMe's keys or an image of the same stem, so that a damaged one is read."""
    index_images = cache(index_images_by_stem)
    return [
        path
        for path in glob_visible(directory, _LABEL_PATTERN)
        if path.stem in index_images(path.parent) or match_file_start(path, CONTENT_PATTERN)
    ]


def _read_label_files(label_files: list[Path]) -> list[BoxLabels]:
    images, index_images = [], cache(index_images_by_stem)
    for label_file in label_files:
        content = read_json_object(label_file)
        # The stem takes precedence, because `imagePath` is stale after both files are renamed.
        if path := index_images(label_file.parent).get(label_file.stem) or _find_declared_image(label_file, content):
            images.append(_parse_shapes(label_file, content, path))
        else:
            report_orphan_labels([label_file])
    return images


def _find_declared_image(label_file: Path, content: dict[str, Any]) -> Path | None:
    directory = label_file.parent
    try:
        path = find_image(str(content.get("imagePath")), [directory, directory / "images", directory.parent / "images"])
    except ValueError:
        return None
    return path.parent.resolve() / path.name


def _parse_shapes(label_file: Path, content: dict[str, Any], image_path: Path) -> BoxLabels:
    with add_path_to_errors(str(label_file)):
        labels = BoxLabels.from_image(image_path, content.get("imageWidth"), content.get("imageHeight"))
        shapes = [(shape, shape.get("shape_type") or "polygon") for shape in content["shapes"]]
        segmented_groups = {shape.get("group_id") for shape, shape_type in shapes if shape_type in _SEGMENT_TYPES}
    for index, (shape, shape_type) in enumerate(shapes):
        with add_path_to_errors(f"{label_file}, shapes[{index}]"):
            class_name, group = normalize_class_name(shape["label"]), shape.get("group_id")
            if shape_type in ("point", "points"):
                for point in shape["points"]:
                    labels.add_point(class_name, point)
            else:
                box = _bound_shape(shape_type, shape["points"])
                labels.add_box(class_name, box, group if group in segmented_groups else None)
    return labels


def _bound_shape(shape_type: str, points: Any) -> list[float]:
    if shape_type == "circle":
        (x, y), edge = ([parse_number(value) for value in point] for point in points)
        radius = math.dist((x, y), edge)
        return bound_ellipse(x, y, radius, radius)
    if shape_type not in _BOUNDED_TYPES:
        raise ValueError(f"{shape_type!r} is not a supported shape_type")
    return bound_points(points)
