"""Loads the kernels that NVRTC compiled onto a GPU, and launches them through the CUDA driver."""

import ctypes
from functools import cache

from .driver import Device, call_driver
from .kernel_limits import compute_gaussian_output_sides, compute_nms_workspace_bytes
from .kernel_sources import get_kernel_constant
from .kernels import NCHW, Gaussian, Nms
from .nvrtc import LIST_PEAKS_KERNEL, get_compiled_kernels, get_gaussian_kernel_name, get_mark_peaks_kernel_name


class KernelModule:
    """The kernels on one GPU, with the methods of `Kernels`. Launches are asynchronous, and can be captured."""

    gaussian_sides = staticmethod(compute_gaussian_output_sides)
    nms_workspace = staticmethod(compute_nms_workspace_bytes)

    def __init__(self, device: Device) -> None:
        self._device, compiled = device, get_compiled_kernels(device.architecture)
        with device.lock_exclusively():
            module = call_driver("cuModuleLoadData", compiled.cubin)
            # Under lazy loading this also loads each kernel, which could not be done during a capture.
            self._functions = {
                name: call_driver("cuModuleGetFunction", module, symbol.encode())
                for name, symbol in compiled.symbols.items()
            }

    def gaussian_readings(self, problem: Gaussian, x: int, blur: int, offsets: int, readings: int, stream: int) -> None:
        """Launch GaussianConv on device addresses. Raises `BackendError` if `problem` exceeds a limit."""
        compute_gaussian_output_sides(problem)
        name = get_gaussian_kernel_name(problem.type, problem.layout != NCHW, problem.blur_side)
        self._launch(name, stream, problem, x, blur, offsets, readings)

    def local_max_nms(
        self, problem: Nms, scores: int, threshold: int, skip: int, peaks: int, count: int, workspace: int, stream: int
    ) -> None:
        """Launch LocalMaxNMS on device addresses. Raises `BackendError` if `problem` exceeds a limit."""
        compute_nms_workspace_bytes(problem)
        self._launch(get_mark_peaks_kernel_name(problem.type), stream, problem, scores, threshold, workspace)
        self._launch(LIST_PEAKS_KERNEL, stream, problem, skip, peaks, count, workspace)

    def _launch(self, name: str, stream: int, problem: Gaussian | Nms, *addresses: int) -> None:
        parameters = (problem, *addresses), (None, *[ctypes.c_void_p] * len(addresses))  # values, then their types
        grid, block = ((get_kernel_constant(constant), 1, 1) for constant in ("kGridSize", "kBlockSize"))
        with self._device.make_current():
            call_driver("cuLaunchKernel", self._functions[name], *grid, *block, 0, stream, parameters, 0)


@cache
def load_kernel_module(device: Device) -> KernelModule:
    """Return the process's one `KernelModule` for `device`. The first call must not be inside a graph capture."""
    return KernelModule(device)
