"""The kernels' problem structures, and a binding of their C interface, trt_plugins/kernels/tallyrt_kernels.h.

Device addresses and streams are integers.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from tallyrt.errors import BackendError, format_exception_message

FP32, FP16 = 0, 1
NCHW, NHWC, NHWC8 = 0, 1, 2


class Gaussian(ctypes.Structure):
    """A GaussianConv problem: C's `tallyrt_gaussian`.

    `window` and `strides` are tuples with rows first, and `pads` is (top, left, bottom, right).
    """

    _fields_ = (
        *(
            (name, c_int64)
            for name in ("type", "layout", "batch", "channels", "height", "width", "kernels", "blur_side")
        ),
        ("window", c_int64 * 2),
        ("pads", c_int64 * 4),
        ("strides", c_int64 * 2),
    )


class Nms(ctypes.Structure):
    """A LocalMaxNMS problem: C's `tallyrt_nms`."""

    _fields_ = tuple((name, c_int64) for name in ("type", "threshold_type", "batch", "height", "width", "capacity"))


_SIGNATURES: dict[str, list[Any]] = {
    "gaussian_sides": [POINTER(Gaussian), c_int64 * 2],
    "gaussian_readings": [POINTER(Gaussian), *[c_void_p] * 5],
    "nms_workspace": [POINTER(Nms), POINTER(c_size_t)],
    "local_max_nms": [POINTER(Nms), *[c_void_p] * 7],
}


class Kernels:
    """A loaded libtallyrt_kernels.so. Launches are asynchronous, on the current device."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            library = ctypes.CDLL(os.fspath(path))
            self._get_message = library.tallyrt_message
            self._functions = {name: library[f"tallyrt_{name}"] for name in _SIGNATURES}
        except (OSError, AttributeError) as error:
            raise BackendError(f"cannot load the kernels: {format_exception_message(error)}") from error
        self._get_message.argtypes, self._get_message.restype = [c_int], c_char_p
        for name, function in self._functions.items():
            function.argtypes = _SIGNATURES[name]

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            raise BackendError(f"{name}: {self._get_message(status).decode()}")

    def gaussian_sides(self, problem: Gaussian) -> tuple[int, int]:
        """Return the readings' rows and columns. Validates `problem`, and needs no GPU."""
        sides = (c_int64 * 2)()
        self._call("gaussian_sides", problem, sides)
        return sides[0], sides[1]

    def gaussian_readings(self, problem: Gaussian, x: int, blur: int, offsets: int, readings: int, stream: int) -> None:
        """Launch GaussianConv on device addresses. Raises `BackendError` if `problem` exceeds a limit."""
        self._call("gaussian_readings", problem, x, blur, offsets, readings, stream)

    def nms_workspace(self, problem: Nms) -> int:
        """Return the workspace's size in bytes. Validates `problem`, and needs no GPU."""
        size = c_size_t()
        self._call("nms_workspace", problem, size)
        return size.value

    def local_max_nms(
        self, problem: Nms, scores: int, threshold: int, skip: int, peaks: int, count: int, workspace: int, stream: int
    ) -> None:
        """Launch LocalMaxNMS on device addresses. Raises `BackendError` if `problem` exceeds a limit."""
        self._call("local_max_nms", problem, scores, threshold, skip, peaks, count, workspace, stream)
