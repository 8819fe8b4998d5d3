"""Matching a resumed run's files to the sources in its journal, which may have moved or changed."""

from __future__ import annotations

import os
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tallyrt.errors import Error

_READ_CHUNK_SIZE = 1 << 20


class SourceIdentity(NamedTuple):
    """A source at the time that it was counted. `status` and `checksum` are None unless it was a readable file."""

    relative_path: str
    """Relative to the output file's directory."""
    status: list[int] | None
    """The size, mtime and ctime. While they are unchanged, the content is not read again."""
    checksum: int | None


def identify_source(source: str, output_path: Path) -> SourceIdentity:
    """Return the current identity of the absolute path `source`."""
    return SourceIdentity(_get_relative_path(source, output_path), _get_status(source), _compute_checksum(source))


def match_sources(
    sources: Sequence[str], identities: Mapping[str, SourceIdentity | None], output_path: Path
) -> dict[str, str]:
    """Return the key in `identities` of each of `sources` that an earlier run counted. All are absolute paths.

    A source matches by its path, else by its path relative to `output_path`, else because its directory has moved. An
    identity is None in the journal of an earlier release.

    Raises:
        Error: A source without an identity may have moved.
    """
    matches = {source: source for source in sources if source in identities}
    keys_by_relative_path = {
        identity.relative_path: key for key, identity in identities.items() if identity and key not in matches
    }
    for source in sources if keys_by_relative_path else ():
        if source not in matches and (key := keys_by_relative_path.get(_get_relative_path(source, output_path))):
            matches[source] = key
    matched_keys = set(matches.values())
    unmatched_identities = {key: identity for key, identity in identities.items() if key not in matched_keys}
    unmatched_sources = [source for source in sources if source not in matches]
    matches |= _match_moved_directories(unmatched_sources, unmatched_identities, output_path)
    return matches


def _match_moved_directories(
    sources: Sequence[str], identities: Mapping[str, SourceIdentity | None], output_path: Path
) -> dict[str, str]:
    """Match by file name in each directory that has a file with the name and content of one that has disappeared.

    A copy of a file that still exists is a new source.
    """
    keys_by_name: dict[str, dict[int | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key, identity in reversed(list(identities.items())):
        if not os.path.lexists(key) and (identity is None or identity.checksum is not None):
            keys_by_name[Path(key).name][identity and identity.checksum].append(key)
    previous_directories: dict[Path, Path] = {}
    claimed_directories: set[Path] = set()
    for path in map(Path, sources):
        if path.parent in previous_directories or not (keys_by_checksum := keys_by_name.get(path.name)):
            continue
        if keys := keys_by_checksum.get(None):
            raise Error(
                f"cannot resume {output_path}: {keys[-1]} may have moved to {path}, and the journal has no checksum "
                "to compare: move it back, or choose another output file"
            )
        keys = keys_by_checksum.get(_compute_checksum(str(path)), [])
        while keys and path.parent not in previous_directories:
            if (directory := Path(keys.pop()).parent) not in claimed_directories:
                previous_directories[path.parent] = directory
                claimed_directories.add(directory)
    previous_paths = {
        str(path): str(previous_directories[path.parent] / path.name)
        for path in map(Path, sources)
        if path.parent in previous_directories
    }
    return {source: key for source, key in previous_paths.items() if key in identities and not os.path.lexists(key)}


def has_source_changed(source: str, identity: SourceIdentity | None) -> bool:
    """Return whether the content differs. A file that was deleted has not changed, because its rows remain valid."""
    if identity is None or _get_status(source) in (None, identity.status):
        return False
    return _compute_checksum(source) != identity.checksum


def _get_relative_path(source: str, output_path: Path) -> str:
    with suppress(ValueError):  # on Windows, the paths may be on different drives
        return os.path.relpath(source, output_path.parent)
    return source


def _get_status(source: str) -> list[int] | None:
    with suppress(OSError):
        if Path(source).is_file():
            status = Path(source).stat()
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _compute_checksum(source: str) -> int | None:
    with suppress(OSError):
        if Path(source).is_file():  # reading a pipe or a device would consume it
            checksum = 0
            with Path(source).open("rb") as file:
                while chunk := file.read(_READ_CHUNK_SIZE):
                    checksum = zlib.crc32(chunk, checksum)
            return checksum
    return None
