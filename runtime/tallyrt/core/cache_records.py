"""Integrity records for cached files, such as engines and compiled models.

No library guarantees to reject a corrupt file, so each has a JSON record with its fingerprint beside it.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tallyrt.utils.files import write_atomically

from .bundle import compute_file_fingerprint


def write_cache_record(path: Path, **fields: Any) -> dict[str, Any]:
    """Write and return the record of the file `path`: its fingerprint, under "file", and `fields`."""
    record = {"file": compute_file_fingerprint(path), **fields}
    with write_atomically(path.with_suffix(".json")) as temporary:
        temporary.write_text(json.dumps(record))
    return record


def read_cache_record(path: Path, *names: str) -> dict[str, Any] | None:
    """Return "file" and the fields `names` of the record of `path`, or None if either file is missing or corrupt."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.with_suffix(".json").read_bytes())
        if record["file"] == compute_file_fingerprint(path):
            return {name: record[name] for name in ("file", *names)}
    return None
