"""CVAT's own XML format, "CVAT for images"."""

from pathlib import Path
from xml.etree.ElementTree import Element

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import find_image, select_label_file
from tallyrt.datasets.label_files import add_path_to_errors, normalize_class_name, parse_number, read_xml
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.shapes import bound_ellipse, bound_points, bound_rotated_box
from tallyrt.datasets.splits import select_split_or_whole
from tallyrt.errors import DataError

MARKER_PATTERNS = ("annotations.xml", "*.xml")
CONTENT_PATTERN = rb"<annotations[\s>]"
_FRAME_SUFFIXES = (".PNG", ".png", ".jpg")  # the frames of a video task are named without a suffix


def read_cvat(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one subset. `root` is the XML file, or a directory with exactly one."""
    label_file = select_label_file(root, MARKER_PATTERNS, CONTENT_PATTERN)
    document = read_xml(label_file, "annotations")
    if document.find("track") is not None:
        raise DataError(f'{label_file} holds tracks: export it as "CVAT for images", not "CVAT for video"')
    task_subset = document.findtext("meta/task/subset") or document.findtext("meta/job/subset") or "default"
    subsets: dict[str, list[Element]] = {}
    for element in document.findall("image"):
        subsets.setdefault(element.get("subset") or task_subset, []).append(element)
    if len(subsets) == 1 and "default" not in subsets:
        (subsets["all"],) = subsets.values()
    base, images = label_file.parent, []
    for element in select_split_or_whole(label_file, subsets, [], split):
        image_directories = [base / "images" / (element.get("subset") or task_subset), base / "images", base]
        images.append(_read_image_element(label_file, element, image_directories))
    class_names = [element.text or "" for element in document.findall("meta//label/name")]
    class_names += [shape.get("label", "") for shape in document.findall("image/*")]
    validate_classes(label_file, classes, set(map(normalize_class_name, class_names)))
    return build_box_samples(images, classes)


def _read_image_element(label_file: Path, element: Element, image_directories: list[Path]) -> BoxLabels:
    name = element.get("name", "")
    with add_path_to_errors(location := f"{label_file}, image {name!r}"):
        path = find_image(name, image_directories, [name + suffix for suffix in _FRAME_SUFFIXES])
        labels = BoxLabels.from_image(path, element.get("width"), element.get("height"))
    segmented_groups = {shape.get("group_id") for shape in element if shape.tag in ("polygon", "mask")} - {"0"}
    for shape_number, shape in enumerate(element, start=1):
        with add_path_to_errors(f"{location}, shape {shape_number}"):
            class_name, group = normalize_class_name(shape.get("label", "")), shape.get("group_id")
            if shape.tag == "tag" or shape.get("outside") == "1":
                continue
            if shape.tag == "points":
                for point in _split_points(shape):
                    labels.add_point(class_name, point)
            else:
                labels.add_box(class_name, _bound_shape(shape), group if group in segmented_groups else None)
    return labels


def _split_points(shape: Element) -> list[list[str]]:
    return [point.split(",") for point in shape.attrib["points"].split(";")]


def _bound_shape(shape: Element) -> list[float]:
    def parse_attributes(*names: str) -> list[float]:
        return [parse_number(shape.attrib[name]) for name in names]

    rotation = parse_number(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return bound_rotated_box(parse_attributes("xtl", "ytl", "xbr", "ybr"), rotation)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            return bound_ellipse(x, y, radius_x, radius_y, rotation)
        case "polygon" | "polyline":
            return bound_points(_split_points(shape))
        case "mask":
            x, y, width, height = parse_attributes("left", "top", "width", "height")
            return [x, y, x + width, y + height]
        case "skeleton":
            joints = [joint for joint in shape.findall("points") if joint.get("outside") != "1"]
            return bound_points(point for joint in joints for point in _split_points(joint))
        case "cuboid":
            corners = [f"{corner}{face}" for corner in ("tl", "tr", "bl", "br") for face in (1, 2)]
            return bound_points(parse_attributes(f"x{corner}", f"y{corner}") for corner in corners)
    raise ValueError(f"<{shape.tag}> is not a supported shape")
