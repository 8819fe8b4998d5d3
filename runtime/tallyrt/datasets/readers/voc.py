"""Pascal VOC, and LabelImg's XML files beside their images."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples, collect_class_names
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import (
    get_relative_stem,
    glob_visible,
    index_images_by_stem,
    report_orphan_labels,
    require_label_file,
    split_path_parts,
)
from tallyrt.datasets.label_files import add_path_to_errors, normalize_class_name, parse_number, read_text, read_xml
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.shapes import bound_rotated_box
from tallyrt.datasets.splits import SPLIT_DIRECTORY_PATTERNS, is_split_name, select_split_or_whole
from tallyrt.errors import DataError

_SPLIT_LABEL_PATTERNS = tuple(f"{pattern}/*.xml" for pattern in SPLIT_DIRECTORY_PATTERNS)
MARKER_PATTERNS = ("[Aa]nnotations/**/*.xml", "*.xml", *_SPLIT_LABEL_PATTERNS)
CONTENT_PATTERN = rb"(?s)\A(?!.*<annotations[\s>])"  # that root element is CVAT's own format


def read_voc(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one split, which is a list in `ImageSets/Main` or else a subdirectory."""
    split_files = _find_split_files(root)
    split_file = select_split_or_whole(root, split_files, root, split) if split_files else None
    directories = _find_directories(root)
    label_directory, image_directory = (
        directories if split_file else select_split_or_whole(root, _find_split_directories(root), directories, split)
    )
    label_files = {
        get_relative_stem(label_directory, path): path for path in glob_visible(label_directory, "**/*.[Xx][Mm][Ll]")
    }
    image_paths = {
        (subdirectory / stem).as_posix(): path
        for subdirectory in sorted({Path(), *(Path(stem).parent for stem in label_files)})
        for stem, path in index_images_by_stem(image_directory / subdirectory).items()
    }
    report_orphan_labels(path for stem, path in label_files.items() if stem not in image_paths)
    if split_file:
        stems = _read_listed_stems(split_file, image_paths.keys() | label_files.keys(), image_directory)
        image_paths = {stem: image_paths[stem] for stem in stems if stem in image_paths}
    unlabeled_stems = image_paths.keys() - label_files.keys()
    if unlabeled_stems and not _is_label_studio_export(
        label_files[stem] for stem in image_paths if stem in label_files
    ):
        require_label_file(label_directory / f"{min(unlabeled_stems)}.xml", image_paths[min(unlabeled_stems)].name)
    images = [
        _read_label_file(label_files[stem], path) if stem in label_files else BoxLabels.from_image(path)
        for stem, path in image_paths.items()
    ]
    class_names = collect_class_names(images)
    if not class_names.issuperset(classes or ()):  # VOC declares no classes, and another split may have this one
        for label_file in glob_visible(root, *MARKER_PATTERNS):
            class_names.update(map(_get_class_name, read_xml(label_file, "annotation").findall("object")))
    validate_classes(root, classes, class_names)
    return build_box_samples(images, classes)


def _find_directories(base: Path) -> tuple[Path, Path]:
    """Return the label directory and the image directory in `base`. Each defaults to `base` itself."""
    label_directory = min(glob_visible(base, "[Aa]nnotations"), default=base)
    return label_directory, min(glob_visible(base, "JPEGImages", "[Ii]mages"), default=base)


def _find_split_directories(root: Path) -> dict[str, tuple[Path, Path]]:
    """Return the label directory and the image directory of each split that is a directory."""
    _, image_root = _find_directories(root)
    splits = {
        path.name: (path, image_root / path.name)
        for path in glob_visible(root, "[Aa]nnotations/*/")
        if is_split_name(path.name)
    }
    directories = {path.parent for path in glob_visible(root, *_SPLIT_LABEL_PATTERNS)}
    return splits | {directory.name: _find_directories(directory) for directory in directories}


def _find_split_files(root: Path) -> dict[str, Path]:
    """Return the image lists by split name. A per-class list, such as `cat_train.txt` beside `train.txt`, is none."""
    files = {path.stem: path for path in glob_visible(root / "ImageSets" / "Main", "*.txt")}
    return {name: path for name, path in files.items() if name.rpartition("_")[2] not in files.keys() - {name}}


def _read_listed_stems(split_file: Path, known_stems: set[str], image_directory: Path) -> list[str]:
    """Return the stem that each line names. A line may add leading directories and a suffix."""
    stems = []
    for line_number, line in enumerate(read_text(split_file).splitlines(), start=1):
        if name := line.strip().strip('"'):
            parts = split_path_parts(name)
            tails = ["/".join(parts[start:]) for start in range(len(parts))]
            matches = [stem for tail in tails for stem in (tail, tail.rpartition(".")[0]) if stem in known_stems]
            if not matches:
                raise DataError(f"{split_file}, line {line_number}: {image_directory} has no image {name!r}")
            stems.append(matches[0])
    return stems


def _is_label_studio_export(label_files: Iterable[Path]) -> bool:
    """Return whether Label Studio wrote the first of `label_files`. It writes none for an image without objects."""
    first_file = next(iter(label_files), None)
    return first_file is not None and read_xml(first_file, "annotation").findtext("owner/name") == "Label Studio"


def _get_class_name(element: ElementTree.Element) -> str:
    return normalize_class_name(element.findtext("name", ""))


def _read_label_file(label_file: Path, image_path: Path) -> BoxLabels:
    annotation = read_xml(label_file, "annotation")
    with add_path_to_errors(str(label_file)):
        labels = BoxLabels.from_image(image_path, annotation.findtext("size/width"), annotation.findtext("size/height"))
    for object_number, element in enumerate(annotation.findall("object"), start=1):
        with add_path_to_errors(f"{label_file}, object {object_number}"):
            bounds = {child.tag: child.text for child in element.findall("bndbox/*")}
            box = [parse_number(bounds[tag]) for tag in ("xmin", "ymin", "xmax", "ymax")]
            rotation = element.findtext("attributes/attribute[name='rotation']/value")  # written by CVAT
            labels.add_box(_get_class_name(element), bound_rotated_box(box, parse_number(rotation or 0)))
    return labels
