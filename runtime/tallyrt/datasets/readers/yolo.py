"""YOLO data sets, in the layouts of Ultralytics and Darknet: their configuration, class names and splits."""

import math
from pathlib import Path
from typing import Any

from tallyrt.datasets.box_labels import BoxLabels, build_box_samples, collect_class_names
from tallyrt.datasets.classes import ClassFilter, validate_classes
from tallyrt.datasets.directories import glob_visible, list_images
from tallyrt.datasets.label_files import (
    add_path_to_errors,
    match_file_start,
    normalize_class_name,
    read_json_object,
    read_text,
)
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.splits import SPLIT_DIRECTORY_PATTERNS, is_split_name, select_split_or_whole, shorten_split_name
from tallyrt.datasets.yolo_paths import YoloPathResolver
from tallyrt.datasets.yolo_rows import RowSchema, add_yolo_boxes
from tallyrt.errors import DataError, format_exception_message

_CONFIG_FILE_NAMES = ("data.yaml", "data.yml", "dataset.yaml", "obj.data")
_CLASS_FILE_NAMES = ("classes.txt", "obj.names", "_darknet.labels")
_YAML_NULLS = ("", "~", "null", "None")
CONFIG_PATTERNS = ("*.yaml", "*.yml")
CONFIG_CONTENT = rb"""(?m)(^|\xef\xbb\xbf|[{,])\s{0,8}["']?(names|nc)["']? *:"""
MARKER_PATTERNS = (
    *_CONFIG_FILE_NAMES,
    *_CLASS_FILE_NAMES,
    "labels/*.txt",
    "labels/*/*.txt",
    *(f"{pattern}/{name}" for pattern in SPLIT_DIRECTORY_PATTERNS for name in ("labels", "_darknet.labels")),
)


def read_yolo(root: Path, split: str, classes: ClassFilter) -> list[LabeledImage]:
    """Read one split. `root` is a directory or a configuration file. An image without a label file has no objects."""
    config_file, root = (root, root.parent) if root.is_file() else (_find_config_file(root), root)
    config = _read_config(config_file) if config_file else {}
    with add_path_to_errors(str(config_file or root)):
        entries = _select_split_entries(root, config, split)
        pairs = YoloPathResolver(root, config.get("path", "")).pair_files(entries)
    label_directories = dict.fromkeys(path.parent for path in pairs.values() if path)
    with add_path_to_errors(f"{config_file or root} has invalid `names` or `kpt_shape`"):
        schema = RowSchema(
            _read_class_names(config, [root, *label_directories, root / "labels"]),
            keypoint_value_count=math.prod(map(int, config["kpt_shape"])) if "kpt_shape" in config else None,
            has_polygons=config.get("task") in ("segment", "obb"),
            allows_track_ids=config.get("path") == ".",  # as CVAT writes it; elsewhere that column may be an angle
        )
    images = {path: BoxLabels.from_image(path) for path in pairs}
    add_yolo_boxes([(images[path], label_file) for path, label_file in pairs.items() if label_file], schema)
    validate_classes(root, classes, set(schema.class_names.values()) or collect_class_names(images.values()))
    return build_box_samples(images.values(), classes)


def _find_config_file(root: Path) -> Path | None:
    if standard_files := glob_visible(root, *_CONFIG_FILE_NAMES):
        return standard_files[0]
    files = [path for path in glob_visible(root, *CONFIG_PATTERNS) if match_file_start(path, CONFIG_CONTENT)]
    if len(files) > 1:
        raise DataError(f"{root} holds several configurations: name one of {', '.join(path.name for path in files)}")
    return min(files, default=None)


def _read_config(config_file: Path) -> dict[str, Any]:
    """Return the non-empty values of a YAML file, or of Darknet's `key = value` file."""
    text = read_text(config_file)
    if config_file.suffix == ".data":
        lines = (line.partition("=") for line in text.splitlines() if not line.startswith("#"))
        config = {key.strip(): value.strip() for key, _, value in lines}
    else:
        import yaml  # from the `eval` extra

        try:
            config = yaml.load(text, yaml.BaseLoader)  # builds no objects, and keeps a class "no" as text
        except yaml.YAMLError as error:
            raise DataError(f"{config_file} is not valid YAML: {format_exception_message(error)}") from error
    if not isinstance(config, dict) or not config.keys() & {"names", "nc", "classes", "train", "task", "kpt_shape"}:
        raise DataError(f"{config_file} must have `names`, as a list or by class index")
    return {key: value for key, value in config.items() if value and value not in _YAML_NULLS}


def _select_split_entries(root: Path, config: dict[str, Any], split: str) -> list[str]:
    """Return the split's directories and image lists. A declared split overrides a directory of the same name."""
    directory_splits = _find_split_directories(root)
    declared_splits = {
        key: value if isinstance(value, list) else [value]
        for key, value in config.items()
        if is_split_name(key) or (key not in ("names", "download") and str(value).endswith(".txt"))
    }
    splits = directory_splits | declared_splits or _find_split_lists(root)
    whole = [str(root / "images" if (root / "images").is_dir() else root)]
    if splits and not directory_splits and list_images(Path(whole[0])):
        splits.setdefault("all", whole)
    elif len(splits) == 1:
        splits.setdefault("all", *splits.values())
    if len(val_keys := [key for key in declared_splits if shorten_split_name(key) == "val"]) == 1:
        splits["val"] = declared_splits[val_keys[0]]
    return select_split_or_whole(root, splits, whole, split)


def _find_split_directories(root: Path) -> dict[str, list[str]]:
    """Return the image directories by split name."""
    directories = [
        (path.name.removeprefix("obj_").removesuffix("_data"), path) for path in glob_visible(root, "obj_*_data/")
    ]
    directories += [
        (path.name, path) for path in glob_visible(root, "*/") if is_split_name(path.name) and list_images(path)
    ]
    for pattern in SPLIT_DIRECTORY_PATTERNS:
        directories += [(path.parent.name, path) for path in glob_visible(root, f"{pattern}/images")]
    has_unsplit_images = bool(list_images(root / "images"))
    directories += [
        (path.name, path)
        for path in glob_visible(root, "images/*/")
        if is_split_name(path.name) or not has_unsplit_images
    ]
    return {name: [str(path)] for name, path in directories}


def _find_split_lists(root: Path) -> dict[str, list[str]]:
    """Return the undeclared image lists, such as `val.txt` or Ultralytics' `autosplit_val.txt`, by split name."""
    image_stems = {path.stem for path in list_images(root)}
    files = {path.stem.removeprefix("autosplit_"): path for path in glob_visible(root, "*.txt")}
    return {name: [str(path)] for name, path in files.items() if is_split_name(name) and name not in image_stems}


def _read_class_names(config: dict[str, Any], directories: list[Path]) -> dict[int, str]:
    """Return the names by index, from `config` or else from the first class file in `directories`, or {}."""
    names = config.get("names", "")
    if not isinstance(names, str):
        indexed_names = enumerate(names) if isinstance(names, list) else names.items()
        # `strip` rejects a nested list or mapping.
        return {int(index): normalize_class_name(name.strip()) for index, name in indexed_names}
    file_names = [Path(names).name] if names else _CLASS_FILE_NAMES
    for path in (directory / name for directory in directories for name in file_names):
        if path.is_file():
            class_names = list(filter(None, map(normalize_class_name, read_text(path).splitlines())))
            return dict(zip(_read_class_indices(path, len(class_names)), class_names, strict=True))
    if names:
        raise ValueError(f"{names!r} is not a list, a mapping or a file in {directories[0]}")
    return {}


def _read_class_indices(class_file: Path, class_count: int) -> list[int]:
    """Return the index of each line of `class_file`. Label Studio's `notes.json` may assign other indices."""
    notes_file = class_file.with_name("notes.json")
    categories = read_json_object(notes_file).get("categories", []) if notes_file.is_file() else []
    return [int(category["id"]) for category in categories] if len(categories) == class_count else [*range(class_count)]
