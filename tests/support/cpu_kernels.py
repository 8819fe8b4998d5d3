"""The kernels' own source, built for the CPU, and their naive forms in NumPy."""

import subprocess
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tallyrt.gpu.kernel_sources import get_plugin_source_directory
from tallyrt.gpu.kernels import NCHW, NHWC8

SUPPORT_DIRECTORY = Path(__file__).parent / "kernels"
KERNEL_SOURCE = get_plugin_source_directory() / "kernels" / "library.cu"


def compute_naive_readings(x, blur, offsets, window, pads, strides):
    """Return GaussianConv's output for an NCHW `x`, in float64."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    blurred = np.einsum("nchwij,ij->nchw", sliding_window_view(padded, blur.shape, (2, 3)), blur)
    windows = sliding_window_view(blurred, window, (2, 3))[:, :, :: strides[0], :: strides[1]]
    row_weights, column_weights = (
        np.maximum(1 - abs(offsets[..., axis, None] + (side - 1) / 2 - np.arange(side)), 0)
        for axis, side in enumerate(window)
    )
    return np.einsum("nchwij,cki,ckj->nckhw", windows, row_weights, column_weights).reshape(
        len(x), -1, *windows.shape[2:4]
    )


def convert_layout(x, layout, padding):
    """Return the NCHW array `x` in `layout`. NHWC8's extra channels hold `padding`."""
    extra = -x.shape[1] % 8 if layout == NHWC8 else 0
    x = np.pad(x, [(0, 0), (0, extra), (0, 0), (0, 0)], constant_values=padding)
    return x if layout == NCHW else x.transpose(0, 2, 3, 1)


def find_naive_peaks(scores, threshold):
    """Return the flat indices of the 3 x 3 local maxima above `threshold`."""
    local_maxima = sliding_window_view(np.pad(scores, 1, constant_values=-np.inf), (3, 3)).max(axis=(2, 3))
    return np.flatnonzero((scores == local_maxima) & (scores > threshold))


def run_command(*command):
    """Run `command`, assert that it succeeds, and return its stdout and stderr."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


def build_cpu_kernels(path, flags, *extra_arguments):
    """Compile the kernels and their C interface as plain C++. It needs g++, and nothing from CUDA."""
    options = [
        "-std=c++17",
        "-pthread",
        "-fno-strict-aliasing",
        *flags,
        f"-I{SUPPORT_DIRECTORY}",
        f"-I{KERNEL_SOURCE.parent}",
    ]
    run_command(
        "g++", *options, "-x", "c++", KERNEL_SOURCE, SUPPORT_DIRECTORY / "cpu_shim.cpp", *extra_arguments, "-o", path
    )
    return path


class KernelServer:
    """Runs serve_calls.cpp under a sanitizer, which aborts at the first error and reports it on stderr."""

    def __init__(self, directory, flags):
        self.program = build_cpu_kernels(directory / "serve_calls", flags, SUPPORT_DIRECTORY / "serve_calls.cpp")
        self.process = None

    def close(self):
        if self.process:
            self.process.communicate()

    def call(self, problem, *arrays, misaligned=False):
        """Run the kernel for `problem`, and return the contents of `arrays` afterward."""
        if not self.process or self.process.poll() is not None:
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            environment = {"TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0", "ASAN_OPTIONS": "detect_leaks=0"}
            self.process = subprocess.Popen([self.program], env=environment, **pipes)
        arrays = [np.frombuffer(problem, np.int64), *arrays]
        message = [np.int64(len(arrays))]
        for array in arrays:
            message += [np.int64([misaligned * array.itemsize, array.nbytes]), array]
        self.process.stdin.write(b"".join(array.tobytes() for array in message))
        self.process.stdin.flush()
        status, *replies = (self.process.stdout.read(array.nbytes) for array in (message[0], *arrays))
        assert status, self.process.communicate()[1].decode()
        assert status == bytes(8)
        return [
            np.frombuffer(reply, array.dtype).reshape(array.shape) for reply, array in zip(replies, arrays, strict=True)
        ][1:]


def make_quantized_scores(*shape, special=()):
    """Return random scores from so few values that neighbors tie. `special` adds values, such as NaN."""
    return np.random.default_rng(0).choice([*np.arange(-8, 9) / 8, *special], shape)


def get_layer_geometry(layer):
    """Return a `GaussianConv2d`'s window, pads and strides, in the kernels' order."""
    left, right, top, bottom = layer.pads
    return layer.window, (top, left, bottom, right), layer.stride
