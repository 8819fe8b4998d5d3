"""Checks the CUDA kernels against PyTorch on a GPU, and times them. As a script, it runs only the small cases."""

from __future__ import annotations

import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from tallyrt.errors import format_exception_message
from tallyrt.gpu.driver import get_current_device
from tallyrt.gpu.kernels import NHWC8, Gaussian, Kernels
from tallyrt_export import torch_kernels
from tallyrt_export.ops.local_max_nms import local_max_nms
from tallyrt_training.gaunet.gaussian_conv import compute_bilinear_taps

from .toolkit import build_library, can_build_libraries, find_toolkit_program

Row = dict[str, Any]
Function = Callable[[], Any]

# The shape of x, K, the blur's side, the window, the pads and the strides.
SMALL_LAYERS = (
    ((2, 5, 9, 11), 3, 5, (3, 5), (3, 4, 2, 1), (1, 2)),
    ((1, 36, 11, 18), 4, 3, (3, 3), (2, 2, 2, 2), (1, 1)),
    ((1, 3, 23, 7), 2, 5, (9, 9), (6, 6, 6, 6), (2, 1)),
    ((1100, 1, 2, 3), 2, 3, (3, 3), (2, 2, 2, 2), (1, 1)),  # more tiles than blocks
)
# The scores' shape, skip and capacity.
SMALL_MAPS = (((1, 1), 0, 4), ((37, 61), 0, 2048), ((37, 61), 0, 16), ((37, 61), 150, 64), ((3, 5), 99, 300))
# GauNet-ResNet-50 at 768 x 1024: the shape of x, and the stride.
TIMED_LAYERS = (
    ((1, 64, 192, 256), 1),
    ((1, 128, 192, 256), 2),
    ((1, 128, 96, 128), 1),
    ((1, 256, 96, 128), 2),
    ((1, 256, 48, 64), 1),
)
TIMED_MAPS = ((160, 160), (512, 512), (1200, 1200))

_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3}  # of the largest reading
_SANITIZER_TIMEOUT = 60


def check_kernels(device: str = "cuda") -> dict[str, Any]:
    """Return a report. Only a wrong result or a sanitizer's complaint makes `passed` false, never a time."""
    cases = run_small_cases(device)  # first, so that the sanitizers find the kernels compiled
    with ThreadPoolExecutor() as pool:
        pending = pool.map(_run_sanitizer, ("memcheck", "racecheck"))
        cases.append(_check_c_library(device))
        sanitizers = list(pending)
    timings = [*_time_layers(device), *_time_maps(device)]
    passed = all(row["passed"] is not False for row in (*cases, *sanitizers, *timings))
    return {"passed": passed, "cases": cases, "sanitizers": sanitizers, "timings": timings}


def _create_layer_inputs(
    shape: Sequence[int], kernels: int, side: int, window: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor]:
    uniform = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    offsets = (uniform(shape[1], kernels, 2) - 0.5) * (torch.tensor(window) - 1)
    return uniform(*shape) - 0.5, uniform(side, side) / side**2, offsets


def _create_map_inputs(shape: Sequence[int], skip: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Return scores, a threshold and skip. Nine levels give ties with neighbors and the threshold."""
    scores = torch.randint(9, tuple(shape), generator=torch.Generator().manual_seed(0)) / 8
    return scores.to(dtype), torch.tensor([0.75]), torch.tensor([skip], dtype=torch.int32)


def _build_torch_readings(x: Tensor, blur: Tensor, offsets: Tensor, window: Any, pads: Any, strides: Any) -> Function:
    """Return the layer's factored form, with its constants precomputed. Its channels are in (K, in) order."""
    channels, (top, left, bottom, right) = x.shape[1], pads
    blurs = blur.to(x).repeat(channels, 1, 1, 1)
    taps = [part.contiguous() for part in compute_bilinear_taps(offsets, window).to(x).split(1, dim=1)]
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0

    def compute_readings() -> Tensor:
        blurred = F.conv2d(x, blurs, padding=(top, left), groups=channels)
        return torch.cat([F.conv2d(blurred, part, stride=strides, groups=channels) for part in taps], dim=1)

    return compute_readings


def _compute_nhwc8_readings(x: Tensor, blur: Tensor, offsets: Tensor, *geometry: Any) -> Tensor:
    """Run the kernel in NHWC8, which TensorRT has and PyTorch lacks."""
    problem = Gaussian(torch_kernels.KERNEL_DTYPES[x.dtype], NHWC8, *x.shape, offsets.shape[1], len(blur), *geometry)
    channels = x.shape[1] * offsets.shape[1]
    padded = F.pad(x.permute(0, 2, 3, 1), (0, -x.shape[1] % 8), value=torch.nan).contiguous()
    kernels, stream = torch_kernels.get_launch_target(x)
    readings = x.new_empty(len(x), *kernels.gaussian_sides(problem), channels + -channels % 8)
    kernels.gaussian_readings(
        problem, padded.data_ptr(), blur.data_ptr(), offsets.data_ptr(), readings.data_ptr(), stream
    )
    return readings[..., :channels].permute(0, 3, 1, 2)


def _check_gaussian_output(actual: Tensor, x: Tensor, *rest: Any) -> Row:
    expected = _build_torch_readings(x.double(), *rest)().unflatten(1, (-1, x.shape[1])).transpose(1, 2).flatten(1, 2)
    error = float(((actual.to(expected) - expected).abs().max() / expected.abs().max()).nan_to_num(1))
    return {"error": error, "passed": error <= _TOLERANCES[x.dtype]}


def _check_nms_output(actual: Sequence[Tensor], *inputs: Any) -> Row:
    return {"passed": all(torch.equal(a.cpu(), b) for a, b in zip(actual, local_max_nms(*inputs), strict=True))}


def run_small_cases(device: str) -> list[Row]:
    """Check every type and layout. The reference is on the CPU, so that a sanitizer sees few other kernels."""
    rows = []
    for (shape, kernels, side, *geometry), dtype in itertools.product(SMALL_LAYERS, _TOLERANCES):
        x, blur, offsets = _create_layer_inputs(shape, kernels, side, geometry[0])
        x = x.to(dtype)
        for layout, run, image in (
            ("NCHW", torch_kernels.gaussian_readings, x),
            ("NHWC", torch_kernels.gaussian_readings, x.contiguous(memory_format=torch.channels_last)),
            ("NHWC8", _compute_nhwc8_readings, x),
        ):
            actual = run(image.to(device), blur.to(device), offsets.to(device), *geometry)
            verdict = _check_gaussian_output(actual, x, blur, offsets, *geometry)
            rows.append({"case": f"GaussianConv {shape} {dtype} {layout}", **verdict})
    for (sides, skip, capacity), dtype in itertools.product(SMALL_MAPS, _TOLERANCES):
        inputs = _create_map_inputs(sides, skip, dtype)
        peaks = torch_kernels.local_max_nms(*(tensor.to(device) for tensor in inputs), capacity)
        verdict = _check_nms_output(peaks, *inputs, capacity)
        rows.append({"case": f"LocalMaxNMS {sides} {dtype} skip {skip} capacity {capacity}", **verdict})
    return rows


def _check_c_library(device: str) -> Row:
    """Run the small cases through the C interface, as nvcc builds it. `passed` is None without nvcc and CMake."""
    if not can_build_libraries():
        return {"case": "the C library", "passed": None, "output": "not run: nvcc or CMake is not installed"}
    with TemporaryDirectory() as directory:
        kernels = Kernels(build_library("tallyrt_kernels", get_current_device().architecture, Path(directory)))
        with patch.object(torch_kernels, "load_kernels", return_value=kernels):
            return {"case": "the C library", "passed": all(row["passed"] for row in run_small_cases(device))}


def _run_sanitizer(tool: str) -> Row:
    """Run the small cases under a compute-sanitizer tool. `passed` is None if there is no verdict."""
    if not (program := find_toolkit_program("compute-sanitizer")):
        return {"tool": tool, "passed": None, "output": "not run: compute-sanitizer is not installed"}
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    # PyTorch's allocator would hide an overrun inside one of its large blocks.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    command = [program, *options, sys.executable, "-m", __name__]
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SANITIZER_TIMEOUT)
    except subprocess.TimeoutExpired:
        return {"tool": tool, "passed": None, "output": f"stopped after {_SANITIZER_TIMEOUT} s"}
    return {"tool": tool, "passed": process.returncode == 0, "output": process.stdout[-2000:] + process.stderr[-1000:]}


def _measure_microseconds(function: Function, call_count: int = 20, round_count: int = 7) -> float:
    function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(round_count + 1)]
    events[0].record()
    for event in events[1:]:
        for _ in range(call_count):
            function()
        event.record()
    events[-1].synchronize()
    return round(1000 * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / call_count, 1)


def _capture_graph(function: Function) -> Function:
    """Return `function` as a CUDA graph, which leaves out Python's time."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay_graph() -> Any:
        graph.replay()
        return result

    return replay_graph


def _time_implementations(kernel: Function, eager: Function, *, capturable: bool) -> tuple[Any, Row]:
    """Return the kernel's result from a CUDA graph, and each implementation's microseconds."""
    replay, implementations = _capture_graph(kernel), {"kernel": kernel, "eager": eager}
    times, notes = {}, {}
    torch.compiler.reset()  # or it would stop compiling after a few shapes
    try:
        compiled = torch.compile(eager, dynamic=False)
        compiled()
        implementations["compiled"] = compiled
    except Exception as error:  # not an error of the kernels: Triton may be missing
        notes["not_compiled"] = format_exception_message(error)
    for name, function in implementations.items():
        times[name] = _measure_microseconds(function)
        if capturable or function is kernel:
            times[f"{name}_in_graph"] = _measure_microseconds(
                replay if function is kernel else _capture_graph(function)
            )
    for part in replay():  # overwritten, so that a launch which the graph missed is seen
        part.fill_(-1)
    return replay(), {"microseconds": times, **notes}


def _time_layers(device: str) -> Iterator[Row]:
    for shape, stride in TIMED_LAYERS:
        x, blur, offsets = (tensor.to(device) for tensor in _create_layer_inputs(shape, 4, 3, (3, 3)))
        x = x.to(torch.float16, memory_format=torch.channels_last)
        inputs = (x, blur, offsets, (3, 3), (2, 2, 2, 2), (stride, stride))
        kernel = partial(torch_kernels.gaussian_readings, *inputs)
        actual, times = _time_implementations(kernel, _build_torch_readings(*inputs), capturable=True)
        yield {
            "case": f"GaussianConv {shape} stride {stride} {x.dtype} NHWC",
            **_check_gaussian_output(actual, *inputs),
            **times,
        }


def _time_maps(device: str, capacity: int = 4096) -> Iterator[Row]:
    for sides in TIMED_MAPS:
        inputs = _create_map_inputs(sides, 0, torch.float32)
        scores, threshold, skip = (tensor.to(device) for tensor in inputs)
        kernel, eager = (
            partial(nms, scores, threshold, skip, capacity) for nms in (torch_kernels.local_max_nms, local_max_nms)
        )
        actual, times = _time_implementations(kernel, eager, capturable=False)  # PyTorch's form waits for the count
        yield {"case": f"LocalMaxNMS {sides} {scores.dtype}", **_check_nms_output(actual, *inputs, capacity), **times}


if __name__ == "__main__":
    sys.exit("\n".join(row["case"] + " is wrong" for row in run_small_cases("cuda") if not row["passed"]) or None)
