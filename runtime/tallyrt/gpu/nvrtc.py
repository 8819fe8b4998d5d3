"""Compiles the kernels with NVRTC, once for each user, GPU architecture, NVRTC version and source."""

import hashlib
import logging
from dataclasses import dataclass
from itertools import product
from typing import Any

from cuda.bindings import nvrtc

from tallyrt.core.cache_records import read_cache_record, write_cache_record
from tallyrt.errors import BackendError, Error
from tallyrt.utils.files import get_cache_directory, write_atomically

from .kernel_sources import read_kernel_headers
from .kernels import FP16, FP32

_TYPE_NAMES = {FP32: "float", FP16: "tallyrt::Half"}
_PROGRAM = b'#include "gaussian_readings.cuh"\n#include "local_max_nms.cuh"\n'

LIST_PEAKS_KERNEL = "tallyrt::list_peaks"


def get_gaussian_kernel_name(data_type: int, channels_last: bool, blur_side: int) -> str:
    """Return the C++ name of one instance of the GaussianConv kernel."""
    return f"tallyrt::gaussian_readings<{_TYPE_NAMES[data_type]}, {str(channels_last).lower()}, {blur_side}>"


def get_mark_peaks_kernel_name(data_type: int) -> str:
    """Return the C++ name of one instance of LocalMaxNMS's first kernel."""
    return f"tallyrt::mark_peaks<{_TYPE_NAMES[data_type]}>"


KERNEL_NAMES = (
    *(get_gaussian_kernel_name(*parameters) for parameters in product(_TYPE_NAMES, (False, True), (3, 5))),
    *map(get_mark_peaks_kernel_name, _TYPE_NAMES),
    LIST_PEAKS_KERNEL,
)


@dataclass(frozen=True)
class CompiledKernels:
    """A cubin, and the mangled symbol of each of `KERNEL_NAMES` in it."""

    cubin: bytes
    symbols: dict[str, str]


def get_compiled_kernels(architecture: int) -> CompiledKernels:
    """Return the kernels for a GPU architecture such as 90, from the user's cache or else compiled. Needs no GPU.

    Raises `BackendError` if NVRTC is missing or does not support `architecture`.
    """
    digest = hashlib.sha256(
        repr((_call_nvrtc("nvrtcVersion"), KERNEL_NAMES, read_kernel_headers())).encode()
    ).hexdigest()
    path = get_cache_directory() / "kernels" / f"sm{architecture}-{digest[:16]}.cubin"
    if record := read_cache_record(path, "symbols"):
        return CompiledKernels(path.read_bytes(), record["symbols"])
    compiled = compile_kernels(architecture)
    try:
        with write_atomically(path) as temporary:
            temporary.write_bytes(compiled.cubin)
        write_cache_record(path, symbols=compiled.symbols)
    except (Error, OSError) as error:  # a full or read-only disk only makes the next start slower
        logging.getLogger("tallyrt").info("the compiled kernels are not cached: %s", error)
    return compiled


def compile_kernels(architecture: int, *extra_options: str) -> CompiledKernels:
    """Compile every kernel for `architecture`. Raises as `get_compiled_kernels`."""
    (supported,) = _call_nvrtc("nvrtcGetSupportedArchs")
    if architecture not in supported:
        major, minor = _call_nvrtc("nvrtcVersion")
        raise BackendError(
            f"NVRTC {major}.{minor} does not support this GPU's sm_{architecture}: "
            f"it compiles for sm_{min(supported)} to sm_{max(supported)}"
        )
    headers = read_kernel_headers()
    header_names = [name.encode() for name in headers]
    (program,) = _call_nvrtc(
        "nvrtcCreateProgram", _PROGRAM, b"kernels.cu", len(headers), [*headers.values()], header_names
    )
    try:
        for name in KERNEL_NAMES:
            _call_nvrtc("nvrtcAddNameExpression", program, name.encode())
        options = [
            option.encode() for option in (f"--gpu-architecture=sm_{architecture}", "-std=c++17", *extra_options)
        ]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _read_output(program, "nvrtcGetProgramLog").rstrip(b"\0").decode(errors="replace")
            first_error = next((line for line in log.splitlines() if "error" in line), log)
            raise BackendError(f"NVRTC cannot compile the kernels: {' '.join(first_error.split())}")
        symbols = {
            name: _call_nvrtc("nvrtcGetLoweredName", program, name.encode())[0].decode() for name in KERNEL_NAMES
        }
        return CompiledKernels(_read_output(program, "nvrtcGetCUBIN"), symbols)
    finally:
        _call_nvrtc("nvrtcDestroyProgram", program)


def _read_output(program: Any, function: str) -> bytes:
    buffer = bytearray(_call_nvrtc(f"{function}Size", program)[0])
    _call_nvrtc(function, program, buffer)
    return bytes(buffer)


def _call_nvrtc(function: str, *arguments: Any) -> list[Any]:
    """Call an NVRTC function, and return its results without the status."""
    try:
        status, *results = getattr(nvrtc, function)(*arguments)
    except RuntimeError as error:  # its message lists every directory that was searched
        raise BackendError(
            "NVRTC is missing: install nvidia-cuda-nvrtc (nvidia-cuda-nvrtc-cu12 with cuda-bindings 12)"
        ) from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BackendError(f"{function} gave {status.name}")
    return results
