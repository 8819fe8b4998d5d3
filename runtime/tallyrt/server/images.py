"""Decoding uploaded images, and encoding images that any browser can display."""

from __future__ import annotations

import base64
import io
from typing import IO

from PIL import Image, UnidentifiedImageError
from starlette.exceptions import HTTPException

from tallyrt.core.images import Pixels, decode_file
from tallyrt.errors import ImageError, format_exception_message

# A subset of Pillow's formats: it runs Ghostscript on EPS, and decodes an icon while it opens it.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "JPEG2000", "PPM")
_MAX_PREVIEW_SIDE = 2048


def decode_upload(file: IO[bytes], max_megapixels: float) -> Pixels:
    """Return the upright RGB pixels of an upload. The size is checked from the header, before any pixel is decoded.

    Raises `HTTPException` for an image that is too large (413) or in another format (415), and `ImageError` for one
    that is damaged or holds several images.
    """
    Image.init()
    formats = [name for name in _PILLOW_FORMATS if name in Image.OPEN]
    try:
        return decode_file(file, formats, max_megapixels * 1e6)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"the image is above the limit of {max_megapixels:g} megapixels") from None
    except UnidentifiedImageError:
        format_names = ", ".join([*formats, "TIFF", "HEIC"])
        raise HTTPException(415, f"the file is not an image in one of these formats: {format_names}") from None
    except MemoryError:
        raise
    except Exception as error:  # parsers and codecs raise arbitrary exceptions for a damaged file
        raise ImageError(f"cannot read the image: {format_exception_message(error)}") from error


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL. A large image is first downscaled in place."""
    image.thumbnail((_MAX_PREVIEW_SIDE, _MAX_PREVIEW_SIDE))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
