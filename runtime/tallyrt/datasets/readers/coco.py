"""COCO JSON files of boxes."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples, parse_size, read_stored_size
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import find_image, glob_visible
from tallyrt.datasets.label_files import add_path_to_errors, normalize_class_name, parse_number, read_json_object
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.shapes import bound_points, bound_rotated_box
from tallyrt.datasets.splits import SPLIT_DIRECTORY_PATTERNS, select_split_or_whole
from tallyrt.errors import DataError

from .label_studio import find_task_image

LABEL_STUDIO_FILE_NAME = "result.json"
CONTENT_PATTERN = rb"\A(?!(\xef\xbb\xbf)?\s*\[)"  # a top-level list is Label Studio's own format
_FILE_NAMES = ("annotations.json", "_annotations.coco.json")
_UNSPLIT_FILES = (*_FILE_NAMES, "annotations/instances_default.json")
_SPLIT_IN_FILE_NAME = "annotations/instances_*.json"
_SPLIT_IN_DIRECTORY_NAME = tuple(f"{pattern}/{name}" for pattern in SPLIT_DIRECTORY_PATTERNS for name in _FILE_NAMES)
MARKER_PATTERNS = (*_UNSPLIT_FILES, _SPLIT_IN_FILE_NAME, *_SPLIT_IN_DIRECTORY_NAME)


def read_coco(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one split. `root` is a directory, or the JSON file itself."""
    label_file = _find_label_file(root, split)
    base = label_file.parent.parent if label_file.parent.name.lower() == "annotations" else label_file.parent
    split_name = label_file.stem.removeprefix("instances_")
    image_directories = [base / "images" / split_name, base / split_name, base / "images", base]
    images, class_names = read_coco_file(label_file, image_directories)
    validate_classes(root, classes, class_names)
    return build_box_samples(images.values(), classes)


def _find_label_file(root: Path, split: str) -> Path:
    split_files = {path.stem.removeprefix("instances_"): path for path in glob_visible(root, _SPLIT_IN_FILE_NAME)}
    split_files |= {path.parent.name: path for path in glob_visible(root, *_SPLIT_IN_DIRECTORY_NAME)}
    unsplit_file = root if root.is_file() else min(glob_visible(root, *_UNSPLIT_FILES), default=None)
    return select_split_or_whole(root, split_files, unsplit_file or root / LABEL_STUDIO_FILE_NAME, split)


def read_coco_file(
    label_file: Path, image_directories: list[Path], check_sizes: bool = True
) -> tuple[dict[str, BoxLabels], set[str]]:
    """Return the labels by image id, without crowd regions, and the class names.

    With `check_sizes`, the size that the file declares for an image must be its actual size.
    """
    content = read_json_object(label_file)
    class_names: dict[str, str] = {}
    for location, category in iterate_entries(label_file, content, "categories"):
        with add_path_to_errors(location):
            name = normalize_class_name(category["name"])
            if class_names.setdefault(str(category["id"]), name) != name:
                raise ValueError(f"an earlier category has its id, {category['id']!r}")
    info = content.get("info")
    contributor = info.get("contributor") if isinstance(info, dict) else None
    is_label_studio = label_file.name == LABEL_STUDIO_FILE_NAME or contributor == "Label Studio"
    images: dict[str, BoxLabels] = {}
    seen_paths, transposed_paths = set(), set()
    for location, image in iterate_entries(label_file, content, "images"):
        with add_path_to_errors(location):
            path = (find_task_image if is_label_studio else find_image)(image["file_name"], image_directories)
            if str(image["id"]) in images or path in seen_paths:
                raise ValueError(f"an earlier image has its id, {image['id']!r}, or its file, {path.name}")
            labels = images[str(image["id"])] = BoxLabels.from_image(path)
            seen_paths.add(path)
            declared_size = parse_size(image.get("width"), image.get("height")) if check_sizes else labels.size
            if is_label_studio and declared_size != labels.size and declared_size == read_stored_size(path):
                transposed_paths.add(path)
            else:
                labels.validate_size(*declared_size)
    crowds = []
    for location, annotation in iterate_entries(label_file, content, "annotations"):
        with add_path_to_errors(location):
            if _is_crowd_region(annotation):
                crowds.append(annotation)
                continue
            labels, box = resolve_id(images, annotation, "image_id"), _parse_annotation_box(annotation)
            if labels.path in transposed_paths:
                box = _correct_label_studio_box(box, labels, is_polygon=bool(annotation.get("segmentation")))
            labels.add_box(resolve_id(class_names, annotation, "category_id"), box)
    _report_crowd_regions(label_file, crowds, len(content["annotations"]))
    return images, set(class_names.values())


def _is_crowd_region(annotation: Any) -> bool:
    """Return whether `annotation` covers many objects. CVAT, which writes `attributes`, sets `iscrowd` on any mask."""
    if not int(annotation.get("iscrowd") or 0):
        return False
    attributes = annotation.get("attributes")
    if isinstance(attributes, dict) and _is_mask(annotation):
        return str(attributes.get("is_crowd")).lower() in ("true", "1")
    return True


def _is_mask(annotation: Any) -> bool:
    return isinstance(annotation.get("segmentation"), dict)  # run-length encoded


def _report_crowd_regions(label_file: Path, crowds: list[Any], annotation_count: int) -> None:
    """Log the number of `crowds`, or raise `DataError` if they may be single objects.

    COCO has at most one crowd mask for each image and category, in addition to single objects.
    """
    mask_counts = Counter(f"{crowd.get('image_id')}/{crowd.get('category_id')}" for crowd in crowds if _is_mask(crowd))
    if mask_counts and (max(mask_counts.values()) > 1 or mask_counts.total() == annotation_count):
        raise DataError(
            f"{label_file}: {mask_counts.total()} masks have iscrowd=1, but may be single objects: "
            "set iscrowd to 0 to count them, or remove them"
        )
    if crowds:
        logging.getLogger("tallyrt").warning("%s: %d crowd regions are not counted", label_file, len(crowds))


def _parse_annotation_box(annotation: Any) -> list[float]:
    """Return the axis-aligned box of `bbox` after CVAT's rotation, or of the polygons if there is no `bbox`."""
    segmentation, attributes = annotation.get("segmentation"), annotation.get("attributes")
    if not annotation.get("bbox") and segmentation and not _is_mask(annotation):
        return bound_points(point for part in segmentation for point in zip(part[::2], part[1::2], strict=True))
    rotation = attributes.get("rotation") if isinstance(attributes, dict) and not _is_mask(annotation) else 0
    return bound_rotated_box(parse_xywh_box(annotation["bbox"]), parse_number(rotation or 0))


def _correct_label_studio_box(box: list[float], labels: BoxLabels, is_polygon: bool) -> list[float]:
    """Return `box` in upright pixels, for an image whose size Label Studio declared before EXIF rotation.

    Both kinds of shape are drawn on the upright image, but polygons are scaled by the declared size.
    """
    width, height = labels.size
    if is_polygon:
        box = [value * scale for value, scale in zip(box, (width / height, height / width) * 2, strict=True)]
    if box[0] + box[2] > 2 * width or box[1] + box[3] > 2 * height:
        raise ValueError(f"the box is outside {labels.path.name}, which is {width} x {height} after EXIF rotation")
    return box


def iterate_entries(label_file: Path, content: dict[str, Any], key: str) -> Iterator[tuple[str, Any]]:
    """Yield each entry of the list `content[key]`, after its location for error messages."""
    if not isinstance(content.get(key), list):
        raise DataError(f"{label_file} is not COCO: it has no list of {key}")
    return ((f"{label_file}, {key}[{index}]", entry) for index, entry in enumerate(content[key]))


def resolve_id[Value](values_by_id: dict[str, Value], annotation: Any, key: str) -> Value:
    """Return the value whose id is `annotation[key]`, or raise `ValueError`."""
    if str(annotation[key]) not in values_by_id:
        raise ValueError(f"its {key}, {annotation[key]!r}, is not listed")
    return values_by_id[str(annotation[key])]


def parse_xywh_box(box: Any) -> list[float]:
    """Convert [x, y, width, height] to [x1, y1, x2, y2], or raise `ValueError`."""
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f"a box must be [x, y, width, height], got {box!r}")
    x, y, width, height = map(parse_number, box)
    return [x, y, x + width, y + height]
