"""The interface of a destination for formatted rows, and its implementation for a text stream such as stdout."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TextIO

from .formats import OutputFormat
from .frame import Frame


class Destination(ABC):
    """Receives formatted rows, and records what earlier runs wrote to it. The header precedes the first write."""

    def __init__(self) -> None:
        self.completed_sources: dict[str, bool] = {}
        """The sources that earlier runs completed, in order, and whether each was readable."""
        self.next_frame_indices: dict[str, int] = {}
        """For each video that earlier runs started, the index of the first frame that they did not write."""
        self.earlier_error_count = 0

    @abstractmethod
    def write(self, text: str, source: str = "", frame_index: int | None = None, failed: bool = False) -> None:
        """Write and flush one frame's rows. Without a `frame_index`, this marks `source` as completed."""

    def write_frame(self, output_format: OutputFormat, frame: Frame, source: str) -> None:
        """Write a counted or failed `frame`, whose source has the absolute path `source`."""
        self.write(output_format.format_frame(frame), source, frame.index, failed=frame.error is not None)

    def write_footer(self, output_format: OutputFormat) -> None:
        """Complete the output with the frames written so far."""
        for chunk in output_format.generate_footer():
            self.write(chunk)


class TextStreamDestination(Destination):
    """Writes to an open text stream. It cannot be resumed."""

    def __init__(self, stream: TextIO, header: str) -> None:
        super().__init__()
        self._stream, self._pending_header = stream, header

    def write(self, text: str, source: str = "", frame_index: int | None = None, failed: bool = False) -> None:
        self._stream.write(self._pending_header + text)
        self._stream.flush()
        self._pending_header = ""
