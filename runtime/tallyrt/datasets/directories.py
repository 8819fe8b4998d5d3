"""Finding a data set's images and label files."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from tallyrt.errors import DataError

from .label_files import match_file_start

_IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".jp2",
)
_logger = logging.getLogger("tallyrt")

# Unlike the methods of `Path` before Python 3.14, these return False for a path that is inaccessible or too long.
is_file, is_directory = os.path.isfile, os.path.isdir


def require_file(path: Path, reason: str) -> Path:
    """Return `path`, or raise a `DataError` that gives `reason` if it is not a file."""
    if not path.is_file():
        raise DataError(f"{path} is missing: {reason}")
    return path


def require_label_file(path: Path, image_name: str) -> Path:
    """Return `path`, or raise a `DataError` that names its image if it is not a file."""
    return require_file(path, f"it must hold the labels of {image_name}")


def glob_visible(directory: Path, *patterns: str) -> list[Path]:
    """Return the sorted matches of `patterns`, without hidden files (such as macOS's `._*`) and hidden directories."""
    paths = {path for pattern in patterns for path in directory.glob(pattern)}
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts))


def select_label_file(root: Path, patterns: Sequence[str], content_pattern: bytes = b"") -> Path:
    """Return `root` if it is a file, or else its only file that matches `patterns` and `content_pattern`."""
    if root.is_file():
        return root
    files = [path for path in glob_visible(root, *patterns) if match_file_start(path, content_pattern)]
    if len(files) != 1:
        raise DataError(f"{root} holds {len(files)} label files: name one of {', '.join(path.name for path in files)}")
    return files[0]


def is_image_name(path: Path) -> bool:
    """Return whether `path` has an image's suffix."""
    return path.suffix.lower() in _IMAGE_SUFFIXES


def list_images(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the sorted matches of `pattern` that have an image's suffix."""
    return [path for path in glob_visible(directory, pattern) if is_image_name(path)]


def index_images_by_stem(directory: Path, pattern: str = "*") -> dict[str, Path]:
    """Return the images by relative stem, which is all that a label file shares with its image."""
    images: dict[str, Path] = {}
    for path in list_images(directory, pattern):
        first_path = images.setdefault(get_relative_stem(directory, path), path)
        if first_path != path:
            raise DataError(f"{first_path} and {path.name} would share one label file: rename one")
    return images


def get_relative_stem(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, without its suffix."""
    return path.relative_to(directory).with_suffix("").as_posix()


def report_orphan_labels(label_files: Iterable[Path]) -> None:
    """Log a warning for each of `label_files`, which are skipped because they have no image."""
    for label_file in sorted(label_files):
        _logger.warning("skipped %s: its image is missing", label_file)


def require_listed_image(image: Path, label_file: Path, split_file: Path) -> bool:
    """Return True if `image` and its `label_file` exist, and False after reporting a `label_file` without `image`.

    Raises `DataError` if `label_file` is missing.
    """
    if label_file.is_file() and not image.is_file():
        report_orphan_labels([label_file])
        return False
    require_file(image, f"{split_file.name} lists it")
    require_label_file(label_file, image.name)
    return True


def report_unlabeled_images(root: Path, image_names: Sequence[str]) -> None:
    """Log one warning for `image_names`, which are skipped because they were never labeled."""
    if image_names:
        _logger.warning("%s: skipped %d unlabeled images, such as %s", root, len(image_names), image_names[0])


def split_path_parts(name: str) -> list[str]:
    """Split a path that may use either kind of slash. The first part of an absolute POSIX path is empty."""
    return PureWindowsPath(name.strip()).as_posix().split("/")


def find_image(name: str, directories: list[Path], alternative_names: Sequence[str] = ()) -> Path:
    """Return the file that a label calls `name`, from the first of `directories` that has it, or raise `ValueError`.

    A path from another machine is retried without each of its leading directories in turn. `alternative_names` are
    tried last.
    """
    parts = split_path_parts(name)
    start_count = len(parts) if PureWindowsPath(name.strip()).anchor or ".." in parts else 1
    for candidate in (*("/".join(parts[start:]) for start in range(start_count)), *alternative_names):
        for directory in directories:
            if is_file(path := directory / candidate):
                return path
    searched = " or ".join(str(directory) for directory in directories if directory.is_dir())
    raise ValueError(f"the image {name!r} is not in {searched}")
