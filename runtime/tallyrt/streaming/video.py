"""Reading and writing video with PyAV."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from tallyrt.core.encoded import Encoded
from tallyrt.core.images import Pixels
from tallyrt.errors import Error, ImageError
from tallyrt.outputs.frame import Frame
from tallyrt.outputs.overlay_png import OVERLAY_SIGNATURE
from tallyrt.utils.files import write_atomically
from tallyrt.utils.optional_imports import import_extra

from .containers import FileLayout, read_file_layout
from .decoding import TRUNCATION_MESSAGE, DecodedFrame, decode_video
from .sources import is_device, is_url, redact_url

_READ_TIMEOUT_SECONDS = 10.0  # for cameras and URLs
_RECONNECT_DELAYS_SECONDS = (0.25, 0.5, 1, 2, 4, *[5] * 10)
# These have no regular end, so an end of file is a lost connection. Over plain HTTP or TCP it ends the video.
_ENDLESS_SCHEMES, _ENDLESS_FORMATS = ("rtsp", "rtmp", "srt"), ("mpjpeg",)
# FFmpeg's default transport is UDP, which NAT and firewalls drop.
_RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}
_TRANSPORT_STREAM_OPTIONS = {"merge_pmt_versions": "1"}  # follow the video to a new PID
# The file is fragmented until it is closed, so that it is playable after a failed write.
_MP4_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000", "flush_packets": "1"}
_OUTPUT_TICKS_PER_SECOND = 90_000
_DEFAULT_FRAME_RATE = 25

_logger = logging.getLogger(__name__)


def read_video(source: str) -> Generator[Frame, None, None]:
    """Yield the RGB frames of a video file, a URL or a camera device, as a player displays them.

    A damaged frame, or a failed attempt to reconnect to a live source, has an `error`. If the source itself fails, the
    last frame has an `error` and no `index`.
    """
    reader = _VideoReader(source)
    reason = yield from reader.read_frames()
    attempt_count = 0
    while reason and reader.can_reconnect and reader.frame_count and attempt_count < len(_RECONNECT_DELAYS_SECONDS):
        if attempt_count:  # this also lets the consumer stop the stream during an outage
            yield reader.create_error_frame(f"{reason}; reconnecting")
        else:
            _logger.warning("lost %s: %s; reconnecting", reader.name, reason)
        sleep(_RECONNECT_DELAYS_SECONDS[attempt_count])
        previous_frame_count = reader.frame_count
        reason = yield from reader.read_frames()
        attempt_count = 0 if reader.frame_count > previous_frame_count else attempt_count + 1
    if reason:
        yield Frame(reader.name, error=f"cannot read {reader.name}: {reason}")


class _VideoReader:
    """Numbers and times the frames of `source` continuously, across concatenated recordings and reconnections."""

    def __init__(self, source: str) -> None:
        self._av, self._source, self.name = import_extra("av", "video"), source, redact_url(source)
        self._is_live, self.can_reconnect, self.frame_count = False, False, 0
        self._time_origin: float | None = None
        self._end_time, self._last_frame_clock = 0.0, monotonic()

    def read_frames(self) -> Generator[Frame, None, str | None]:
        """Open the source and yield its frames. Return the reason for a failure, or None after a regular end."""
        previous_frame_count = self.frame_count
        try:
            yield from self._read_remote() if is_url(self._source) or is_device(self._source) else self._read_file()
        except self._av.ExitError:
            return f"no data within the timeout of {_READ_TIMEOUT_SECONDS:g} seconds"
        except (self._av.FFmpegError, OSError) as error:
            return str(error.strerror)  # `str(error)` contains the unredacted URL
        except ImageError as error:
            return str(error)
        return None if self.frame_count > previous_frame_count else "it has no video frames"

    def create_error_frame(self, reason: str, live: bool = False) -> Frame:
        """Return a frame with the next index and an `error`."""
        self.frame_count += 1
        return Frame(self.name, index=self.frame_count - 1, error=f"cannot read {self.name}: {reason}", live=live)

    def _read_file(self) -> Iterator[Frame]:
        path = Path(self._source).absolute()  # FFmpeg would parse "12:30.mp4" as a URL
        layout = read_file_layout(path) if path.is_file() else FileLayout()  # a named pipe can be read only once
        for start, end in pairwise((*layout.start_offsets, 0)):
            # A truncation is reported after the last recording, so that the later recordings are read too.
            deferred_errors = (ImageError, self._av.FFmpegError) if layout.is_truncated and end else ()
            url = f"subfile,,start,{start},end,{end},,:{path}" if start or end else str(path)
            with suppress(*deferred_errors), self._av.open(url) as container:
                yield from self._decode_container(container, is_local=True)
        if layout.is_truncated:
            raise ImageError(TRUNCATION_MESSAGE)

    def _read_remote(self) -> Iterator[Frame]:
        av, source = self._av, self._source
        warnings.filterwarnings("ignore", ".*did not use.*merge_pmt_versions")  # the format is unknown until it is open
        with (
            av.logging.Capture() as log_records,  # FFmpeg's log, if the application enables it, quotes the URL
            av.open(
                source,
                format="v4l2" if is_device(source) else None,
                container_options=_RTSP_OPTIONS if source.startswith("rtsp://") else _TRANSPORT_STREAM_OPTIONS,
                timeout=_READ_TIMEOUT_SECONDS,
            ) as container,
        ):
            self._is_live = not container.duration
            self.can_reconnect = self._is_live and (container.size or 0) <= 0  # a download would repeat its frames
            for frame in self._decode_container(container, is_local=False):
                log_records.clear()
                yield frame
            is_endless = source.startswith(_ENDLESS_SCHEMES) or container.format.name in _ENDLESS_FORMATS
            if self.can_reconnect and is_endless:
                raise ImageError("the connection was closed")

    def _decode_container(self, container: Any, is_local: bool) -> Iterator[Frame]:
        for decoded in decode_video(self._av, container, is_local):
            if decoded.pixels is None:
                yield self.create_error_frame(f"frame {self.frame_count} is damaged", self._is_live)
                continue
            image, time = Encoded(decoded.pixels, retains_features=False), self._advance_time(decoded)
            self.frame_count += 1
            yield Frame(self.name, image, self.frame_count - 1, time, live=self._is_live)

    def _advance_time(self, decoded: DecodedFrame) -> float | None:
        """Return the seconds since the first frame. A new timeline follows the last frame, after any outage."""
        if decoded.time is None:
            return None
        if self._time_origin is None:
            self._time_origin = decoded.time
        elif decoded.starts_timeline:
            outage_seconds = monotonic() - self._last_frame_clock if self._is_live else 0
            self._time_origin = decoded.time - self._end_time - outage_seconds
        time = decoded.time - self._time_origin
        self._end_time, self._last_frame_clock = time + decoded.duration, monotonic()
        return time


@contextmanager
def open_video_writer(path: Path, size: tuple[int, int]) -> Iterator[Callable[[Pixels, float | None], None]]:
    """Yield a function that appends RGB pixels, at a time in seconds, to an H.264 MP4 of `size` at `path`.

    Pixels of another size are scaled to fit. After any exception the file is playable and has every appended frame,
    except that a failed write loses the frames that are still buffered. Without frames, no file is written.
    """
    writer = _VideoWriter(path, size)
    # Python runs signal handlers only in the main thread, so none can interrupt the encoder or the final rename.
    with ThreadPoolExecutor(1, "tallyrt-write") as executor:
        try:
            yield lambda pixels, time: executor.submit(writer.write_frame, pixels, time).result()
        finally:
            executor.submit(writer.close).result()


class _VideoWriter:
    """Encodes frames into a temporary file, which `close` renames to `path`."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._av, self._path, self._size = import_extra("av", "video"), path, size
        self._exit_stack = ExitStack()
        self._stream: Any = None
        self._last_pts: int | None = None

    def write_frame(self, pixels: Pixels, time: float | None) -> None:
        """Append `pixels` at `time` seconds."""
        if pixels.shape[1::-1] != self._size:
            pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), self._size))
        padded = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge")
        pts = round((time or 0) * _OUTPUT_TICKS_PER_SECOND)
        if self._last_pts is not None and pts <= self._last_pts:  # timestamps must increase
            pts = self._last_pts + _OUTPUT_TICKS_PER_SECOND // _DEFAULT_FRAME_RATE
        av_frame = self._av.VideoFrame.from_ndarray(padded, format="rgb24")
        av_frame.pts, av_frame.time_base = pts, Fraction(1, _OUTPUT_TICKS_PER_SECOND)
        self._last_pts = pts
        with self._convert_errors():
            if self._stream is None:
                self._open_stream()
            self._stream.container.mux(self._stream.encode(av_frame))

    def close(self) -> None:
        """Flush the encoder and rename the file. After a failed write, a file without a whole frame is deleted."""
        if self._stream is None:
            return
        with self._exit_stack:
            try:
                with self._convert_errors(), self._stream.container as container:
                    container.mux(self._stream.encode())
            except Error:
                with closing(read_video(self._stream.container.name)) as frames:
                    if next(frames).error is None:
                        self._exit_stack.close()  # renames the file, which the exception would delete
                raise

    def _open_stream(self) -> None:
        temporary_path = self._exit_stack.enter_context(write_atomically(self._path))
        container = self._av.open(str(temporary_path.absolute()), "w", format="mp4", container_options=_MP4_OPTIONS)
        container.metadata["comment"] = OVERLAY_SIGNATURE
        self._stream = container.add_stream("libx264", _DEFAULT_FRAME_RATE, {"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in self._size)  # 4:2:0 chroma needs even sides
        codec.time_base = Fraction(1, _OUTPUT_TICKS_PER_SECOND)

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            raise Error(f"cannot write {self._path}: {error.strerror}") from error
