"""Device memory that is reused without a call to the driver, and pinned host memory."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tallyrt.errors import BackendError, OutOfMemoryError

from .driver import Device, call_driver

ALIGNMENT = 512  # TensorRT asks for 256 bytes
_MAX_IDLE_BYTES = 256 << 20


def register_finalizer(owner: object, callback: Callable[..., None], *arguments: Any) -> None:
    """Call `callback(*arguments)` when `owner` is garbage-collected.

    Suppresses `BackendError`, which the next driver call will raise too. Skipped at interpreter exit, when the CUDA
    driver may be unloaded.
    """

    def run_callback() -> None:
        with suppress(BackendError):
            callback(*arguments)

    weakref.finalize(owner, run_callback).atexit = False


def _round_to_size_class(size: int) -> int:
    """Round `size` up to one of four classes per power of two, so that similar requests share blocks."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 3, 0))
    return max(1, -(-size // step)) * step


@dataclass(frozen=True, eq=False)
class MemoryBlock:
    """Device memory that returns to its pool when garbage-collected. No stream may still be using it then."""

    address: int
    size: int


class MemoryPool:
    """A thread-safe caching allocator for one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._idle_blocks: list[tuple[int, int]] = []  # sizes and addresses, oldest first

    def allocate(self, size: int) -> MemoryBlock:
        """Return a block of at least `size` bytes. Raises `OutOfMemoryError` if freeing idle blocks is not enough."""
        size = _round_to_size_class(size)
        with self._device.lock_exclusively():
            if idle := next((entry for entry in self._idle_blocks[::-1] if entry[0] == size), None):
                self._idle_blocks.remove(idle)
            block = MemoryBlock(idle[1] if idle else self._allocate_from_driver(size), size)
        register_finalizer(block, self._return_to_pool, size, block.address)
        return block

    def _allocate_from_driver(self, size: int) -> int:
        with suppress(OutOfMemoryError):
            return int(call_driver("cuMemAlloc", size))
        self.trim(0)
        try:
            return int(call_driver("cuMemAlloc", size))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"the GPU is out of memory: {size / 1e6:.0f} MB more were needed") from error

    def _return_to_pool(self, size: int, address: int) -> None:
        # The garbage collector can call this in the middle of `allocate`, so it must only append.
        self._idle_blocks.append((size, address))

    def trim(self, limit: int = _MAX_IDLE_BYTES) -> None:
        """Free the oldest idle blocks until at most `limit` bytes are idle."""
        if sum(size for size, _ in self._idle_blocks[:]) > limit:
            with self._device.lock_exclusively():
                while sum(size for size, _ in self._idle_blocks[:]) > limit:
                    call_driver("cuMemFree", self._idle_blocks.pop(0)[1])


@cache
def get_memory_pool(device: Device) -> MemoryPool:
    """Return the process's one `MemoryPool` for `device`."""
    return MemoryPool(device)


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous tensor in a block, which it keeps alive."""

    block: MemoryBlock
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        """The tensor's size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def copy_to(self, address: int, stream: int) -> None:
        """Enqueue a copy on `stream`, to the device `address`."""
        call_driver("cuMemcpyDtoDAsync", address, self.address, self.nbytes, stream)


class PinnedBuffer:
    """Page-locked host memory, which a stream can copy asynchronously."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = _round_to_size_class(size)
        with device.lock_exclusively():
            self.address = int(call_driver("cuMemHostAlloc", self.size, 0))
        self._bytes = (ctypes.c_uint8 * self.size).from_address(self.address)
        register_finalizer(self._bytes, _free_pinned_memory, device, self.address)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        """Return an array that shares the buffer's memory, from the byte `offset`."""
        return np.frombuffer(memoryview(self._bytes), dtype, math.prod(shape), offset).reshape(shape)


def _free_pinned_memory(device: Device, address: int) -> None:
    with device.lock_exclusively():
        call_driver("cuMemFreeHost", address)
