"""Writing counted frames as rows and overlays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import groupby

from numpy.typing import ArrayLike

from tallyrt.outputs.destinations import Destination
from tallyrt.outputs.formats import OutputFormat
from tallyrt.outputs.frame import Frame
from tallyrt.outputs.interrupts import defer_interrupts

from .overlay_files import OverlayWriter
from .sources import get_source_key

ExemplarsByFrame = Mapping[tuple[str, int | None], ArrayLike]
"""Exemplar boxes by the source and the index of the frame that they refer to."""


class FrameWriter:
    """Writes each frame's rows to `destination`, unless an earlier run did, and its overlay if there is a writer.

    `report_error` receives the message of each failed frame that is written.
    """

    def __init__(
        self,
        output_format: OutputFormat,
        destination: Destination,
        overlay_writer: OverlayWriter | None,
        exemplars: ExemplarsByFrame,
        report_error: Callable[[str], None],
    ) -> None:
        self._output_format, self._destination, self._overlay_writer = output_format, destination, overlay_writer
        self._exemplars, self._report_error = dict(exemplars), report_error
        self.result_count = self.error_count = 0
        if overlay_writer:  # reserve the paths that earlier runs used, so that the numbering continues
            for source, was_readable in destination.completed_sources.items():
                if was_readable or source in destination.next_frame_indices:
                    overlay_writer.reserve_path(source)

    def needs_frame(self, frame: Frame) -> bool:
        """Return whether `frame` must be counted. An overlay video cannot be resumed, so it needs every frame."""
        return self._overlay_writer is not None or self._is_unwritten(frame)

    def write_frames(self, frames: Iterable[Frame]) -> None:
        """Write `frames`, and then the footer. After an exception, the footer completes the frames written so far."""
        needs_footer = True
        try:
            for source, source_frames in groupby(frames, lambda frame: frame.source):
                self._write_source(source, source_frames)
        except Exception:
            needs_footer = self.result_count + self.error_count > 0  # an empty document would block the next attempt
            raise
        finally:
            if needs_footer:
                with defer_interrupts():
                    self._destination.write_footer(self._output_format)

    def _is_unwritten(self, frame: Frame) -> bool:
        if frame.index is None:
            return True
        return frame.index >= self._destination.next_frame_indices.get(get_source_key(frame.source), 0)

    def _write_source(self, source: str, frames: Iterable[Frame]) -> None:
        with self._overlay_writer.open_source() if self._overlay_writer else nullcontext() as save_overlay:
            for frame in frames:
                if save_overlay and frame.error is None:
                    save_overlay(frame, self._exemplars.pop((source, frame.index), None))
                if self._is_unwritten(frame):
                    self._write_rows(frame)
        if frame.index is not None:  # a video is marked as completed only once its overlay is closed
            self._destination.write("", get_source_key(source))

    def _write_rows(self, frame: Frame) -> None:
        if frame.error is None:
            self.result_count += 1
        else:
            self.error_count += 1
            self._report_error(frame.error)
        self._destination.write_frame(self._output_format, frame, get_source_key(frame.source))
