"""A resumable output file for a format that is one document, such as COCO."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import IO

from .formats import DocumentFormat, OutputFormat
from .frame import Frame
from .resumable_file import JournalEntry, ResumableFile
from .unbuffered_io import write_all

_PADDING_BLOCK = b" " * 4096  # one page, so that a killed process writes all of it or none


class ResumableDocument(ResumableFile):
    """Keeps each frame's record in the journal, and writes the document from them when the run stops.

    Before a record is accepted, the output file is padded with enough spaces to hold it, so the document can still be
    written once the disk is full. The file is always a prefix of the journal's document, followed by spaces.
    """

    def __init__(
        self, document_format: DocumentFormat, path: Path, output_file: IO[bytes], journal: IO[bytes], header: str
    ) -> None:
        super().__init__(path, output_file, journal, header)
        self._format = document_format
        self._max_document_length = sum(map(len, document_format.generate_document(lambda: ())))
        self._stale_length = 0
        """The length of the document that an earlier run wrote."""

    def write_frame(self, output_format: OutputFormat, frame: Frame, source: str) -> None:
        self.write(self._format.serialize_frame(frame), source, frame.index, frame.error is not None)

    def write(self, text: str, source: str = "", frame_index: int | None = None, failed: bool = False) -> None:
        with self._translate_write_error():
            self._max_document_length += self._format.compute_max_length(text)
            while (missing_length := self._max_document_length - self._output_file.seek(0, os.SEEK_END)) > 0:
                write_all(self._output_file, _PADDING_BLOCK[:missing_length])
            for offset in reversed(range(0, self._stale_length, len(_PADDING_BLOCK))):
                self._output_file.seek(offset)
                write_all(self._output_file, _PADDING_BLOCK[: self._stale_length - offset])
            self._stale_length = 0
            self._append_entry(JournalEntry(source, frame_index, failed, length=0, checksum=0, record=text))

    def write_footer(self, output_format: OutputFormat) -> None:
        with self._translate_write_error():
            self._output_file.seek(0)
            for chunk in self._generate_chunks():
                write_all(self._output_file, chunk)
            self._output_file.truncate()

    def _read_records(self) -> Iterator[str]:
        return (entry.record for entry in self._read_entries() if entry.record)

    def _generate_chunks(self) -> Iterator[bytes]:
        return (chunk.encode() for chunk in self._format.generate_document(self._read_records))

    def _verify_output(self) -> tuple[int, int]:
        self._output_file.seek(0)
        for chunk in chain(self._generate_chunks(), repeat(_PADDING_BLOCK)):
            if (data := self._output_file.read(len(chunk))) != chunk:
                self._stale_length = self._output_file.tell()
                remaining_blocks = iter(partial(self._output_file.read, len(_PADDING_BLOCK)), b"")
                if not chunk.startswith(data.rstrip(b" ")) or any(block.strip(b" ") for block in remaining_blocks):
                    raise self._create_edit_error()
                break
        self._max_document_length += sum(map(self._format.compute_max_length, self._read_records()))
        return sum(1 for _ in self._read_entries()), self._output_file.tell()
