"""Converts every supported image source to upright 8-bit RGB."""

from .arrays import Pixels
from .files import decode_file
from .sources import (
    CudaArray,
    DeviceImage,
    HostOrDevicePixels,
    ImageSource,
    read_host_or_device_image,
    read_image,
    read_image_size,
)

__all__ = [
    "CudaArray",
    "DeviceImage",
    "HostOrDevicePixels",
    "ImageSource",
    "Pixels",
    "decode_file",
    "read_host_or_device_image",
    "read_image",
    "read_image_size",
]
