"""Classifying and expanding sources: image and video files, directories, globs, URLs and camera devices."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from tallyrt.errors import ImageError, format_exception_message

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_IMAGE_SUFFIXES = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tga tif tiff webp"
_VIDEO_SUFFIXES = "3gp avi flv h264 h265 hevc m2ts m4v mjpeg mkv mov mp4 mpeg mpg mts mxf ogv ts webm wmv y4m"
# `pathlib` reduces the two slashes of a URL to one.
_URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+://|\b(?:rtsps?|rtmps?|https?):/)(.*@)?(.*)", re.IGNORECASE | re.DOTALL)
# Any text can be a token, so a path segment is public only if it consists of these words and of short numbers.
_PUBLIC_WORDS = (
    "amp|api|av|axis|bin|cam|camera|cgi|ch|channel|channels|h|hls|index|isapi|live|m3u|main|media|mjpeg|mjpg|mp|"
    "onvif|playlist|preview|profile|realmonitor|sdp|smp|stream|streaming|sub|track|ts|video"
)
_PUBLIC_SEGMENT = rf"(?:(?:{_PUBLIC_WORDS})(?:\d{{1,3}})?[._-]?|(?<=[/._-])\d{{1,3}}(?!\d)[._-]?){{0,5}}"
_DIGEST_BYTES = 5
_PUBLIC_LOCATION_PATTERN = re.compile(
    rf"[\w.:%\[\]-]*(?:/(?:redacted-[0-9a-f]{{{2 * _DIGEST_BYTES}}}|{_PUBLIC_SEGMENT})(?=[/?#]|$))*", re.IGNORECASE
)


def is_url(source: str) -> bool:
    """Return whether `source` starts with `scheme://`."""
    return _URL_PATTERN.match(source) is not None


def is_device(source: str) -> bool:
    """Return whether `source` is the path of a Video4Linux camera."""
    return source.startswith(("/dev/video", "/dev/v4l/"))


def is_video(source: str) -> bool:
    """Return whether `source` is a URL, a camera device, or a file with a video suffix."""
    return is_url(source) or is_device(source) or _has_suffix(source, _VIDEO_SUFFIXES)


def get_source_key(source: str | os.PathLike[str]) -> str:
    """Return the normalized absolute path, which identifies a file however a later run spells it."""
    return os.path.abspath(source)  # noqa: PTH100 (`Path.resolve` would follow symbolic links)


def redact_url(source: str) -> str:
    """Return a URL without the parts that may contain a secret, and any other source unchanged.

    The login is removed. The query, and the path from its first unconventional segment or an RTMP stream key on, become
    `redacted-DIGEST`, so that different cameras keep different names. Text before the URL, such as a quote, is kept.
    """
    if not (match := _URL_PATTERN.search(source)) or match[1] == "file://" or "/" in source[: match.start()]:
        return source
    scheme, login, location = match.groups("")
    prefix = source[: match.end(1)]
    if re.search(r"[/?#]", login):  # the @ may be within a secret in the path or the query
        return prefix + _hash_location(login + location)
    public_match = _PUBLIC_LOCATION_PATTERN.match(location)
    public_part = public_match[0] if public_match else ""
    if scheme.lower().startswith("rtmp") and "/redacted-" not in public_part:
        public_part = "/".join(public_part.split("/")[:2])  # the host and the application
    return prefix + (location if public_part == location else f"{public_part.rstrip('/')}/{_hash_location(location)}")


def _hash_location(location: str) -> str:
    """Return a name for `location`. To hinder guessing, the hash is slow, and omits recognizable passwords."""
    identity = re.sub(r"(pass(?:word|wd)?|pwd)=[^&;_/]*", "", location, flags=re.IGNORECASE)
    digest = hashlib.scrypt(os.fsencode(identity), salt=b"tallyrt", n=2**13, r=8, p=1, dklen=_DIGEST_BYTES)
    return f"redacted-{digest.hex()}"


def list_sources(sources: Sources) -> list[str]:
    """Return `sources` with each directory and glob replaced by its sorted files.

    Any other source is kept, and fails only when it is read. Raises `ImageError` for a source that is not a string or
    a path, and for a directory that is unreadable or has no images or videos.
    """
    names = [sources] if isinstance(sources, str | os.PathLike) or not isinstance(sources, Iterable) else list(sources)
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise ImageError("a source must be a path, a glob or a URL, such as /dev/video0; `Counter.count` takes pixels")
    return [file for name in names for file in _expand_source(os.fspath(name))]


def _expand_source(source: str) -> list[str]:
    # os.path, unlike pathlib, does not normalize a name, and returns False for one that is empty or too long.
    if os.path.isdir(source):  # noqa: PTH112
        if not (files := sorted(_find_media_files(source))):
            raise ImageError(f"the directory {source} holds no images or videos")
        return files
    if is_url(source) or os.path.lexists(source):
        return [source]
    return sorted(filter(os.path.isfile, glob.iglob(source, recursive=True))) or [source]  # noqa: PTH207


def _find_media_files(directory: str) -> Iterator[str]:
    """Yield the images and videos under `directory`, without hidden files and directories."""

    def raise_listing_error(error: OSError) -> NoReturn:
        raise ImageError(f"cannot list {error.filename}: {format_exception_message(error)}")

    for parent, subdirectories, files in os.walk(directory, onerror=raise_listing_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for name in files:
            if not name.startswith(".") and _has_suffix(name, f"{_IMAGE_SUFFIXES} {_VIDEO_SUFFIXES}"):
                yield str(Path(parent, name))


def _has_suffix(name: str, suffixes: str) -> bool:
    return Path(name).suffix[1:].lower() in suffixes.split()
