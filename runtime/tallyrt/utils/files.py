"""Atomic file writes, and the user's cache directory."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tallyrt.errors import Error, format_exception_message


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds. Raises `Error` for any `OSError`."""
    path = Path(path)
    temporary = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a directory")
        if path.exists() and not path.is_file():
            raise FileExistsError("it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {format_exception_message(error)}") from error


def get_cache_directory() -> Path:
    """Return the user's directory for machine-specific files that tallyrt can rebuild."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tallyrt").absolute()
