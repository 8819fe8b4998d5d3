"""An application's image on a GPU, taken through `__cuda_array_interface__`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import ImageError

from .driver import Device, call_driver, cuda, get_device
from .memory import get_memory_pool

_STREAM_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")  # torch's, CuPy's and PyCUDA's
_PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD


@dataclass(frozen=True)
class DevicePixels:
    """A view of an image on a GPU: `rows` rows of `row_bytes`, `pitch` bytes apart. `owner` keeps the memory alive.

    Where `shape` extends beyond those rows and bytes, the image is black.
    """

    device: Device
    owner: Any
    address: int
    pitch: int
    rows: int
    row_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __getitem__(self, region: tuple[slice, slice]) -> DevicePixels:
        rows, columns = (range(side)[part] for side, part in zip(self.shape[:2], region, strict=True))
        address, shape = self.address + rows.start * self.pitch + 3 * columns.start, (len(rows), len(columns), 3)
        return replace(self, address=address, rows=len(rows), row_bytes=3 * len(columns), shape=shape)

    def pad_to(self, height: int, width: int) -> DevicePixels:
        """Return a view that is padded with black to `height` and `width`."""
        return replace(self, shape=(height, width, 3))

    @property
    def nbytes(self) -> int:
        """The size of a contiguous copy, padding included."""
        return math.prod(self.shape) * self.dtype.itemsize

    def copy_to(self, address: int, stream: int) -> None:
        """Enqueue a copy on `stream`, into a contiguous tensor at the device `address`."""
        if self.rows * self.row_bytes < self.nbytes:
            call_driver("cuMemsetD8Async", address, 0, self.nbytes, stream)
        self._enqueue_copy(stream, dstMemoryType=cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE, dstDevice=address)

    def _enqueue_copy(self, stream: int, **destination_fields: Any) -> None:
        """Copy as one slice of a volume: the 2D copy may reject a pitch that cuMemAllocPitch did not choose."""
        copy, unified = cuda.CUDA_MEMCPY3D(), cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcMemoryType, copy.srcDevice, copy.srcPitch, copy.srcHeight = unified, self.address, self.pitch, self.rows
        copy.dstPitch, copy.dstHeight = self.nbytes // self.shape[0], self.shape[0]
        copy.WidthInBytes, copy.Height, copy.Depth = self.row_bytes, self.rows, 1
        for name, value in destination_fields.items():
            setattr(copy, name, value)
        call_driver("cuMemcpy3DAsync", copy, stream)

    def copy(self) -> DevicePixels:
        """Return a copy in pooled device memory, so that the application may overwrite its array."""
        block, pitch = get_memory_pool(self.device).allocate(self.nbytes), self.nbytes // self.shape[0]
        with self.device.make_current():
            self.copy_to(block.address, _PER_THREAD_STREAM)
            call_driver("cuStreamSynchronize", _PER_THREAD_STREAM)
        return replace(self, owner=block, address=block.address, pitch=pitch)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = np.zeros(self.shape, self.dtype)
        with self.device.make_current():
            self._enqueue_copy(
                _PER_THREAD_STREAM, dstMemoryType=cuda.CUmemorytype.CU_MEMORYTYPE_HOST, dstHost=array.ctypes.data
            )
            call_driver("cuStreamSynchronize", _PER_THREAD_STREAM)
        return np.asarray(array, dtype)


def wrap_device_array(array: Any, stream: Any) -> DevicePixels | NDArray[Any]:
    """Wait for `stream` to write `array`. Return a view of it if it is 8-bit RGB, or else a copy on the host.

    Raises `ImageError` if its shape, strides, context or stream is unsupported.
    """
    try:
        interface = array.__cuda_array_interface__
    except AttributeError:
        raise ImageError(f"a DeviceImage needs an array on a GPU, not {type(array).__name__}") from None
    except RuntimeError as error:  # torch refuses a tensor that requires gradients
        raise ImageError(f"cannot read the array on the GPU: {error}") from error
    shape, dtype, address = tuple(interface["shape"]), np.dtype(interface["typestr"]), int(interface["data"][0])
    if len(shape) not in (2, 3) or 0 in shape or shape[2:] not in ((), (1,), (3,), (4,)):
        raise ImageError(f"an image array must be [height, width] or [height, width, 1, 3 or 4], not {shape}")
    contiguous_strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = [
        contiguous_stride if side == 1 else stride
        for side, contiguous_stride, stride in zip(
            shape, contiguous_strides, interface.get("strides") or contiguous_strides, strict=True
        )
    ]
    if strides[1:] != contiguous_strides[1:] or strides[0] < contiguous_strides[0]:
        raise ImageError(f"each row of an image on a GPU must be contiguous, but its strides are {tuple(strides)}")
    device = _get_pointer_device(address)
    _wait_for_stream(device, interface.get("stream") if stream is None else _get_stream_handle(stream))
    pixels = DevicePixels(device, array, address, strides[0], shape[0], contiguous_strides[0], shape, dtype)
    return pixels if dtype == np.uint8 and shape[2:] == (3,) else np.asarray(pixels)


def _get_pointer_device(address: int) -> Device:
    call_driver("cuInit", 0)
    attribute = cuda.CUpointer_attribute
    attributes = [attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, attribute.CU_POINTER_ATTRIBUTE_CONTEXT]
    ordinal, context = call_driver("cuPointerGetAttributes", len(attributes), attributes, address)
    if not 0 <= ordinal < 2**31:  # older bindings give a negative number as unsigned
        raise ImageError("the array's memory is not on a GPU, or has been freed")
    device = get_device(ordinal)
    if int(context) not in (0, int(device.context)):  # memory from a stream-ordered pool has no context
        raise ImageError("the array is not in its GPU's primary context: with PyCUDA, import pycuda.autoprimaryctx")
    return device


def _get_stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(next((getattr(stream, name) for name in _STREAM_HANDLE_ATTRIBUTES if hasattr(stream, name)), stream))
    except (TypeError, ValueError):
        raise ImageError(
            f"a stream must be PyCUDA's, CuPy's, torch's or a handle, not {type(stream).__name__}"
        ) from None


def _wait_for_stream(device: Device, stream: int | None) -> None:
    """Wait for `stream` or, if it is None, for the whole device: torch's arrays do not identify their stream."""
    if stream is None:
        with device.lock_exclusively():
            call_driver("cuCtxSynchronize")
    else:
        with device.make_current():
            call_driver("cuStreamSynchronize", stream)
