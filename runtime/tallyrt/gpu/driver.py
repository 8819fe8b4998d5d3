"""The CUDA driver with every status checked, and each GPU's primary context."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from tallyrt.errors import BackendError, OutOfMemoryError, format_exception_message

__all__ = ["Device", "call_driver", "cuda", "get_current_device", "get_device", "select_device"]

_MIN_ARCHITECTURE = 75
_STATUS_MESSAGES = {
    "CUDA_ERROR_NO_DEVICE": "the NVIDIA driver finds no GPU",
    "CUDA_ERROR_STUB_LIBRARY": "libcuda is a stub, and no NVIDIA driver",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA driver's library and its kernel module differ in version",
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
}


def call_driver(function: str, *arguments: Any) -> Any:
    """Call the CUDA driver's `function`, and return its result, if any. Raises `BackendError` unless it succeeds."""
    try:
        status, *results = getattr(cuda, function)(*arguments)
    except RuntimeError as error:  # libcuda, or this function in it, was not found
        raise BackendError(f"the NVIDIA driver is missing or too old ({format_exception_message(error)})") from error
    if status != cuda.CUresult.CUDA_SUCCESS:
        error_type = OutOfMemoryError if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY else BackendError
        raise error_type(f"{_STATUS_MESSAGES.get(status.name, 'a CUDA call failed')} ({function} gave {status.name})")
    return results[0] if results else None


class Device:
    """A GPU. Its primary context is the one that TensorRT, torch and CuPy use, and is kept until the process ends."""

    def __init__(self, ordinal: int) -> None:
        handle, attribute = call_driver("cuDeviceGet", ordinal), cuda.CUdevice_attribute
        self.ordinal = ordinal
        self.name: str = call_driver("cuDeviceGetName", 256, handle).split(b"\0")[0].decode()
        major = call_driver("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = call_driver("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.architecture: int = 10 * major + minor
        self.context = call_driver("cuDevicePrimaryCtxRetain", handle)
        self._lock = threading.RLock()

    @contextmanager
    def make_current(self) -> Iterator[None]:
        """Make the primary context current in this thread, and restore the previous context afterward."""
        call_driver("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call_driver("cuCtxPopCurrent")

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """Hold the device's lock, with its context current.

        Required for a graph capture, and for any call that may synchronize the device, which would invalidate a
        capture.
        """
        with self._lock, self.make_current():
            yield


_devices: dict[int, Device] = {}
_devices_lock = threading.Lock()


def get_device(ordinal: int) -> Device:
    """Return the process's one `Device` of index `ordinal`. Raises `BackendError` if there is no such GPU."""
    with _devices_lock:
        if ordinal not in _devices:
            call_driver("cuInit", 0)
            if not 0 <= ordinal < (device_count := call_driver("cuDeviceGetCount")):
                raise BackendError(f"device must be 0 to {device_count - 1}, the index of a visible GPU, got {ordinal}")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


def get_current_device() -> Device:
    """Return the GPU whose context is current in this thread, or else the first."""
    call_driver("cuInit", 0)
    return get_device(int(call_driver("cuCtxGetDevice")) if int(call_driver("cuCtxGetCurrent")) else 0)


def select_device(ordinal: int | None) -> Device:
    """Return the GPU that a back end runs on: that of index `ordinal` or, if it is None, the current one.

    Raises `BackendError` if there is no driver or no such GPU, or if the GPU is older than Turing.
    """
    device = get_current_device() if ordinal is None else get_device(ordinal)
    if device.architecture < _MIN_ARCHITECTURE:
        raise BackendError(
            f"{device.name} has compute capability {device.architecture / 10}, "
            f"and tallyrt needs {_MIN_ARCHITECTURE / 10} (Turing) or later"
        )
    return device
