"""Appending to unbuffered files, so that a failed write leaves no partial record."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO


def write_all(file: IO[bytes], data: bytes) -> None:
    """Write all of `data` at the position of the unbuffered `file`, whose `write` may accept only a part."""
    remainder = memoryview(data)
    while remainder:
        remainder = remainder[file.write(remainder) :]


def append_or_roll_back(file: IO[bytes], data: bytes) -> None:
    """Append `data` to the unbuffered `file`. On any exception, restore the file's previous length."""
    previous_length = file.seek(0, os.SEEK_END)
    try:
        write_all(file, data)
    except BaseException:
        file.truncate(previous_length)
        raise


def read_complete_lines(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the lines of the unbuffered `file` from its start, except for a last one without a line feed."""
    file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as buffered_file:
        yield from (line for line in buffered_file if line.endswith(b"\n"))
