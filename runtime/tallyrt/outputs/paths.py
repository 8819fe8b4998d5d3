"""Choosing output paths that overwrite only files that tallyrt wrote."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tallyrt.errors import Error

OwnershipCheck = Callable[[Path], bool]
"""Returns whether tallyrt wrote a regular file, judging by its content."""

_SIGNATURE_SEARCH_BYTES = 100


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then the same path with -2, -3 and so on after its stem."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in range(2, sys.maxsize))


def has_signature(path: Path, pattern: bytes) -> bool:
    """Return whether `path` is a readable file whose first 100 bytes contain the regular expression `pattern`."""
    try:
        with path.open("rb") as file:
            return re.search(pattern, file.read(_SIGNATURE_SEARCH_BYTES), re.DOTALL) is not None
    except OSError:
        return False


def select_output_path(candidates: Iterable[Path], is_own_file: OwnershipCheck = lambda _: False) -> Path:
    """Return the first of `candidates` that does not exist, or is a regular file for which `is_own_file` holds."""
    return next(
        path
        for path in candidates
        if not os.path.lexists(path) or (path.is_file() and not path.is_symlink() and is_own_file(path))
    )


def check_overwrite_allowed(path: str | Path | None, is_own_file: OwnershipCheck, file_type: str) -> None:
    """Raise `Error` if `path` exists, and is neither an empty regular file nor one for which `is_own_file` holds.

    An output may replace an earlier one of its `file_type`, but a mistyped path must not destroy an image or labels.
    """
    if not path or not os.path.lexists(path):
        return
    path = Path(path)
    if not (path.is_file() and (path.lstat().st_size == 0 or is_own_file(path))):
        raise Error(f"{path} exists and is not a {file_type} that tallyrt wrote: move it, or choose another name")
