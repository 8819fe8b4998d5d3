"""Parses text, JSON, XML and MATLAB label files. Every `DataError` names its file."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import DataError, format_exception_message


@contextmanager
def add_path_to_errors(location: str) -> Iterator[None]:
    """Convert the exceptions that malformed content causes into a `DataError` that starts with `location`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        message = f"missing {error}" if isinstance(error, KeyError) else format_exception_message(error)
        raise DataError(f"{location}: {message}") from error


def parse_number(value: Any) -> float:
    """Return `value` as a finite float, or raise `ValueError`. Its decimal separator may be a comma."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        if math.isfinite(number):
            return number
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{value!r} is not a number")


def normalize_class_name(name: str | int | None) -> str:
    """Normalize accents and whitespace, so that names that look alike are one class. None gives an empty name."""
    return " ".join(unicodedata.normalize("NFC", "" if name is None else str(name)).split())


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {path}: {format_exception_message(error)}") from error


def match_file_start(path: Path, pattern: bytes) -> bool:
    """Return whether the regular expression `pattern` occurs in the first 64 KiB of a file. False if unreadable."""
    try:
        with path.open("rb") as file:
            return re.search(pattern, file.read(1 << 16)) is not None
    except OSError:
        return False


def read_json(path: Path) -> Any:
    """Read a JSON file."""
    with add_path_to_errors(f"{path} is not valid JSON"):
        return json.loads(read_text(path))


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON file whose top level is an object."""
    content = read_json(path)
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def read_xml(path: Path, root_tag: str) -> ElementTree.Element:
    """Return the root element of an XML file, which must be named `root_tag`."""
    try:
        element = ElementTree.parse(path).getroot()
    except (OSError, ValueError, LookupError, ElementTree.ParseError) as error:
        raise DataError(f"cannot read {path} as XML: {format_exception_message(error)}") from error
    if element.tag != root_tag:
        raise DataError(f"{path} has the root element <{element.tag}>, expected <{root_tag}>")
    return element


def read_image_list(path: Path) -> list[str]:
    """Return the first word of each line of a text file, as a path with forward slashes."""
    return [line.split()[0].strip('"').replace("\\", "/") for line in read_text(path).splitlines() if line.split()]


def read_text_points(path: Path, column_count: int) -> NDArray[Any]:
    """Return [n, 2] points from lines of x and y, or of `column_count` numbers that start with them. n may be 0."""
    points = []
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if fields := re.findall(r'[^\s,;"]+', line):
            try:
                x, y, *_ = map(float, fields)
                if len(fields) not in (2, column_count) or not np.isfinite([x, y]).all():
                    raise ValueError
            except ValueError:
                alternative = "" if column_count == 2 else f", or {column_count} numbers that start with them"
                raise DataError(
                    f"{path}, line {line_number}: expected x and y{alternative}, got {line[:60]!r}"
                ) from None
            points.append((x, y))
    return np.reshape(points, (-1, 2))


def read_mat_array(path: Path, *keys: str) -> NDArray[Any]:
    """Return a float64 array from a MATLAB file. `keys` are a variable's name and then nested field names."""
    from scipy.io import loadmat  # from the `eval` extra

    try:
        with path.open("rb") as file:
            value = loadmat(file, variable_names=keys[:1], simplify_cells=True)
    except Exception as error:  # a corrupt file can make `loadmat` raise nearly any exception
        raise DataError(f"cannot read {path} as a MATLAB file: {format_exception_message(error)}") from error
    try:
        for key in keys:
            value = value[key]
        return np.asarray(value, dtype=np.float64)
    except (LookupError, TypeError, ValueError) as error:
        raise DataError(f"{path} has no array of numbers named {'.'.join(keys)}") from error


def read_mat_points(path: Path, *keys: str) -> NDArray[Any]:
    """Return the [n, 2] points at `keys` in a MATLAB file."""
    points = read_mat_array(path, *keys)
    if points.size and (points.ndim > 2 or points.shape[-1:] != (2,) or not np.isfinite(points).all()):
        raise DataError(f"{path}: {'.'.join(keys)} must hold a finite x and y in each row; its shape is {points.shape}")
    return points.reshape(-1, 2)
