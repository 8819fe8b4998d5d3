"""Decoding the main video track of an open PyAV container into pixels as a player displays them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from tallyrt.core.images import Pixels, read_image
from tallyrt.errors import ImageError

TRUNCATION_MESSAGE = "it ends early, so it is truncated or damaged"
_DURATION_TOLERANCE_SECONDS = 1.0
_MAX_TIMESTAMP_GAP_SECONDS = 3600  # a longer gap is a clock reset, which FFmpeg takes for a 26-hour wraparound
_MAX_PIXEL_ASPECT_RATIO = 16
_PIXEL_ASPECT_TOLERANCE = 0.01  # scaling a video to even sides leaves ratios such as 1281:1280


@dataclass(frozen=True)
class DecodedFrame:
    """Display `pixels`, or None if the frame is damaged, with its timestamp and its duration in seconds.

    `starts_timeline` is set if `time` is unrelated to the timestamps of earlier frames.
    """

    pixels: Pixels | None = None
    time: float | None = None
    duration: float = 0.0
    starts_timeline: bool = False


def decode_video(av: Any, container: Any, is_local: bool) -> Iterator[DecodedFrame]:
    """Yield the frames of the main video track. Raises `ImageError` if it has no decoder, or the data ends early."""
    if (stream := _select_video_stream(av, container)) is None:
        return
    if (codec := stream.codec_context) is None:
        raise ImageError("FFmpeg has no decoder for its video codec")
    converter = _DisplayConverter(av, stream)
    allows_clock_resets = container.format.flags & av.format.Flags.ts_discont.value
    end_time, end_offset, last_key_frame_dts, starts_timeline = 0.0, 0, None, True

    def decode_packet(packet: Any) -> Iterator[DecodedFrame]:
        nonlocal starts_timeline
        try:
            av_frames = codec.decode(packet)
        except av.InvalidDataError:
            av_frames = [None]
        for av_frame in av_frames:
            if av_frame is None or av_frame.is_corrupt:
                yield DecodedFrame()
                continue
            time = None if av_frame.pts is None else float(av_frame.pts * stream.time_base)
            duration = float(av_frame.duration * stream.time_base)
            yield DecodedFrame(converter.convert_frame(av_frame), time, duration, starts_timeline)
            starts_timeline &= time is None

    last_dts_by_stream: dict[int, int] = {}
    for packet in container.demux():
        if packet.pts is not None:  # of any stream, because the audio may be longer than the video
            duration = _estimate_packet_duration(packet, last_dts_by_stream.get(packet.stream.index))
            end_time = max(end_time, float(packet.pts * packet.time_base) + duration)
            last_dts_by_stream[packet.stream.index] = packet.dts
        if packet.stream.index != stream.index or not packet.size:  # an empty packet would end the decoding
            continue
        if allows_clock_resets and packet.is_keyframe and packet.dts is not None:
            gap_seconds = None if last_key_frame_dts is None else (packet.dts - last_key_frame_dts) * stream.time_base
            is_clock_reset = gap_seconds is not None and not 0 < gap_seconds < _MAX_TIMESTAMP_GAP_SECONDS
            if is_clock_reset or _changes_mpeg2_size(codec, packet):
                yield from decode_packet(None)  # the decoder may discard its delayed frames otherwise
                codec.flush_buffers()
            starts_timeline, last_key_frame_dts = starts_timeline or is_clock_reset, packet.dts
        end_offset = (packet.pos or 0) + packet.size
        yield from decode_packet(packet)
    yield from decode_packet(None)
    if _ends_early(av, container, end_time, end_offset, is_local):
        raise ImageError(TRUNCATION_MESSAGE)


def _estimate_packet_duration(packet: Any, previous_dts: int | None) -> float:
    """Return the duration in seconds. A video packet without one, as in FLV, lasts for one frame interval."""
    if packet.duration or packet.stream.type != "video":
        return float((packet.duration or 0) * packet.time_base)
    if previous_dts is None or packet.dts is None:
        return float(1 / rate) if (rate := packet.stream.average_rate) else 0.0
    return float(max(0, packet.dts - previous_dts) * packet.time_base)


def _changes_mpeg2_size(codec: Any, packet: Any) -> bool:
    """Return whether `packet` starts with an MPEG-2 sequence header whose frame size differs from that of `codec`."""
    header = bytes(memoryview(packet)[:7])
    is_sequence_header = codec.name == "mpeg2video" and header.startswith(b"\0\0\1\xb3")
    return is_sequence_header and divmod(int.from_bytes(header[4:]), 1 << 12) != (codec.width, codec.height)


def _ends_early(av: Any, container: Any, end_time: float, end_offset: int, is_local: bool) -> bool:
    """Return whether the packets, which end at `end_time` seconds and `end_offset` bytes, are fewer than declared."""
    format_name = container.format.name.split(",")[0]
    if format_name == "yuv4mpegpipe":  # it has only frames, and FFmpeg drops a partial one
        return bool(end_offset < (container.size or 0))
    # Other formats have estimated durations. The box sizes of a local MP4 are more reliable than its duration.
    declares_duration = format_name in ("flv", "matroska", "mxf", "rtsp") or (format_name == "mov" and not is_local)
    return declares_duration and end_time + _DURATION_TOLERANCE_SECONDS < (container.duration or 0) / av.time_base


def _select_video_stream(av: Any, container: Any) -> Any:
    """Return the full-length video stream with the most pixels, or None. Cover art and thumbnails do not qualify."""
    disposition = av.stream.Disposition
    picture_flags = disposition.attached_pic | disposition.timed_thumbnails
    streams = [stream for stream in container.streams.video if not stream.disposition & picture_flags]
    max_duration = max(map(_get_stream_duration, streams), default=0)

    def rank_stream(stream: Any) -> tuple[bool, bool, int, bool]:
        codec = stream.codec_context
        is_still = stream.frames == 1 or stream.disposition & disposition.still_image
        is_short = 0 < _get_stream_duration(stream) < max_duration / 2
        pixel_count = codec.width * codec.height if codec else 0
        return not is_still, not is_short, pixel_count, bool(stream.disposition & disposition.default)

    return max(streams, key=rank_stream, default=None)


def _get_stream_duration(stream: Any) -> float:
    """Return the duration in seconds, or 0 if it is unknown. Matroska has it in a tag."""
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3])
    return float((stream.duration or 0) * stream.time_base)


class _DisplayConverter:
    """Converts the frames of `stream` to RGB, and applies their pixel aspect ratio and their display matrix."""

    def __init__(self, av: Any, stream: Any) -> None:
        self._reformatter, self._codec = av.video.reformatter.VideoReformatter(), stream.codec_context
        self._aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._has_container_ratio = self._aspect_ratio != float(self._codec.sample_aspect_ratio or 1)
        self._rotation: int | None = None
        self._is_mirrored = False

    def convert_frame(self, av_frame: Any) -> Pixels:
        """Return upright, square pixels. One side is stretched, so that no detail is lost."""
        if av_frame.key_frame and not self._has_container_ratio:  # the ratio in the bitstream can change
            self._aspect_ratio = float(self._codec.sample_aspect_ratio or 1)
        width, height, ratio = av_frame.width, av_frame.height, self._aspect_ratio
        if not 1 / _MAX_PIXEL_ASPECT_RATIO <= ratio <= _MAX_PIXEL_ASPECT_RATIO:
            raise ImageError(f"its pixel aspect ratio {ratio:g} exceeds the limit of {_MAX_PIXEL_ASPECT_RATIO}:1")
        if abs(ratio - 1) > _PIXEL_ASPECT_TOLERANCE:
            width, height = round(width * max(ratio, 1)), round(height / min(ratio, 1))
        pixel_format = _select_pixel_format(av_frame.format)
        pixels = self._reformatter.reformat(av_frame, width, height, pixel_format).to_ndarray()
        if pixels.dtype != np.uint8:
            pixels = read_image(pixels)
        if av_frame.rotation != self._rotation:  # not for each frame: `side_data` creates a reference cycle
            self._rotation, self._is_mirrored = av_frame.rotation, _is_mirrored(av_frame)
        if self._is_mirrored:  # any mirroring is a vertical flip followed by a rotation
            pixels = pixels[::-1]
        quarter_turns = round(av_frame.rotation / 90)
        if abs(av_frame.rotation - 90 * quarter_turns) > 1:
            return np.array(Image.fromarray(pixels).rotate(av_frame.rotation, Image.Resampling.BICUBIC, expand=True))
        return np.ascontiguousarray(np.rot90(pixels, quarter_turns))


def _select_pixel_format(source_format: Any) -> str:
    """Return the format to convert to. Gray and RGB of over 8 bits keep their depth: they may use part of the range."""
    is_gray = source_format.name.startswith(("gray", "ya"))
    if (is_gray or source_format.is_rgb) and source_format.components[0].bits > 8:
        return "gray16le" if is_gray else "rgb48le"
    return "rgb24"


def _is_mirrored(av_frame: Any) -> bool:
    if (side_data := av_frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    return bool(np.linalg.det(np.frombuffer(side_data, np.int32).reshape(3, 3)[:2, :2]) < 0)
