"""Decodes TIFF files with tifffile. This module is imported on first use."""

from __future__ import annotations

import logging
import math
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, TiffFile, TiffPage, TiffPageSeries

from tallyrt.errors import ImageError

from .arrays import Pixels, check_alpha, convert_channels
from .intensity import scale_to_uint8
from .pillow import PillowDecoder

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or its warnings are printed beside each error

_BUILTIN_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE, COMPRESSION.PACKBITS)
_PILLOW_COMPRESSIONS = (
    *_BUILTIN_COMPRESSIONS,
    *(COMPRESSION[name] for name in ("LZW", "JPEG", "OJPEG", "CCITTRLE", "CCITTFAX3", "CCITTFAX4", "LZMA", "ZSTD")),
)
# The palette of a 16-bit image is a display table for its intensities.
_INTENSITY_MODELS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_AUXILIARY_SERIES_NAMES = ("thumbnail", "label", "macro", "overview", "label image", "macro image")  # of slide scanners
_MAX_THUMBNAIL_SIDE = 256
_MAX_SAMPLES_PER_PIXEL = 8  # further bands and tile padding count as pixels
_ORIENTATION_STEPS = {  # whether to transpose, and then the steps along rows and columns
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class TiffDecoder:
    """The full-resolution image of a TIFF file. Raises `ImageError` if the file holds no image, or several."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._tiff = TiffFile(file, name="image.tif", _multifile=False)  # OME metadata may name other files
        self._series = _find_main_series(self._tiff)
        self._page = self._series.keyframe
        self._orientation_steps = _ORIENTATION_STEPS.get(self._page.tags.valueof("Orientation"), (False, 1, 1))

    @property
    def pixel_count(self) -> int:
        """The number of pixels that `decode` allocates."""
        page = self._page
        sample_count = max(self._series.size, math.prod(page.chunks) * math.prod(page.chunked))
        return max(page.imagewidth * page.imagelength, sample_count // _MAX_SAMPLES_PER_PIXEL)

    def get_upright_size(self) -> tuple[int, int]:
        """Return `(width, height)` after the orientation is applied."""
        width, height = self._page.imagewidth, self._page.imagelength
        return (height, width) if self._orientation_steps[0] else (width, height)

    def decode(self) -> Pixels:
        """Return the upright RGB pixels."""
        page = self._page
        no_data_value = page.tags.valueof("GDAL_NODATA")
        no_data_value = float(no_data_value.replace(",", ".")) if no_data_value else None
        if self._series.size == page.size and _requires_pillow(page):
            return PillowDecoder(Image.open(self._file), no_data_value).decode()
        if _requires_codec(page) and not find_spec("imagecodecs"):
            raise ImageError(
                f"a TIFF with {self._series.size // (page.imagewidth * page.imagelength)} channels of "
                f"{page.bitspersample} bits and {COMPRESSION(page.compression).name} compression "
                "needs tallyrt's `tiff` extra"
            )
        samples = self._read_samples()
        if self._series.size > page.size:
            return _merge_channels(samples, no_data_value, page.photometric == PHOTOMETRIC.MINISWHITE)
        return _convert_samples(samples, page, no_data_value)

    def _read_samples(self) -> NDArray[Any]:
        """Return the upright [height, width, channels] samples."""
        page, axes = self._page, self._series.axes
        samples = np.moveaxis(self._series.asarray(maxworkers=1), (axes.index("Y"), axes.index("X")), (0, 1))
        samples = samples.reshape(page.imagelength, page.imagewidth, -1)
        if samples.dtype.kind not in "buif":
            raise ImageError(f"the TIFF's samples must be real numbers, not {samples.dtype}")
        if page.bitspersample < 8 and page.photometric != PHOTOMETRIC.PALETTE:
            samples = samples / np.float32(2**page.bitspersample - 1)
        is_transposed, row_step, column_step = self._orientation_steps
        return np.ascontiguousarray((samples.swapaxes(0, 1) if is_transposed else samples)[::row_step, ::column_step])


def _find_main_series(tiff: TiffFile) -> TiffPageSeries:
    levels = [level for series in tiff.series for level in series.levels]
    if not levels or _has_missing_pages(tiff):
        raise ImageError("the TIFF file is damaged or truncated: a page is missing")
    main = max(levels, key=lambda level: (not level.keyframe.is_mask, _get_area(level.keyframe)))
    images = [level for level in levels if level is main or not _is_auxiliary(level, main.keyframe)]
    image_count = sum(
        math.prod(size for axis, size in zip(level.axes, level.shape, strict=True) if axis not in "YXSC")
        for level in images
    )
    if image_count > 1 or (main.size > main.keyframe.size and main.keyframe.samplesperpixel > 1):
        page_count = max(image_count, main.size // main.keyframe.size)
        raise ImageError(
            f"the TIFF file holds {page_count} pages (axes {main.axes}, shape {main.shape}), not one image: "
            "save each page or a projection as a file, or pass it as an array"
        )
    return main


def _has_missing_pages(tiff: TiffFile) -> bool:
    """Return whether the last readable page links to another. tifffile only logs that, and omits the remainder."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def _get_area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _is_auxiliary(series: TiffPageSeries, main_page: TiffPage) -> bool:
    """Return whether `series` is a mask, a thumbnail, a slide's label, or a pyramid level of `main_page`."""
    page = series.keyframe
    if page.is_mask or series.name.lower() in _AUXILIARY_SERIES_NAMES:
        return True
    if _get_area(page) >= _get_area(main_page):
        return False
    if page.is_reduced or page.is_subifd:
        return True
    scale = page.imagewidth / main_page.imagewidth
    is_scaled_copy = series.size == page.size and abs(scale * main_page.imagelength - page.imagelength) <= 2
    is_thumbnail_size = scale <= 1 / 4 and max(page.imagewidth, page.imagelength) <= _MAX_THUMBNAIL_SIDE
    return is_scaled_copy and (is_thumbnail_size or (page.is_tiled and main_page.is_tiled))


def _requires_codec(page: TiffPage) -> bool:
    """Return whether tifffile needs imagecodecs, which is too large for the base install, to decode `page`."""
    return (
        page.compression not in _BUILTIN_COMPRESSIONS
        or page.predictor not in (PREDICTOR.NONE, PREDICTOR.HORIZONTAL)
        or page.bitspersample not in (1, 8, 16, 32, 64)
    )


def _requires_pillow(page: TiffPage) -> bool:
    """Return whether `page` has a codec or color model that tifffile lacks, in a layout that Pillow decodes exactly."""
    tiff, model = page.parent, page.photometric
    if page.offset != tiff.pages.first.offset or page.compression not in _PILLOW_COMPRESSIONS:
        return False
    if model in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB):
        return True
    if not _requires_codec(page) or (tiff.is_bigtiff and tiff.byteorder == ">"):
        return False
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    color_count = 3 if model == PHOTOMETRIC.RGB else 1
    has_only_color = page.samplesperpixel == color_count
    has_alpha = page.samplesperpixel == color_count + 1 and page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
    if page.dtype in (np.bool_, np.uint8):
        return has_only_color or (is_interleaved and (has_alpha or (color_count, page.samplesperpixel) == (3, 4)))
    if model == PHOTOMETRIC.RGB:
        return page.dtype == np.uint16 and page.bitspersample == 16 and is_interleaved and (has_only_color or has_alpha)
    exact_types = ("uint16", "int16", "int32", "float32") if tiff.byteorder == "<" else ("uint16",)
    is_exact_type = str(page.dtype) in exact_types and page.bitspersample in (12, 16, 32)
    return model == PHOTOMETRIC.MINISBLACK and has_only_color and is_exact_type


def _convert_samples(samples: NDArray[Any], page: TiffPage, no_data_value: float | None) -> Pixels:
    """Convert the samples of one page by its photometric interpretation."""
    model, extra_samples = page.photometric, page.extrasamples
    if model == PHOTOMETRIC.RGB and samples.shape[2] == 4 and not extra_samples:
        extra_samples = (EXTRASAMPLE.UNASSALPHA,)
    alpha, alpha_type = None, next((sample for sample in extra_samples if sample in _ALPHA_SAMPLES), None)
    if alpha_type is not None:
        alpha_index = extra_samples.index(alpha_type) - len(extra_samples)
        alpha, samples = samples[..., alpha_index], np.delete(samples, alpha_index, axis=2)
        if alpha_type == EXTRASAMPLE.UNASSALPHA and samples.shape[2] >= 3 and page.bitspersample > 8:
            check_alpha(alpha)  # tifffile tags any fourth band as unassociated alpha by default
    if model == PHOTOMETRIC.PALETTE and page.colormap is not None and page.bitspersample <= 8:
        colormap = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap  # some writers store 8 bits
        color = colormap.T.astype(np.uint8).take(samples[..., 0], axis=0)
    elif model == PHOTOMETRIC.RGB or (model == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG):
        color = np.ascontiguousarray(samples[..., :3])
    elif model in _INTENSITY_MODELS:
        color = samples if samples.shape[2] == 1 else _pad_to_rgb(samples)
    else:
        raise ImageError(f"the TIFF's photometric interpretation {getattr(model, 'name', model)} is not supported")
    return convert_channels(
        color,
        alpha,
        no_data_value=no_data_value,
        is_premultiplied=alpha_type == EXTRASAMPLE.ASSOCALPHA,
        is_inverted=model == PHOTOMETRIC.MINISWHITE,
    )


def _merge_channels(samples: NDArray[Any], no_data_value: float | None, is_inverted: bool) -> Pixels:
    """Scale each channel of an ImageJ or OME composite separately, because each has its own exposure."""
    channels = np.dsplit(samples, samples.shape[2])
    return _pad_to_rgb(np.dstack([scale_to_uint8(channel, no_data_value, is_inverted) for channel in channels]))


def _pad_to_rgb(channels: NDArray[Any]) -> NDArray[Any]:
    """Return three channels as RGB, and two as red and green plus a copy of the first in blue: magenta and green."""
    channel_count = channels.shape[2]
    if channel_count > 3:
        raise ImageError(
            f"the TIFF holds {channel_count} channels, and at most 3 can be counted together: "
            "save the channels to count as a file, or pass them as an array"
        )
    return channels.take([0, 1, 2 % channel_count], axis=2)
