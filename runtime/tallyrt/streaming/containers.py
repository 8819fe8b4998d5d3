"""Finding where the recordings in a video file begin and end.

FFmpeg reports most truncated files as a normal end of file, and skips a concatenated recording that has its own header
or stream identifiers. Both are evident from the container's chunk headers, which are all that this module parses.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_MAX_HEADER_BYTES = 27 + 255  # an Ogg page header, which is the longest
_SCAN_BLOCK_BYTES = 1 << 20
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_TS_PACKET_BYTES = 188
_TS_PACKET_STRIDES = (188, 192, 204)  # plain, with M2TS timestamps, and with error correction
_TS_SYNC_BYTE, _TS_SYNC_CHECK_BYTES = 0x47, 8 * _TS_PACKET_BYTES
_TS_VIDEO_STREAM_TYPES = {0x01, 0x02, 0x10, 0x1B, 0x24, 0x33, 0xEA}  # MPEG-1, 2 and 4, H.264, HEVC, VVC and VC-1
# A packet that starts a program association table (PAT, table 0) or a program map table (PMT, table 2).
_TS_TABLE_PATTERN = re.compile(
    rb"\x47[\x40-\x5f].(?:[\x10-\x1f]|[\x30-\x3f](?:\x00|.[\x00\x80]\xff*))\x00"
    rb"(?P<table_id>[\x00\x02])(?P<length>[\xb0-\xb3].)(?P<program>..)[\xc0-\xff]\x00\x00",
    re.DOTALL,
)
_ASF_HEADER_GUID = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_OBJECT_GUIDS = (
    _ASF_HEADER_GUID,
    bytes.fromhex("3626b2758e66cf11a6d900aa0062ce6c"),  # Data
    bytes.fromhex("90080033b1e5cf1189f400a0c90349cb"),  # Simple Index
    bytes.fromhex("d329e2d6da35d111903400a0c90349be"),  # Index
)


@dataclass(frozen=True)
class FileLayout:
    """The byte offset at which each recording in a file starts, and whether any of them is incomplete."""

    start_offsets: tuple[int, ...] = (0,)
    is_truncated: bool = False


def read_file_layout(path: Path) -> FileLayout:
    """Return the layout of a regular file. An unknown container format counts as one complete recording."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_TS_SYNC_CHECK_BYTES)
        data_end = _find_zero_padding_offset(file, file_size)
        for pattern, get_chunk_size in _CHUNK_FORMATS.items():
            if match := re.match(pattern, head, re.DOTALL):
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    return _ChunkParser(data, match, get_chunk_size).read_layout(data_end)
        if head.startswith(_JPEG_START):  # Motion JPEG without a container
            tail = _read_tail(file, data_end, _SCAN_BLOCK_BYTES)
            return FileLayout(is_truncated=tail.rfind(_JPEG_END) <= tail.rfind(_JPEG_START))
        if not _list_ts_remainders(head):
            return FileLayout()
        has_padding = file_size - data_end > max(_TS_PACKET_STRIDES)  # a packet can end with zeros
        remainders = _list_ts_remainders(_read_tail(file, data_end if has_padding else file_size, _TS_SYNC_CHECK_BYTES))
        is_truncated = bool(remainders) and all(0 < remainder < _TS_PACKET_BYTES for remainder in remainders)
        if has_padding:  # zeros that fill a whole number of packets are preallocated space
            is_truncated |= any(
                file_size % stride == 0 and _list_ts_remainders(head, (stride,)) for stride in _TS_PACKET_STRIDES
            )
        return FileLayout((0, *_find_ts_program_changes(file)), is_truncated)


def _read_tail(file: BinaryIO, end_offset: int, max_bytes: int) -> bytes:
    """Return at most `max_bytes` that end at `end_offset`."""
    return file.read(end_offset - file.seek(max(0, end_offset - max_bytes)))


def _find_zero_padding_offset(file: BinaryIO, file_size: int) -> int:
    """Return the offset after the last nonzero byte."""
    for end_offset in range(file_size, 0, -_SCAN_BLOCK_BYTES):
        if block := _read_tail(file, end_offset, _SCAN_BLOCK_BYTES).rstrip(b"\0"):
            return max(0, end_offset - _SCAN_BLOCK_BYTES) + len(block)
    return 0


@dataclass(frozen=True)
class _ChunkParser:
    """Parses the chunk headers in `data`. `first_match` is the match of the format's pattern at offset 0."""

    data: mmap.mmap
    first_match: re.Match[bytes]
    get_chunk_size: Callable[[bytes], int]

    def read_layout(self, data_end: int) -> FileLayout:
        """Return the layout of a file that has only zeros from the offset `data_end`."""
        start_offsets: list[int] = []
        start_offset: int | None = 0
        is_truncated, end_offset = False, 0
        while start_offset is not None:
            is_truncated |= start_offset < end_offset
            signature_offsets, end_offset = self._follow_chunks(start_offset)
            start_offsets += signature_offsets
            start_offset = self._find_next_recording(start_offsets[-1], end_offset)
        is_truncated |= end_offset > len(self.data) or _is_asf_zero_filled(
            self.data, start_offsets[-1], end_offset, data_end
        )
        return FileLayout(tuple(start_offsets), is_truncated)

    def _read_header(self, offset: int) -> bytes:
        return self.data[offset : offset + _MAX_HEADER_BYTES].ljust(_MAX_HEADER_BYTES, b"\0")

    def _match_signature(self, header: bytes) -> bytes | None:
        return match["signature"] if (match := self.first_match.re.match(header)) else None

    def _follow_chunks(self, offset: int) -> tuple[list[int], int]:
        """Return the start offsets of the contiguous recordings from `offset`, and the end offset of the last chunk."""
        start_offsets, follows_signature = [offset], True
        while offset < len(self.data):
            header = self._read_header(offset)
            has_signature = bool(self._match_signature(header))
            if has_signature and not follows_signature:
                start_offsets.append(offset)
            if not (chunk_size := self.get_chunk_size(header)):
                break
            offset, follows_signature = offset + chunk_size, has_signature
        return start_offsets, offset

    def _find_next_recording(self, start_offset: int, end_offset: int) -> int | None:
        """Return the offset of the recording after the one whose chunks span `start_offset` to `end_offset`, or None.

        It follows padding or a trailer, or starts before `end_offset` if the previous recording is truncated.
        """
        if end_offset == len(self.data) or not self.first_match["signature"]:
            return None
        prefix, prefix_offset = self.first_match["signature"][:4], self.first_match.start("signature")
        offset = start_offset
        while (offset := self.data.find(prefix, offset + prefix_offset + 1) - prefix_offset) >= 0:
            header = self._read_header(offset)
            if not (signature := self._match_signature(header)) or not (chunk_size := self.get_chunk_size(header)):
                continue
            if len(signature) == len(prefix) and not self.get_chunk_size(self._read_header(offset + chunk_size)):
                continue  # 4 bytes also match by chance
            next_end_offset = self._follow_chunks(offset)[1]
            if next_end_offset > end_offset or next_end_offset == len(self.data):  # otherwise it is an embedded file
                return offset
        return None


def _is_asf_zero_filled(data: mmap.mmap, start_offset: int, end_offset: int, data_end: int) -> bool:
    """Return whether the zeros from `data_end` replace a whole packet, or the index, of an ASF recording."""
    if data[start_offset : start_offset + 16] != _ASF_HEADER_GUID or data_end > end_offset:
        return False
    if (offset := data.find(_ASF_FILE_PROPERTIES_GUID, start_offset, end_offset)) < 0:
        return False
    declared_size, flags, packet_size = (
        int.from_bytes(data[offset + start : offset + end], "little") for start, end in ((40, 48), (88, 92), (96, 100))
    )
    is_broadcast = flags & 1  # `declared_size` is invalid
    return not is_broadcast and (
        end_offset < start_offset + declared_size <= len(data) or 0 < packet_size <= end_offset - data_end
    )


def _get_mp4_box_size(header: bytes) -> int:
    if not re.match(rb"[fs]typ|moo[vf]|mdat|free|skip|wide|uuid|meta|udta|sidx|mfra|emsg|prft", header[4:8]):
        return 0
    size = int.from_bytes(header[:4])
    return int.from_bytes(header[8:16]) if size == 1 else size


def _get_matroska_element_size(header: bytes) -> int:
    # The top-level elements all have IDs of 4 bytes. The others are Void, CRC-32, and the children of a Cluster.
    if not (element_id := re.match(rb"[\x10-\x1f]...(?=[^\0])|[\xec\xbf\xe7\xa3\xa0\xa7\xab](?=[^\0])", header, re.S)):
        return 0
    size_length = 9 - header[element_id.end()].bit_length()
    header_size, unknown_size = element_id.end() + size_length, (1 << 7 * size_length) - 1
    size = int.from_bytes(header[element_id.end() : header_size]) & unknown_size
    return header_size + (0 if size == unknown_size else size)  # continue with the children of a streamed element


def _get_avi_chunk_size(header: bytes) -> int:
    if not re.match(rb"RIFF|LIST|JUNK|idx1|ix\d\d|\d\d(d[bc]|wb)", header):
        return 0
    size = int.from_bytes(header[4:8], "little")
    if header.startswith((b"RIFF", b"LIST")) and size in (0, 0xFFFFFFFF):  # streamed: continue with the children
        return 12
    return 8 + size + size % 2


def _get_asf_object_size(header: bytes) -> int:
    return int.from_bytes(header[16:24], "little") if header.startswith(_ASF_OBJECT_GUIDS) else 0


def _get_flv_tag_size(header: bytes) -> int:
    if header.startswith(b"FLV"):
        return int.from_bytes(header[5:9]) + 4
    return 11 + int.from_bytes(header[1:4]) + 4 if header[0] in (8, 9, 18) else 0  # audio, video or script data


def _get_ogg_page_size(header: bytes) -> int:
    return 27 + header[26] + sum(header[27 : 27 + header[26]]) if header.startswith(b"OggS") else 0


def _get_mxf_triplet_size(header: bytes) -> int:
    if not header.startswith(b"\x06\x0e\x2b\x34"):
        return 0
    size_length = header[16] - 0x80
    return 17 + (header[16] if size_length < 0 else size_length + int.from_bytes(header[17 : 17 + size_length]))


def _get_program_stream_packet_size(header: bytes) -> int:
    if header.startswith(b"\0\0\1\xba"):  # the pack header of MPEG-2 or MPEG-1
        return 14 + (header[13] & 7) if header[4] & 0x40 else 12
    return 6 + int.from_bytes(header[4:6]) if re.match(rb"\0\0\x01[\xbb-\xff]", header) else 0


# By the pattern at the start of a file, the function that returns a chunk's size, or 0 for an unknown header.
# The group `signature` matches only at the start of a recording.
_CHUNK_FORMATS: dict[bytes, Callable[[bytes], int]] = {
    rb"....(?:(?P<signature>ftyp)|moov|mdat|wide|free)": _get_mp4_box_size,
    rb"(?P<signature>\x1a\x45\xdf\xa3).{,64}(?:matroska|webm)": _get_matroska_element_size,
    rb"(?P<signature>RIFF....AVI )": _get_avi_chunk_size,
    rb"(?P<signature>%b)" % re.escape(_ASF_HEADER_GUID): _get_asf_object_size,
    rb"(?P<signature>FLV\x01).\0\0\0": _get_flv_tag_size,
    rb"(?P<signature>OggS\0\x02)": _get_ogg_page_size,
    rb"(?P<signature>\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02\x01\x01\x02)": _get_mxf_triplet_size,
    # The first pack of a recording usually has a clock reference of zero.
    rb"\0\0\x01\xba(?P<signature>\x44\0\x04\0\x04\x01|\x21\0\x01\0\x01)?": _get_program_stream_packet_size,
}


def _list_ts_remainders(data: bytes, strides: tuple[int, ...] = _TS_PACKET_STRIDES) -> list[int]:
    """Return the byte count after the last whole stride, for each alignment of transport packets that fits `data`."""
    return [
        (len(data) - start) % stride
        for stride in strides
        for start in range(stride)
        if set(data[start::stride]) == {_TS_SYNC_BYTE} and len(data) > start + 2 * stride
    ]


def _find_ts_program_changes(file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each PAT from which all programs, or a program's video PIDs or codecs, are new."""
    entries_by_table: dict[bytes, set[bytes]] = {}
    pat_offset = start_offset = 0
    for offset, program, body in _read_ts_tables(file):
        if program:
            entries = set(_parse_video_streams(body))
        else:
            pat_offset = offset
            entries = {body[index : index + 4] for index in range(0, len(body), 4) if any(body[index : index + 2])}
        if not entries:
            continue
        if entries.isdisjoint(entries_by_table.get(program, entries)) and pat_offset > start_offset:
            yield (start_offset := pat_offset)
            entries_by_table = {b"": entries_by_table.get(b"", set())}
        entries_by_table[program] = entries


def _read_ts_tables(file: BinaryIO) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the offset, the program number (empty for a PAT) and the body, within its first packet, of each table."""
    block_offset = file.seek(0)
    while block := file.read(_SCAN_BLOCK_BYTES + _TS_PACKET_BYTES):
        for match in _TS_TABLE_PATTERN.finditer(block):
            body_end = match.end("length") + (int.from_bytes(match["length"]) & 0xFFF) - 4  # without the CRC
            if match.start() < _SCAN_BLOCK_BYTES and match.start() + _TS_PACKET_BYTES <= len(block):
                body = block[match.end() : min(body_end, match.start() + _TS_PACKET_BYTES)]
                yield block_offset + match.start(), match["program"] if any(match["table_id"]) else b"", body
        block_offset = file.seek(block_offset + _SCAN_BLOCK_BYTES)


def _parse_video_streams(pmt_body: bytes) -> Iterator[bytes]:
    """Yield the stream type and the PID, as 3 bytes, of each video stream in a PMT."""
    index = 4 + (int.from_bytes(pmt_body[2:4]) & 0xFFF)
    while index + 5 <= len(pmt_body):
        if pmt_body[index] in _TS_VIDEO_STREAM_TYPES:
            yield pmt_body[index : index + 3]
        index += 5 + (int.from_bytes(pmt_body[index + 3 : index + 5]) & 0xFFF)
