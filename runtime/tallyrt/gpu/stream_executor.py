"""Runs programs on a GPU with streams, buffers and CUDA graphs, independently of TensorRT.

Each concurrent call gets an executor: a stream, one device buffer, one pinned buffer and its own programs. A run copies
its inputs into the device buffer, where a graph expects them, copies the outputs to a new block, and synchronizes the
stream. Its outputs are therefore valid on any stream, for as long as they are referenced.
"""

from __future__ import annotations

import gc
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tallyrt.errors import BackendError

from .device_image import DevicePixels
from .driver import Device, call_driver, cuda
from .graph_cache import CudaGraphCache
from .memory import ALIGNMENT, DeviceArray, PinnedBuffer, get_memory_pool, register_finalizer

Shape = tuple[int, ...]
OutputSpec = tuple[Shape, np.dtype[Any]]
Input = NDArray[Any] | DeviceArray | DevicePixels


class Program(Protocol):
    """A stage with the state of one call, such as a TensorRT execution context."""

    def prepare(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, OutputSpec], int]:
        """Set the input shapes. Return the outputs' shapes and types, and the scratch memory's size in bytes."""

    def bind(self, addresses: Mapping[str, int], scratch: int, scratch_bytes: int) -> None:
        """Set the device address of each input and output, and of the scratch memory."""

    def enqueue(self, stream: int) -> None:
        """Launch on `stream`, without synchronizing."""


@dataclass(frozen=True)
class _BoundProgram:
    """A program and its tensors' addresses. The outputs are adjacent, in `output_bytes` from `output_address`."""

    program: Program
    addresses: dict[str, int]
    outputs: dict[str, OutputSpec]
    output_address: int
    output_bytes: int


class _CudaGraph:
    """A captured launch. It references its program, which must stay alive and unchanged as long as the graph."""

    def __init__(self, device: Device, bound: _BoundProgram, stream: int) -> None:
        self.bound = bound
        with device.lock_exclusively(), _disable_garbage_collection():
            call_driver("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                bound.program.enqueue(stream)
            except BaseException:
                call_driver("cuGraphDestroy", call_driver("cuStreamEndCapture", stream))
                raise
            graph = call_driver("cuStreamEndCapture", stream)
            try:
                self.executable = call_driver("cuGraphInstantiate", graph, 0)
            finally:
                call_driver("cuGraphDestroy", graph)
        register_finalizer(self, _destroy_handle, device, "cuGraphExecDestroy", self.executable)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A finalizer may free device memory, which a thread must not do during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _destroy_handle(device: Device, function: str, handle: Any) -> None:
    with device.lock_exclusively():
        call_driver(function, handle)


def _compute_aligned_offsets(sizes: list[int]) -> list[int]:
    """Return the aligned offset of each of `sizes` in one buffer, followed by the buffer's size."""
    return list(accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0))


class _StreamExecutor:
    """One stream with its buffers, programs and graphs. Only one thread uses it at a time."""

    def __init__(self, device: Device, open_program: Callable[[str], Program]) -> None:
        self._device, self._open_program, self._pool = device, open_program, get_memory_pool(device)
        self._stream = int(call_driver("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        register_finalizer(self, _destroy_handle, device, "cuStreamDestroy", self._stream)
        self._buffer, self._pinned = self._pool.allocate(0), PinnedBuffer(device, 0)
        self._programs: dict[str, Program] = {}
        self.graph_caches: dict[str, CudaGraphCache[_CudaGraph]] = {}

    def run(self, stage: str, inputs: Mapping[str, Input]) -> dict[str, DeviceArray]:
        if stage not in self._programs:
            self._programs[stage], self.graph_caches[stage] = self._open_program(stage), CudaGraphCache(stage)
        shapes, graph_cache = tuple(tensor.shape for tensor in inputs.values()), self.graph_caches[stage]
        graph = graph_cache.graphs.get(shapes)
        should_capture = graph is None and graph_cache.should_capture(shapes)
        if graph:
            bound = graph.bound
        else:  # a graph needs a program of its own
            bound = self._bind_program(self._open_program(stage) if should_capture else self._programs[stage], inputs)
        block = self._pool.allocate(bound.output_bytes)
        try:
            self._upload_inputs(inputs, bound.addresses)
            if graph:
                call_driver("cuGraphLaunch", graph.executable, self._stream)
            else:
                bound.program.enqueue(self._stream)
            call_driver("cuMemcpyDtoDAsync", block.address, bound.output_address, bound.output_bytes, self._stream)
        finally:
            call_driver("cuStreamSynchronize", self._stream)
        if should_capture:  # after the run: with new shapes, TensorRT first does work that cannot be captured
            graph_cache.capture(shapes, lambda: _CudaGraph(self._device, bound, self._stream), BackendError)
        shift = block.address - bound.output_address
        return {name: DeviceArray(block, bound.addresses[name] + shift, *spec) for name, spec in bound.outputs.items()}

    def _bind_program(self, program: Program, inputs: Mapping[str, Input]) -> _BoundProgram:
        outputs, scratch_bytes = program.prepare({name: tensor.shape for name, tensor in inputs.items()})
        sizes = [tensor.nbytes for tensor in inputs.values()]
        sizes += [math.prod(shape) * dtype.itemsize for shape, dtype in outputs.values()]
        *offsets, scratch_offset = _compute_aligned_offsets(sizes)
        if scratch_offset + scratch_bytes > self._buffer.size:
            for graph_cache in self.graph_caches.values():
                graph_cache.graphs.clear()  # they hold the old addresses
            self._buffer = self._pool.allocate(0)  # releases the old buffer before the new one is allocated
            self._buffer = self._pool.allocate(scratch_offset + scratch_bytes)
        base = self._buffer.address
        addresses = {name: base + offset for name, offset in zip([*inputs, *outputs], offsets, strict=True)}
        program.bind(addresses, base + scratch_offset, scratch_bytes)
        output_offset = offsets[len(inputs)]
        return _BoundProgram(program, addresses, outputs, base + output_offset, scratch_offset - output_offset)

    def _get_staging_buffer(self, size: int) -> PinnedBuffer:
        if size > self._pinned.size:
            self._pinned = PinnedBuffer(self._device, size)
        return self._pinned

    def _upload_inputs(self, inputs: Mapping[str, Input], addresses: Mapping[str, int]) -> None:
        host_sizes = [tensor.nbytes if isinstance(tensor, np.ndarray) else 0 for tensor in inputs.values()]
        *offsets, size = _compute_aligned_offsets(host_sizes)
        pinned = self._get_staging_buffer(size)
        for (name, tensor), offset in zip(inputs.items(), offsets, strict=True):
            if isinstance(tensor, np.ndarray):
                pinned.view(offset, tensor.shape, tensor.dtype)[...] = tensor
                call_driver("cuMemcpyHtoDAsync", addresses[name], pinned.address + offset, tensor.nbytes, self._stream)
            else:
                tensor.copy_to(addresses[name], self._stream)

    def download(self, array: DeviceArray) -> NDArray[Any]:
        pinned = self._get_staging_buffer(array.nbytes)
        call_driver("cuMemcpyDtoHAsync", pinned.address, array.address, array.nbytes, self._stream)
        call_driver("cuStreamSynchronize", self._stream)
        return pinned.view(0, array.shape, array.dtype).copy()


class StreamExecutorPool:
    """Runs stages from any number of threads. `open_program(stage)` must return a new program each time."""

    def __init__(self, device: Device, open_program: Callable[[str], Program]) -> None:
        self._device, self._open_program = device, open_program
        self._idle_executors: deque[_StreamExecutor] = deque()
        register_finalizer(self, _release_executors, device, self._idle_executors)

    @contextmanager
    def _acquire_executor(self) -> Iterator[_StreamExecutor]:
        with self._device.make_current():
            try:
                executor = self._idle_executors.pop()
            except IndexError:
                executor = _StreamExecutor(self._device, self._open_program)
            try:
                yield executor
            finally:
                self._idle_executors.append(executor)
        get_memory_pool(self._device).trim()

    def run(self, stage: str, inputs: Mapping[str, Input]) -> dict[str, DeviceArray]:
        """Run `stage` to completion, and return its outputs on the device."""
        with self._acquire_executor() as executor:
            return executor.run(stage, inputs)

    def download(self, array: DeviceArray) -> NDArray[Any]:
        """Return a copy of `array` on the host."""
        with self._acquire_executor() as executor:
            return executor.download(array)

    @property
    def graph_count(self) -> int:
        """The number of CUDA graphs that the idle executors have captured."""
        return sum(
            len(graph_cache.graphs)
            for executor in list(self._idle_executors)
            for graph_cache in executor.graph_caches.values()
        )


def _release_executors(device: Device, executors: deque[_StreamExecutor]) -> None:
    with device.lock_exclusively():
        executors.clear()
        get_memory_pool(device).trim(0)
