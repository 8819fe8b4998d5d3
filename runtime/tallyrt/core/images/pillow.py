"""Decodes images with Pillow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from tallyrt.errors import ImageError

from .arrays import Pixels, check_alpha, composite_on_white, convert_array, convert_channels

# The first frame of an MPO is the photograph, and the others are previews or gain maps. That of a PSD merges its
# layers. `TiffDecoder` distinguishes a TIFF's pages from its reduced copies.
_FORMATS_WITH_AUXILIARY_FRAMES = ("MPO", "PSD", "TIFF")
_STRIP_PIXEL_COUNT = 2**18
_JPEG2000_CODESTREAM_START = b"\xff\x4f\xff\x51"
_BYTE_SWAPPED_RAW_MODES = {  # N is the native byte order, which is little-endian
    f"{mode};16{order}": f"{mode};16{other}" for mode in ("RGB", "RGBA") for order, other in ("BL", "LB", "NB")
}


@dataclass(frozen=True)
class PillowDecoder:
    """An image opened from a file object: given a path, Pillow memory-maps a raw TIFF and corrupts a rotated one."""

    image: ImageFile.ImageFile
    no_data_value: float | None = None

    @property
    def pixel_count(self) -> int:
        """The number of pixels that `decode` allocates."""
        return self.image.width * self.image.height

    def get_upright_size(self) -> tuple[int, int]:
        """Return `(width, height)` after the orientation is applied."""
        width, height = self.image.size
        is_transposed = self.image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if is_transposed else (width, height)

    def decode(self) -> Pixels:
        """Return the upright RGB pixels. Raises `ImageError` if the file holds several frames."""
        check_single_frame(self.image)
        _check_truncated_range(self.image)
        samples = _decode_16_bit_color(self.image)
        if samples is None:
            return convert_pil_image(self.image, self.no_data_value)
        alpha = samples[..., 3] if samples.shape[2] == 4 else None
        if alpha is not None and self.image.format == "TIFF":
            check_alpha(alpha)
        return convert_channels(samples[..., :3], alpha, no_data_value=self.no_data_value)


def check_single_frame(image: Image.Image) -> None:
    """Raise `ImageError` if `image` is an animation or a collection of images."""
    if image.format not in _FORMATS_WITH_AUXILIARY_FRAMES and getattr(image, "is_animated", False):
        raise ImageError(
            f"the {image.format} file holds {getattr(image, 'n_frames', 'several')} frames, not one image: "
            "save each frame as a file, or pass a copy() of each PIL frame"
        )


def convert_pil_image(image: Image.Image, no_data_value: float | None = None) -> Pixels:
    """Return the upright RGB pixels of the current frame of `image`."""
    image.load()  # loading rotates a TIFF and removes its orientation
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # otherwise Pillow copies the image, holding the GIL
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        return convert_channels(np.asarray(image)[..., None], no_data_value=no_data_value)
    if image.has_transparency_data:
        return composite_on_white(image)
    return convert_array(_convert_to_rgb_array(image))


def _convert_to_rgb_array(image: Image.Image) -> Pixels:
    """Convert in strips: Pillow holds the GIL while it copies pixels, which would stall a server's other requests."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXEL_COUNT // max(1, image.width))
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        pixels[top : top + strip_height] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    return pixels


def _decode_16_bit_color(image: ImageFile.ImageFile) -> NDArray[Any] | None:
    """Return the upright RGB or RGBA samples of a 16-bit file, or None for any other file.

    Pillow keeps only the high byte of each sample, which leaves a 12-bit image black.
    """
    arguments = image.tile[0].args if image.tile else None
    is_binary_ppm = image.mode == "RGB" and image.tile and image.tile[0].codec_name == "ppm"
    if is_binary_ppm and isinstance(arguments, tuple) and arguments[-1] > 255:  # the header's maxval
        assert image.fp is not None
        image.fp.seek(image.tile[0].offset)
        samples = np.frombuffer(image.fp.read(6 * image.width * image.height), ">u2")
        return samples.reshape(image.height, image.width, 3).astype(np.uint16)
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    if raw_mode == "LA;16B":  # the four bytes of a pixel fit in RGBA
        return _decode_in_raw_mode(image, "RGBA").view(">u2")[..., [0, 0, 0, 1]]
    if raw_mode not in _BYTE_SWAPPED_RAW_MODES:
        return None
    high, low = (_decode_in_raw_mode(image, mode) for mode in (raw_mode, _BYTE_SWAPPED_RAW_MODES[raw_mode]))
    return high.astype(np.uint16) << 8 | low


def _check_truncated_range(image: ImageFile.ImageFile) -> None:
    """Raise `ImageError` for a deep image whose high 8 bits, which are all that Pillow decodes, are dark."""
    if image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"):
        codestream = _read_after_marker(image, _JPEG2000_CODESTREAM_START)
        format_name, bit_depth = "color JPEG 2000", (int.from_bytes(codestream[38:39]) & 0x7F) + 1  # SIZ's Ssiz
    elif image.format == "AVIF":
        flags = int.from_bytes(_read_after_marker(image, b"av1C")[2:3])
        format_name, bit_depth = "AVIF", {0x40: 10, 0x60: 12}.get(flags & 0x60, 8)  # high_bitdepth and twelve_bit
    else:
        return
    if bit_depth > 8 and np.asarray(image.convert("RGB")).max() < 128:
        raise ImageError(f"the {bit_depth}-bit {format_name} file uses under half of its range: save it as TIFF or PNG")


def _read_after_marker(image: ImageFile.ImageFile, marker: bytes) -> bytes:
    assert image.fp is not None
    image.fp.seek(0)
    return image.fp.read().partition(marker)[2]


def _decode_in_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> Pixels:
    assert image.fp is not None
    reopened = Image.open(image.fp)
    reopened.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in reopened.tile
    ]
    return np.asarray(ImageOps.exif_transpose(reopened))
