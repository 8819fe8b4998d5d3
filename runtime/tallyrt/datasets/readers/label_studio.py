"""Label Studio's own JSON and JSON-MIN formats: a list of tasks, with coordinates in percent of the upright image."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import (
    find_image,
    is_image_name,
    report_unlabeled_images,
    select_label_file,
    split_path_parts,
)
from tallyrt.datasets.label_files import add_path_to_errors, normalize_class_name, parse_number, read_json
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.shapes import bound_ellipse, bound_points, bound_rotated_box
from tallyrt.datasets.splits import select_split_or_whole

MARKER_PATTERNS = ("*.json",)
CONTENT_PATTERN = rb'(?s)\A(\xef\xbb\xbf)?\s*\[\s*\{.*?"(annotations|annotation_id|original_width)"'
_GEOMETRY_KEYS = {"x", "points", "rle", "vertices", "imageDataURL"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")

type _Region = dict[str, Any]


def read_label_studio(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read the tasks whose data has `split`, if any has one. `root` is the JSON file, or a directory with one."""
    label_file = select_label_file(root, MARKER_PATTERNS, CONTENT_PATTERN)
    splits: dict[str, list[tuple[str, str, list[_Region]]]] = {}
    class_names: set[str] = set()
    unlabeled_names = []
    for index, task in enumerate(read_json(label_file)):
        with add_path_to_errors(location := f"{label_file}, tasks[{index}]"):
            data = task.get("data", task)
            url, regions = _get_image_url(data), _get_regions(task)
            if regions is None:
                unlabeled_names.append(url)
                continue
            splits.setdefault(str(data.get("split") or "default"), []).append((location, url, regions))
            class_names.update(map(_get_class_name, regions))
    report_unlabeled_images(label_file, unlabeled_names)
    validate_classes(label_file, classes, class_names)
    images = []
    for location, url, regions in select_split_or_whole(label_file, splits, [], split):
        with add_path_to_errors(location):
            labels = BoxLabels.from_image(find_task_image(url, [label_file.parent / "images", label_file.parent]))
            for region in regions:
                _add_region(labels, region)
        images.append(labels)
    return build_box_samples(images, classes)


def find_task_image(url: str, directories: list[Path]) -> Path:
    """Return the local copy of a task's image, or raise `ValueError`. It may lack the prefix that an upload gets."""
    parts = split_path_parts(_get_url_path(url))
    tails = ["/".join(parts[start:]) for start in range(len(parts)) if parts[start]]
    original_name = _UPLOAD_PREFIX.sub("", parts[-1])
    return find_image(url, directories, [*tails, original_name])


def _get_url_path(url: str) -> str:
    """Return the decoded path of `url`. Local storage has it in the query parameter `d`."""
    return unquote(url.partition("?d=")[2] or url.partition("?")[0])


def _get_image_url(data: dict[str, Any]) -> str:
    urls = [value for value in data.values() if isinstance(value, str) and is_image_name(Path(_get_url_path(value)))]
    if isinstance(data.get("image"), str):
        return str(data["image"])
    if len(urls) != 1:
        raise ValueError(f"its data must name one image, got {len(urls)}")
    return urls[0]


def _get_regions(task: dict[str, Any]) -> list[_Region] | None:
    """Return the regions of the task's annotation, or None if it has no submitted annotation."""
    if "data" not in task:  # JSON-MIN: a list of regions for each control
        items = [(key, item) for key, value in task.items() if isinstance(value, list) for item in value]
        return [{"from_name": key, **item} for key, item in items if isinstance(item, dict) and _has_geometry(item)]
    annotations = [annotation for annotation in task.get("annotations", []) if not annotation.get("was_cancelled")]
    annotations = [annotation for annotation in annotations if annotation.get("ground_truth")] or annotations
    if len(annotations) > 1:
        raise ValueError(f"it has {len(annotations)} annotations: keep one, or set `ground_truth` on one")
    if not annotations:
        return None
    regions_by_id: dict[Any, list[_Region]] = {}
    for index, result in enumerate(annotations[0]["result"]):
        value = result.get("value", {})
        if _has_geometry(value) or result.get("type", "").endswith("labels"):
            # A region has one result for each control, such as its rectangle and its label, all with one id.
            # Imported annotations may also repeat an id for different regions.
            regions = regions_by_id.setdefault(result.get("id") or (index,), [])
            if not regions or _differs_in_geometry(regions[-1], value):
                regions.append({})
            regions[-1].update(result | value | regions[-1])
    return [region for regions in regions_by_id.values() for region in regions]


def _has_geometry(value: _Region) -> bool:
    return bool(value.keys() & _GEOMETRY_KEYS)


def _differs_in_geometry(region: _Region, value: _Region) -> bool:
    keys = (_GEOMETRY_KEYS | {"y", "width", "height", "radiusX", "radiusY"}) & region.keys() & value.keys()
    return any(region[key] != value[key] for key in keys)


def _get_class_name(region: _Region) -> str:
    """Return the region's first label, or the name of its control if it has none."""
    names = [name for key, value in region.items() if key.endswith("labels") for name in value]
    return normalize_class_name(names[0] if names else region.get("from_name", ""))


def _add_region(labels: BoxLabels, region: _Region) -> None:
    labels.validate_size(region.get("original_width"), region.get("original_height"))

    def convert_to_pixels(x: Any, y: Any) -> list[float]:
        return [parse_number(x) * labels.size[0] / 100, parse_number(y) * labels.size[1] / 100]

    class_name, rotation = _get_class_name(region), parse_number(region.get("rotation") or 0)
    if "points" in region:
        labels.add_box(class_name, bound_points(convert_to_pixels(*point) for point in region["points"]))
        return
    if "x" not in region:
        raise ValueError(f"a region of type {region.get('type')!r} is not a rectangle, polygon, ellipse or keypoint")
    x, y = convert_to_pixels(region["x"], region["y"])
    if "radiusX" in region:
        radius_x, radius_y = convert_to_pixels(region["radiusX"], region["radiusY"])
        labels.add_box(class_name, bound_ellipse(x, y, radius_x, radius_y, rotation))
    elif "height" in region or "rectanglelabels" in region:
        width, height = convert_to_pixels(region["width"], region["height"])
        labels.add_box(class_name, bound_rotated_box([x, y, x + width, y + height], rotation, pivot=(x, y)))
    elif not region.get("parentID"):  # a keypoint with a parent is a part of that object
        labels.add_point(class_name, (x, y))
