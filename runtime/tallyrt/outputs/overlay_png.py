"""Overlay PNG files, whose metadata distinguishes them from a user's images."""

from __future__ import annotations

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tallyrt.utils.files import write_atomically

from .paths import has_signature

OVERLAY_SIGNATURE = "tallyrt overlay"
"""The `Software` text of an overlay PNG, and the `comment` of an overlay MP4."""

_PNG_HEADER_PATTERN = rb"\A\x89PNG.{33}tEXtSoftware\x00" + OVERLAY_SIGNATURE.encode()  # the chunk after IHDR


def save_overlay_png(overlay: Image.Image, path: Path) -> None:
    """Write `overlay` to `path` atomically, with `OVERLAY_SIGNATURE` in its metadata."""
    metadata = PngInfo()
    metadata.add_text("Software", OVERLAY_SIGNATURE)
    with write_atomically(path) as temporary_path:
        overlay.save(temporary_path, "PNG", compress_level=1, pnginfo=metadata)


def is_overlay_png(path: Path) -> bool:
    """Return whether `save_overlay_png` wrote the file at `path`."""
    return has_signature(path, _PNG_HEADER_PATTERN)
