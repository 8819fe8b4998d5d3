"""Resolves the paths of a YOLO data set: from a split's entries to its images, and from each image to its labels."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from tallyrt.errors import DataError

from .directories import (
    glob_visible,
    index_images_by_stem,
    is_directory,
    is_file,
    is_image_name,
    list_images,
    report_orphan_labels,
    split_path_parts,
)
from .label_files import read_text
from .splits import is_split_name

_LABEL_PATTERN = "*.[Tt][Xx][Tt]"


class YoloPathResolver:
    """Pairs images with label files. Each directory is listed once."""

    def __init__(self, root: Path, declared_root: str = "") -> None:
        """`root` holds the configuration file, and `declared_root` is the value of its `path` key."""
        self._root = root
        parents = (root, root.parent, root / "datasets")  # Ultralytics resolves `path` against its datasets directory
        declared_paths = [_join_path(parent, split_path_parts(declared_root)) for parent in parents]
        candidates = [*declared_paths, *_iterate_candidates(declared_root, [root])]
        is_declared = Path(declared_root) != Path()
        self._bases = list(dict.fromkeys([*filter(is_directory, candidates if is_declared else []), root]))
        self._index_images = cache(index_images_by_stem)
        self._index_labels = cache(_index_label_files)

    def pair_files(self, entries: list[str]) -> dict[Path, Path | None]:
        """Return each image of `entries` (directories, image lists or images) with its label file, if it has one.

        Label files without an image are reported. Raises `DataError` if a path is missing, or no image has labels.
        """
        images: list[Path] = []
        label_files: set[Path] = set()
        for path in map(self._resolve_entry, entries):
            if not path.is_dir():
                images += [path] if is_image_name(path) else self._read_image_list(path, label_files)
            elif path == self._root:  # only its labeled subdirectories belong to the data set
                images += [
                    image
                    for image in list_images(path, "**/*")
                    if image.parent == path or self._has_labels(image.parent)
                ]
            else:
                images += list_images(path, "**/*")
                label_files.update(glob_visible(_list_label_directories(path)[0], f"**/{_LABEL_PATTERN}"))
        directories = {image.parent for image in images}
        label_files.update(path for directory in directories for path in self._index_labels(directory).values())
        for directory in directories:
            label_files -= {self._index_labels(directory).get(stem) for stem in self._index_images(directory)}
        report_orphan_labels(filter(_is_label_name, label_files))
        pairs = {image: self._index_labels(image.parent).get(image.stem) for image in images}
        if pairs and not any(pairs.values()):
            expected_file = _list_label_directories(images[0].parent)[0] / f"{images[0].stem}.txt"
            raise DataError(f"no image in {', '.join(entries)} has a label file: expected {expected_file}")
        return pairs

    def _has_labels(self, directory: Path) -> bool:
        return any(map(_is_label_name, self._index_labels(directory).values()))

    def _resolve_entry(self, entry: str) -> Path:
        if (path := Path(entry)).is_absolute() and (is_directory(path) or is_file(path)):
            return path
        # Roboflow writes "../train/images" for a directory beside data.yaml, so that one precedes the parent's.
        names = [entry.removeprefix("../"), entry] if self._bases == [self._root] else [entry]
        candidates = [_join_path(self._bases[0], split_path_parts(name)) for name in names]
        for path in (*candidates, *_iterate_candidates(entry, self._bases)):
            if is_directory(path) or is_file(path):
                return path
        raise DataError(f"the configuration in {self._root} names {entry!r}, which is not in {self._bases[0]}")

    def _read_image_list(self, list_file: Path, label_files: set[Path]) -> list[Path]:
        """Return the listed images. The label file of a missing image is added to `label_files`."""
        images = []
        directories = list(dict.fromkeys([list_file.parent, *self._bases]))
        for line_number, line in enumerate(read_text(list_file).splitlines(), start=1):
            if not (name := line.strip().strip('"')):
                continue
            for path in _iterate_candidates(name, directories):
                if not is_directory(path.parent):
                    continue
                # By stem, because CVAT lists a default suffix when it exports without images.
                if image := self._index_images(path.parent).get(path.stem):
                    images.append(image)
                    break
                if label_file := self._index_labels(path.parent).get(path.stem):
                    label_files.add(label_file)
                    break
            else:
                raise DataError(f"{list_file}, line {line_number}: the image {name!r} is not in {list_file.parent}")
        return images


def _join_path(directory: Path, parts: list[str]) -> Path:
    """Return `directory` joined with `parts`, without "..", so that one file has one path."""
    end = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=0)
    return ((directory / "/".join(parts[:end])).resolve() if end else directory) / "/".join(parts[end:])


def _iterate_candidates(name: str, directories: list[Path]) -> Iterator[Path]:
    """Yield `name` in each of `directories`, and then again without each of its leading directories in turn.

    A directory that may identify a split is never removed: "valid/images" must not resolve to "images".
    """
    parts = split_path_parts(name)
    for start, part in enumerate(parts):
        yield from (_join_path(directory, parts[start:]) for directory in directories)
        if is_split_name(part) and len(parts) - start <= (3 if is_image_name(Path(name)) else 2):
            return
        if parts == [part, "images"] and part not in ("..", directories[0].name):
            return


def _list_label_directories(image_directory: Path) -> list[Path]:
    """Return the directories that may hold the label files of `image_directory`, in order of precedence."""
    parts = image_directory.parts
    indices = [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    mirrored = [Path(*parts[:index], "labels", *parts[index + 1 :]) for index in indices[-1:]]
    return [*filter(is_directory, (*mirrored, image_directory / "labels")), image_directory]


def _index_label_files(image_directory: Path) -> dict[str, Path]:
    """Return the text files by stem, from the first label directory of `image_directory` that has any."""
    for directory in _list_label_directories(image_directory):
        if label_files := glob_visible(directory, _LABEL_PATTERN):
            return {path.stem: path for path in label_files}
    return {}


def _is_label_name(path: Path) -> bool:
    """Return False for the text files that tools write beside label files."""
    return not (re.match(r"classes$|readme|autosplit_", path.stem, re.IGNORECASE) or is_split_name(path.stem))
