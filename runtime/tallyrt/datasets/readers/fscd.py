"""FSCD147 and FSCD-LVIS: one class per image, with given exemplars, and a COCO file of every object's box."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tallyrt.core.boxes import Boxes
from tallyrt.datasets.box_labels import EXEMPLAR_COUNT, build_box_samples
from tallyrt.datasets.classes import merge_classes
from tallyrt.datasets.directories import glob_visible, require_file
from tallyrt.datasets.label_files import add_path_to_errors, read_json_object
from tallyrt.datasets.labeled_image import LabeledImage
from tallyrt.datasets.splits import select_split
from tallyrt.errors import DataError

from .coco import iterate_entries, parse_xywh_box, read_coco_file, resolve_id
from .fsc147 import IMAGE_DIRECTORY_NAME, read_fsc147

LVIS_MARKER_PATTERNS = ("annotations/*count_*.json",)


def read_fscd147(root: Path, split: str) -> list[LabeledImage]:
    """Read one split of FSC147, with boxes instead of its points if the split has a COCO file."""
    samples = read_fsc147(root, split)
    box_file = min(glob_visible(root, f"instances_{split}.json", f"annotations/instances_{split}.json"), default=None)
    if box_file is None:
        return samples
    box_samples = {sample.path: sample for sample in _read_box_file(box_file, [root / IMAGE_DIRECTORY_NAME]).values()}
    if missing_names := [sample.path.name for sample in samples if sample.path not in box_samples]:
        raise DataError(f"{box_file} lacks {missing_names[0]}, which is in split {split!r}")
    return [_replace_exemplars(box_samples[sample.path], sample.exemplars, sample.category) for sample in samples]


def read_fscd_lvis(root: Path, split: str) -> list[LabeledImage]:
    """Read one split: exemplars from `count_SPLIT.json`, and boxes from `instances_SPLIT.json`."""
    exemplar_files = {path.stem.replace("count_", ""): path for path in glob_visible(root, *LVIS_MARKER_PATTERNS)}
    exemplar_file = select_split(root, exemplar_files, split)
    box_file = exemplar_file.with_name(exemplar_file.name.replace("count_", "instances_"))
    require_file(box_file, "it must hold the boxes")
    box_samples = _read_box_file(box_file, [root / "images" / "all_images", root / "images"])
    samples = {}
    for location, annotation in iterate_entries(exemplar_file, read_json_object(exemplar_file), "annotations"):
        with add_path_to_errors(location):
            sample = resolve_id(box_samples, annotation, "image_id")
            exemplars = np.reshape([parse_xywh_box(box) for box in annotation["boxes"]], (-1, 4))
            samples[sample.path] = _replace_exemplars(sample, exemplars, sample.category)
    if missing_names := [sample.path.name for sample in box_samples.values() if sample.path not in samples]:
        raise DataError(f"{exemplar_file} has no exemplars for {missing_names[0]}")
    return list(samples.values())


def _read_box_file(box_file: Path, image_directories: list[Path]) -> dict[str, LabeledImage]:
    """Return samples by image id. As in the publishers' loaders, every box counts and declared sizes are ignored."""
    images, _ = read_coco_file(box_file, image_directories, check_sizes=False)
    return {image_id: merge_classes(build_box_samples([labels], None))[0] for image_id, labels in images.items()}


def _replace_exemplars(sample: LabeledImage, exemplars: Boxes, category: str) -> LabeledImage:
    """Return `sample` with the first `exemplars` and their `category`, or unchanged if it has no objects."""
    if len(sample.points) == 0:
        return sample
    return replace(sample, exemplars=exemplars[:EXEMPLAR_COUNT], category=category)
