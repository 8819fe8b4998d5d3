"""An output file that a later run can resume."""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from tallyrt.errors import Error, format_exception_message

from .destinations import Destination
from .paths import check_overwrite_allowed
from .source_identity import SourceIdentity, has_source_changed, identify_source, match_sources
from .unbuffered_io import append_or_roll_back, read_complete_lines

_JOURNAL_SIGNATURE = b'{"tallyrt": 1'


class JournalEntry(NamedTuple):
    """One write. It is a JSON array in the journal, and earlier releases wrote only its first five fields."""

    source: str
    frame_index: int | None
    failed: bool
    length: int
    checksum: int
    identity: Sequence[Any] | None = None
    """The fields of a `SourceIdentity`, in the first entry of a source."""
    prefix_checksums: Sequence[int] = ()
    """The checksum of the data up to the end of each line but the last, where a partial write may end."""
    record: str = ""
    """The frame's record, if the output is one document."""


def get_journal_path(path: Path) -> Path:
    """Return the path of the journal that belongs to the output file `path`."""
    return path.with_name(f"{path.name}.resume")


class ResumableFile(Destination):
    """An output file with a write-ahead journal: the settings, and then a `JournalEntry` for each write.

    A later run thus knows what is completed without parsing a format, and can tell a partial write from an edit. Both
    files are unbuffered.
    """

    def __init__(self, path: Path, output_file: IO[bytes], journal: IO[bytes], header: str) -> None:
        super().__init__()
        self._path, self._output_file, self._journal, self._header = path, output_file, journal, header
        self._identities: dict[str, SourceIdentity | None] = {}
        self._journal_keys: dict[str, str] = {}

    def write(self, text: str, source: str = "", frame_index: int | None = None, failed: bool = False) -> None:
        with self._translate_write_error():
            if self._output_file.seek(0, os.SEEK_END) == 0:
                text = self._header + text
            data = text.encode(errors="surrogateescape")
            lines = [line + b"\n" for line in data.split(b"\n")[:-2]]
            prefix_checksums = list(accumulate(lines, lambda checksum, line: zlib.crc32(line, checksum), initial=0))
            self._append_entry(
                JournalEntry(source, frame_index, failed, len(data), zlib.crc32(data), None, prefix_checksums[1:])
            )
            append_or_roll_back(self._output_file, data)

    def replay_journal(self, settings: dict[str, Any], sources: Sequence[str]) -> None:
        """Restore the progress of earlier runs on the absolute paths `sources`, and truncate a partial last write.

        Raises `Error`, and changes no file, if `settings` differ from the journal's, the output file was edited, or a
        counted source has changed.
        """
        self._check_settings(settings)
        entry_count, output_length = self._verify_output()
        for entry in islice(self._read_entries(), entry_count):
            self.earlier_error_count += entry.failed
            if entry.identity and entry.source in self._identities:
                self._forget_unreadable_source(entry.source)  # an earlier run has retried it
            if entry.source:
                self._identities.setdefault(entry.source, SourceIdentity(*entry.identity) if entry.identity else None)
            if entry.frame_index is not None:
                self.next_frame_indices[entry.source] = entry.frame_index + 1
            elif entry.source:
                self.completed_sources[entry.source] = not entry.failed
        self._journal_keys = match_sources(sources, self._identities, self._path)
        self._handle_changed_sources()
        current_keys = {key: source for source, key in self._journal_keys.items()}
        self.completed_sources = {current_keys.get(key, key): value for key, value in self.completed_sources.items()}
        self.next_frame_indices = {current_keys.get(key, key): value for key, value in self.next_frame_indices.items()}
        self._output_file.truncate(output_length)
        self._journal.truncate(sum(map(len, islice(read_complete_lines(self._journal), 1 + entry_count))))

    def _handle_changed_sources(self) -> None:
        """Retry each source that was unreadable and has since changed. Raises `Error` if any other has changed."""
        changed_sources = []
        for source, key in list(self._journal_keys.items()):
            if not has_source_changed(source, self._identities[key]):
                continue
            if self.completed_sources.get(key) is False and key not in self.next_frame_indices:
                self._forget_unreadable_source(key)
            else:
                changed_sources.append(source)
        if changed_sources:
            raise Error(
                f"cannot resume {self._path}: {len(changed_sources)} counted file(s) have changed, such as "
                f"{changed_sources[0]}: restore or rename them, or choose another output file"
            )

    def _forget_unreadable_source(self, key: str) -> None:
        del self._identities[key], self.completed_sources[key]
        self.earlier_error_count -= 1

    def _verify_output(self) -> tuple[int, int]:
        """Return the number of entries that the output file holds in full, and the file's length after them."""
        entry_count = output_length = 0
        self._output_file.seek(0)
        for entry in self._read_entries():
            data = self._output_file.read(entry.length)
            if (checksum := zlib.crc32(data)) != entry.checksum:
                if len(data) == entry.length or (data.endswith(b"\n") and checksum not in entry.prefix_checksums):
                    raise self._create_edit_error()
                break
            entry_count, output_length = entry_count + 1, output_length + entry.length
        if self._output_file.read(1):
            raise self._create_edit_error()
        return entry_count, output_length

    def _create_edit_error(self) -> Error:
        return Error(f"{self._path} has changed since tallyrt wrote it, so it is left as it is: choose another file")

    def _check_settings(self, settings: dict[str, Any]) -> None:
        """Compare `settings` with the first line of the journal, after the same round trip through JSON."""
        recorded = json.loads(next(read_complete_lines(self._journal), b""))
        current = json.loads(_encode_json_line(settings))
        if changed_keys := ", ".join(key for key, value in current.items() if recorded[key] != value):
            raise Error(f"{self._path} was made with other settings ({changed_keys}): use those, or another file")

    def _read_entries(self) -> Iterator[JournalEntry]:
        return (JournalEntry(*json.loads(line)) for line in islice(read_complete_lines(self._journal), 1, None))

    def _append_entry(self, entry: JournalEntry) -> None:
        """Append `entry` under the path that its source first had, with the source's identity if it is new."""
        key = self._journal_keys.get(entry.source, entry.source)
        if key and key not in self._identities:
            self._identities[key] = identify_source(key, self._path)
            entry = entry._replace(identity=self._identities[key])
        append_or_roll_back(self._journal, _encode_json_line(entry._replace(source=key)))

    @contextmanager
    def _translate_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = format_exception_message(error)
            raise Error(f"cannot write {self._path}: {cause}; --resume continues after the saved results") from error


@contextmanager
def open_resumable_file(
    path: Path,
    header: str,
    settings: dict[str, Any],
    resume: bool,
    sources: Sequence[str] = (),
    create_destination: Callable[[Path, IO[bytes], IO[bytes], str], ResumableFile] = ResumableFile,
) -> Iterator[ResumableFile]:
    """Create a file that starts with `header` or, with `resume`, continue one that has the same `settings`.

    `sources` are the run's absolute paths. `create_destination` takes the arguments of `ResumableFile`. Raises `Error`
    if the file cannot be resumed, or if another process is writing it.
    """
    journal_path = get_journal_path(path)
    check_output_path(path, resume)
    path.parent.mkdir(parents=True, exist_ok=True)
    with journal_path.open("a+b", buffering=0) as journal:
        _lock_journal(journal, path)
        with path.open("r+b" if path.exists() else "w+b", buffering=0) as output_file:
            destination = create_destination(path, output_file, journal, header)
            if output_file.seek(0, os.SEEK_END) > 0:
                try:
                    destination.replay_journal(settings, sources)
                except (ValueError, TypeError, KeyError) as error:
                    cause = format_exception_message(error)
                    raise Error(f"cannot resume {path}, because {journal_path} is damaged: {cause}") from error
            else:
                journal.truncate(0)
                append_or_roll_back(journal, _encode_json_line({"tallyrt": 1, **settings}))
            yield destination


def check_output_path(path: Path, resume: bool) -> None:
    """Raise `Error` unless `path` is absent, is an empty file, or has a journal and `resume` is set.

    It is also an error if a file of another kind has the journal's path.
    """
    if path.exists() and not path.is_file():
        raise Error(f"cannot write {path}: it is not a regular file")
    if path.exists() and path.stat().st_size:
        if not get_journal_path(path).exists():
            raise Error(f"{path} exists, and has no {get_journal_path(path).name} to resume from: choose another name")
        if not resume:
            raise Error(f"{path} exists: continue it with --resume, or choose another name")
    check_overwrite_allowed(get_journal_path(path), _is_journal, "resume journal")


def _is_journal(path: Path) -> bool:
    with path.open("rb") as file:
        return _JOURNAL_SIGNATURE.startswith(file.read(len(_JOURNAL_SIGNATURE)))  # its first write may be partial


def _lock_journal(journal: IO[bytes], output_path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another run is writing {output_path}") from None


def _encode_json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
