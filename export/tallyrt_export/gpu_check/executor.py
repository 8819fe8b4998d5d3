"""Checks the stream executors under the TensorRT back ends, with the NMS kernel instead of an engine."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tallyrt.core.images import DeviceImage, read_host_or_device_image
from tallyrt.core.tiling import Tile, crop_tile
from tallyrt.errors import OutOfMemoryError
from tallyrt.gpu.driver import Device, call_driver, get_current_device
from tallyrt.gpu.graph_cache import RUNS_TO_REPLAY
from tallyrt.gpu.kernel_module import KernelModule, load_kernel_module
from tallyrt.gpu.kernels import FP32, Nms
from tallyrt.gpu.memory import get_memory_pool
from tallyrt.gpu.stream_executor import OutputSpec, Shape, StreamExecutorPool
from tallyrt_export.ops.local_max_nms import local_max_nms

_CAPACITY = 256
_MAP_SHAPES = ((33, 47), (160, 160), (7, 5), (700, 901))  # the last one makes the buffers grow
_COPIED_DTYPES = {"image": np.uint8, "scores": np.float32}
_DELAY_CYCLES = 200_000_000


class _PeaksProgram:
    def __init__(self, kernels: KernelModule) -> None:
        self._kernels = kernels

    def prepare(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, OutputSpec], int]:
        self._problem, dtype = Nms(FP32, FP32, 1, *shapes["scores"], _CAPACITY), np.dtype(np.int32)
        return {"peaks": ((_CAPACITY,), dtype), "count": ((1,), dtype)}, self._kernels.nms_workspace(self._problem)

    def bind(self, addresses: Mapping[str, int], scratch: int, scratch_bytes: int) -> None:
        self._addresses = [*(addresses[name] for name in ("scores", "threshold", "skip", "peaks", "count")), scratch]

    def enqueue(self, stream: int) -> None:
        self._kernels.local_max_nms(self._problem, *self._addresses, stream=stream)  # type: ignore[misc]


class _CopyProgram:
    def __init__(self, dtype: type) -> None:
        self._dtype = np.dtype(dtype)

    def prepare(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, OutputSpec], int]:
        self._bytes = int(np.prod(shapes["x"])) * self._dtype.itemsize
        return {"y": (shapes["x"], self._dtype)}, 0

    def bind(self, addresses: Mapping[str, int], scratch: int, scratch_bytes: int) -> None:
        self._addresses = addresses["y"], addresses["x"]

    def enqueue(self, stream: int) -> None:
        call_driver("cuMemcpyDtoDAsync", *self._addresses, self._bytes, stream)


def create_executor_pool(device: Device, kernels: KernelModule) -> StreamExecutorPool:
    """Return a pool whose "peaks" stage runs LocalMaxNMS, and whose "image" and "scores" stages copy `x` to `y`."""
    return StreamExecutorPool(
        device, lambda stage: _PeaksProgram(kernels) if stage == "peaks" else _CopyProgram(_COPIED_DTYPES[stage])
    )


def check_peaks(executors: StreamExecutorPool, seed: int, shape: tuple[int, int]) -> bool:
    """Return whether the peaks are correct after two stages, of which the second reads the first's device output."""
    scores = np.random.default_rng(seed).standard_normal(shape, np.float32)
    selection: dict[str, NDArray[Any]] = {
        "threshold": np.array([1], np.float32),
        "skip": np.array([seed % 3], np.int32),
    }
    outputs = executors.run("peaks", {"scores": executors.run("scores", {"x": scores})["y"], **selection})
    expected = local_max_nms(*map(torch.tensor, (scores, *selection.values())), _CAPACITY)  # type: ignore[call-arg,arg-type]
    actual = map(executors.download, outputs.values())
    return all(map(np.array_equal, actual, expected))


def _check_device_image(executors: StreamExecutorPool, pass_stream: bool) -> bool:
    """Check a crop of a frame that another stream writes after a delay, in a tile that extends past its edge."""
    source = torch.randint(256, (90, 131, 3), dtype=torch.uint8, device="cuda")
    frame, stream, tile = torch.zeros_like(source), torch.cuda.Stream(), Tile((32, 32), (96, 64), (0, 0, 0, 0))
    expected = crop_tile(source[3:, 5:].cpu().numpy(), tile)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_DELAY_CYCLES)
        frame.copy_(source)
    image = read_host_or_device_image(DeviceImage(frame[3:, 5:], stream) if pass_stream else frame[3:, 5:])
    crops = [crop_tile(pixels, tile) for pixels in (image, image.copy())]
    results = [
        *map(np.asarray, crops),
        *(executors.download(executors.run("image", {"x": crop})["y"]) for crop in crops),
    ]
    return not isinstance(image, np.ndarray) and all(np.array_equal(result, np.asarray(expected)) for result in results)


def _check_out_of_memory(device: Device) -> bool:
    try:
        get_memory_pool(device).allocate(1 << 42)
    except OutOfMemoryError:
        return True
    return False


def check_executor() -> dict[str, Any]:
    """Return whether each check of buffers, graphs, threads and device images passed."""
    device = get_current_device()
    executors = create_executor_pool(device, load_kernel_module(device))
    seeds = range(RUNS_TO_REPLAY + 1)
    checks = {"serial": all(check_peaks(executors, seed, shape) for shape in _MAP_SHAPES * 2 for seed in seeds)}
    checks["graphs_captured"] = executors.graph_count == 2 * len(_MAP_SHAPES)
    checks["out_of_memory"] = _check_out_of_memory(device)
    with ThreadPoolExecutor(8) as pool:
        checks["eight_threads"] = all(
            pool.map(lambda seed: check_peaks(executors, seed, _MAP_SHAPES[seed % len(_MAP_SHAPES)]), range(400))
        )
    checks["image_on_a_named_stream"] = _check_device_image(executors, True)
    checks["image_on_an_unknown_stream"] = _check_device_image(executors, False)
    return {"passed": all(checks.values()), **checks}
