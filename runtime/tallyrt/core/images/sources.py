"""The types of image source, and the functions that read any of them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from tallyrt.errors import ImageError, format_exception_message

from .arrays import Pixels, convert_array
from .files import decode_file, decode_open_image, open_file

if TYPE_CHECKING:
    from tallyrt.gpu.device_image import DevicePixels


class CudaArray(Protocol):
    """An array on a GPU, such as a CuPy array or a torch tensor."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class DeviceImage:
    """An array on a GPU, and the stream that writes it: PyCUDA's, CuPy's, torch's, or a handle."""

    array: CudaArray
    stream: Any = None


type HostOrDevicePixels = Pixels | DevicePixels
ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | CudaArray | DeviceImage


def read_image(source: ImageSource) -> Pixels:
    """Return [height, width, 3] RGB with the EXIF orientation applied and transparency on white."""
    return np.asarray(read_host_or_device_image(source))


def read_host_or_device_image(source: ImageSource) -> HostOrDevicePixels:
    """Return the pixels as `read_image` does, but leave 8-bit RGB on its GPU. Raises `ImageError` if unreadable."""
    if isinstance(source, np.ndarray):
        return convert_array(source)
    if isinstance(source, DeviceImage):
        return _load_device_array(source.array, source.stream)
    if hasattr(source, "__cuda_array_interface__"):
        return _load_device_array(source, None)
    if not isinstance(source, str | os.PathLike | bytes | Image.Image):
        raise ImageError(f"an image must be a path, bytes, a PIL image or an array, not {type(source).__name__}")
    with _translate_errors(os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"):
        if isinstance(source, Image.Image):
            return decode_open_image(source)
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            return decode_file(file if file.seekable() else io.BytesIO(file.read()))


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the upright `(width, height)` from the header of the file. Raises `ImageError` if it is unreadable."""
    with _translate_errors(str(path)), path.open("rb") as file:
        return open_file(file).get_upright_size()


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise ImageError(f"cannot read {name}: not an image in a supported format") from None
    except MemoryError:
        raise
    except Exception as error:  # parsers and codecs raise arbitrary exceptions for a damaged file
        raise ImageError(f"cannot read {name}: {format_exception_message(error)}") from error


def _load_device_array(array: Any, stream: Any) -> HostOrDevicePixels:
    try:
        from tallyrt.gpu.device_image import wrap_device_array
    except ImportError as error:
        raise ImageError(
            f"an image on a GPU needs tallyrt's `cuda` extra ({format_exception_message(error)})"
        ) from error
    pixels = wrap_device_array(array, stream)
    return convert_array(pixels) if isinstance(pixels, np.ndarray) else pixels
