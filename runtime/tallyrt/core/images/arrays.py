"""Converts an array of any numeric type and channel layout to 8-bit RGB."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tallyrt.errors import ImageError

from .intensity import scale_alpha, scale_to_uint8

Pixels = NDArray[np.uint8]

_CHANNEL_COUNTS = (1, 3, 4)


def convert_array(array: NDArray[Any]) -> Pixels:
    """Return the RGB pixels of a gray, RGB or RGBA array, whose channels are on its last or first axis."""
    shape = array.shape
    is_channels_first = array.ndim == 3 and shape[2] > max(_CHANNEL_COUNTS)
    if array.ndim == 2:
        array = array[..., None]
    elif is_channels_first:
        array = np.moveaxis(array, 0, 2)
    if array.ndim != 3 or array.shape[2] not in _CHANNEL_COUNTS or array.size == 0:
        raise ImageError(
            f"an image array must be [height, width], or have 1, 3 or 4 channels on its first or last axis, not {shape}"
        )
    if array.dtype.kind not in "buif":
        raise ImageError(f"an image array must hold numbers, not {array.dtype}")
    alpha = array[..., 3] if array.shape[2] == 4 else None
    if alpha is not None:
        if array.dtype == np.uint8 and not is_channels_first:
            return composite_on_white(Image.fromarray(array))
        check_alpha(alpha)
    pixels = convert_channels(array[..., :3] if alpha is not None else array, alpha)
    return np.ascontiguousarray(pixels) if is_channels_first else pixels


def convert_channels(
    color: NDArray[Any],
    alpha: NDArray[Any] | None = None,
    *,
    no_data_value: float | None = None,
    is_premultiplied: bool = False,
    is_inverted: bool = False,
) -> Pixels:
    """Return RGB pixels, with transparency on white.

    Args:
        color: [height, width, 1 or 3] samples of any numeric type.
        alpha: [height, width] opacity, which has its own range.
        no_data_value: the value that the file declares for missing samples.
        is_premultiplied: whether `color` has been multiplied by `alpha`.
        is_inverted: whether the lowest value of `color` is white.
    """
    if alpha is not None and color.dtype != np.uint8 and alpha.any():
        color = np.ma.masked_where(np.broadcast_to(alpha[..., None] == 0, color.shape), color, copy=False)
    pixels = scale_to_uint8(color, no_data_value, is_inverted)
    if pixels.shape[2] == 1:
        pixels = np.repeat(pixels, 3, axis=2)
    if alpha is None:
        return pixels
    rgba = np.dstack([pixels, scale_alpha(alpha)])
    return composite_on_white(
        Image.frombytes("RGBa" if is_premultiplied else "RGBA", alpha.shape[::-1], rgba.tobytes())
    )


def composite_on_white(image: Image.Image) -> Pixels:
    """Return the RGB pixels of `image` over a white background. An all-zero alpha that hides content is padding."""
    image = image.convert("RGBA")
    if image.getbbox(alpha_only=True) is None and np.ptp(np.asarray(image), axis=(0, 1)).any():
        return np.asarray(image.convert("RGB"))
    background = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(background, image).convert("RGB"))


def check_alpha(channel: NDArray[Any]) -> None:
    """Reject a fourth band, such as infrared: an alpha channel is at its minimum or maximum in most pixels."""
    opacity = scale_alpha(channel)
    if np.mean((opacity == opacity.min()) | (opacity == opacity.max())) < 0.5:
        raise ImageError(
            "the fourth channel varies like a band, such as infrared, and not like alpha: "
            "save or pass the 1 or 3 channels to count, or uint8 [height, width, 4] for RGBA"
        )
