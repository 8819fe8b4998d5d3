"""Chooses the decoder of an image file by its signature, and checks the header before any pixel is decoded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import IO, Protocol

from PIL import Image, ImageFile, TiffImagePlugin

from tallyrt.errors import ImageError, format_exception_message

from .arrays import Pixels
from .pillow import PillowDecoder, check_single_frame, convert_pil_image

_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_SIGNATURE_BYTES = 40  # includes the compatible brands, by which an AVIF file may identify itself


class Decoder(Protocol):
    """An image file whose header has been read."""

    @property
    def pixel_count(self) -> int:
        """The number of pixels that `decode` allocates."""

    def get_upright_size(self) -> tuple[int, int]:
        """Return `(width, height)` after the orientation is applied."""

    def decode(self) -> Pixels:
        """Return the upright RGB pixels."""


def open_file(file: IO[bytes], pillow_formats: Sequence[str] | None = None) -> Decoder:
    """Read the header of a TIFF, a HEIC, or a file in one of `pillow_formats` (default: all)."""
    file.seek(0)
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    if signature[:4] in TiffImagePlugin.PREFIXES:
        from .tiff import TiffDecoder

        return TiffDecoder(file)
    if signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS and b"avi" not in signature:
        return PillowDecoder(_open_heif(file))
    return PillowDecoder(Image.open(file, formats=None if pillow_formats is None else tuple(pillow_formats)))


def decode_file(file: IO[bytes], pillow_formats: Sequence[str] | None = None, max_pixels: float = math.inf) -> Pixels:
    """Return the upright RGB pixels of a file that holds one image.

    Raises `DecompressionBombError` above `max_pixels` or Pillow's limit, `UnidentifiedImageError` for a format that
    `open_file` does not accept, and `ImageError` or the decoder's own exception for an unusable or damaged file.
    """
    decoder = open_file(file, pillow_formats)
    max_pixels = min(max_pixels, 2 * (Image.MAX_IMAGE_PIXELS or math.inf))
    if decoder.pixel_count > max_pixels:
        raise Image.DecompressionBombError(f"its {decoder.pixel_count} pixels exceed the limit of {max_pixels:.0f}")
    return decoder.decode()


def decode_open_image(image: Image.Image) -> Pixels:
    """Decode a PIL image. One that was only opened stands for its whole file, and gives the same result as its path."""
    if not isinstance(image, ImageFile.ImageFile):
        return convert_pil_image(image)
    if image.fp is None and image.tile:
        raise ImageError("its file was closed before its pixels were loaded")
    if image.fp is not None and image.tell() == 0:
        check_single_frame(image)
        if image.format in ("PNG", "TIFF", "PPM", "JPEG2000", "AVIF") and image.tile:
            return decode_file(image.fp)
    return convert_pil_image(image)


def _open_heif(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open with the plugin's class, which leaves the application's registry of Pillow formats unchanged."""
    try:
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    except ImportError as error:
        raise ImageError(f"a HEIC file needs tallyrt's `heic` extra ({format_exception_message(error)})") from error
    except SyntaxError as error:
        raise ImageError(f"the HEIC file is damaged: {format_exception_message(error)}") from error
