"""Fakes of the CUDA driver and of TensorRT's runtime, in host memory.

They test tallyrt's own logic, and are no evidence about a GPU. They fail deterministically where a GPU fails
intermittently: a stream runs nothing until it is synchronized, new memory is poisoned, and every address and context is
validated.
"""

import ctypes
import sys
import threading
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from cuda.bindings import driver as cuda

from tallyrt.backends.onnxruntime import import_onnxruntime
from tallyrt.gpu import driver, kernel_module, nvrtc
from tallyrt.gpu.tensorrt import builder, library

PRIMARY_CONTEXT = 77
STATUS = cuda.CUresult
CONTEXT_FREE_PREFIXES = ("cuInit", "cuDevice", "cuCtxPush", "cuCtxGetCurrent", "cuPointer")


def has_driver():
    """Return whether the machine has libcuda, with or without a GPU."""
    with suppress(RuntimeError):
        return bool(cuda.cuInit(0))
    return False


class DriverError(Exception):
    """Makes the fake driver function that raises it return the status `args[0]`."""

    pass


def view_bytes(address, size):
    """Return `size` bytes of host memory at `address` as an array, without validation."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))


class FakeDriver:
    """Implements the driver functions that tallyrt calls, and records their names in `calls`."""

    def __init__(self):
        self.memory, self.pinned, self.streams, self.capturing, self.graphs = {}, {}, {2: []}, {}, {}
        self.free_bytes, self.calls, self.pointer_attributes = 1 << 34, [], {}
        self.device_count, self.capability, self.symbols, self.launches = 2, (8, 6), {}, []
        self._handle_counter, self._thread_state, self._lock = count(100), threading.local(), threading.RLock()

    def install(self, monkeypatch):
        """Replace the functions of `cuda.bindings.driver` for the duration of a test."""
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(cuda, name, self._wrap_function(name, getattr(cuda, name)))
        monkeypatch.setattr(driver, "_devices", {})

    def _wrap_function(self, name, real_function):
        def function(*arguments):
            if name not in self.calls:  # the real binding checks the arguments' types before it loads the driver
                with pytest.raises(RuntimeError):
                    real_function(*arguments)
            self.calls.append(name)
            assert name.startswith(CONTEXT_FREE_PREFIXES) or self.contexts[-1:] == [PRIMARY_CONTEXT], (
                f"{name} has no context"
            )
            if name in ("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost", "cuCtxSynchronize"):
                assert not self.capturing, f"{name} would invalidate a capture"
            try:
                result = getattr(self, name)(*arguments)
            except DriverError as error:
                return error.args[0], None
            return (STATUS.CUDA_SUCCESS,) if result is None else (STATUS.CUDA_SUCCESS, result)

        return function

    @property
    def contexts(self):
        """This thread's context stack."""
        return vars(self._thread_state).setdefault("stack", [])

    def view_allocation(self, address, size, pinned=False):
        """Return `size` bytes at `address`, which must lie inside one device or pinned allocation."""
        with self._lock:
            blocks = list((self.pinned if pinned else self.memory).items())
        is_allocated = any(start <= int(address) <= start + len(block) - size for start, block in blocks)
        assert is_allocated, f"{size} bytes at {int(address):#x} are outside every allocation"
        return view_bytes(address, size)

    def enqueue(self, stream, operation):
        """Append the callable `operation` to `stream`, or to the graph that it is capturing."""
        self.capturing.get(stream, self.streams[stream]).append(operation)

    def _allocate(self, table, size):
        raw = np.full(size + 512, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 512 :][:size]
        with self._lock:
            table[block.ctypes.data] = block
        return block.ctypes.data

    def _enqueue_copy(self, stream, target, source, size, pinned=None):
        self.enqueue(
            stream,
            lambda: np.copyto(
                self.view_allocation(target, size, pinned == "to"), self.view_allocation(source, size, pinned == "from")
            ),
        )

    def create_array(self, content, stream=None, **interface):
        """Return an application's device array, whose `content` is not written until `stream` is synchronized."""
        address, stream = self._allocate(self.memory, content.nbytes), stream or self.cuStreamCreate(1)
        self.enqueue(stream, lambda: np.copyto(view_bytes(address, content.nbytes), content.ravel().view(np.uint8)))
        fields = {"shape": content.shape, "typestr": content.dtype.str, "data": (address, False), "version": 2}
        return SimpleNamespace(__cuda_array_interface__=fields | interface, address=address)

    # fmt: off
    def cuInit(self, flags): ...
    def cuDeviceGet(self, ordinal): return cuda.CUdevice(ordinal)
    def cuDeviceGetName(self, length, device): return b"No GPU".ljust(length, b"\0")
    def cuDeviceGetAttribute(self, attribute, device): return self.capability["MINOR" in attribute.name]
    def cuDeviceGetCount(self): return self.device_count
    def cuModuleLoadData(self, cubin): return cuda.CUmodule(1)
    def cuDevicePrimaryCtxRetain(self, device): return cuda.CUcontext(PRIMARY_CONTEXT)
    def cuCtxPushCurrent(self, context): self.contexts.append(int(context))
    def cuCtxPopCurrent(self): return self.contexts.pop()
    def cuCtxGetCurrent(self): return cuda.CUcontext(*self.contexts[-1:])
    def cuCtxGetDevice(self): return cuda.CUdevice(0)
    def cuMemHostAlloc(self, size, flags): return self._allocate(self.pinned, size)
    def cuMemFreeHost(self, address): del self.pinned[address]
    def cuMemcpyDtoDAsync(self, target, source, size, stream): self._enqueue_copy(stream, target, source, size)
    def cuMemcpyHtoDAsync(self, target, source, size, stream): self._enqueue_copy(stream, target, source, size, "from")
    def cuMemcpyDtoHAsync(self, target, source, size, stream): self._enqueue_copy(stream, target, source, size, "to")
    def cuStreamDestroy(self, stream): assert not self.streams.pop(stream)
    def cuStreamBeginCapture(self, stream, mode): self.capturing[stream] = []
    def cuStreamEndCapture(self, stream): return self._create_graph(self.capturing.pop(stream))
    def cuGraphInstantiate(self, graph, flags): return self._create_graph(self.graphs[graph])
    def cuGraphDestroy(self, graph): del self.graphs[graph]
    def cuGraphExecDestroy(self, graph): del self.graphs[graph]
    def cuGraphLaunch(self, graph, stream): self.streams[stream] += self.graphs[graph]
    # fmt: on

    def _create_graph(self, operation):
        self.graphs[handle := next(self._handle_counter)] = operation
        return handle

    def cuMemsetD8Async(self, target, value, size, stream):
        self.enqueue(stream, lambda: self.view_allocation(target, size).fill(value))

    def cuModuleGetFunction(self, module, symbol):
        self.symbols[handle := next(self._handle_counter)] = symbol.decode()
        return cuda.CUfunction(handle)

    def cuLaunchKernel(self, function, *configuration):
        self.launches.append((self.symbols[int(function)], *configuration))

    def cuMemAlloc(self, size):
        if size > self.free_bytes:
            raise DriverError(STATUS.CUDA_ERROR_OUT_OF_MEMORY)
        self.free_bytes -= size
        return cuda.CUdeviceptr(self._allocate(self.memory, size))

    def cuMemFree(self, address):
        with self._lock:
            self.free_bytes += len(self.memory.pop(address))

    def cuPointerGetAttributes(self, number, attributes, address):
        return self.pointer_attributes.get(address, [0, cuda.CUcontext(PRIMARY_CONTEXT)])

    def cuMemcpy3DAsync(self, copy, stream):
        on_host, width = copy.dstMemoryType == cuda.CUmemorytype.CU_MEMORYTYPE_HOST, copy.WidthInBytes
        source, target = int(copy.srcDevice), int(copy.dstHost if on_host else copy.dstDevice)
        assert copy.Depth == 1 and width <= min(copy.srcPitch, copy.dstPitch) and copy.Height <= copy.dstHeight
        rows = [(target + row * copy.dstPitch, source + row * copy.srcPitch) for row in range(copy.Height)]
        view_target = view_bytes if on_host else self.view_allocation
        self.enqueue(
            stream,
            lambda: [
                np.copyto(view_target(destination, width), self.view_allocation(start, width))
                for destination, start in rows
            ],
        )

    def cuStreamCreate(self, flags):
        self.streams[handle := next(self._handle_counter)] = []
        return handle

    def cuStreamSynchronize(self, stream):
        assert stream not in self.capturing
        while self.streams[stream]:
            self.streams[stream].pop(0)()

    def cuCtxSynchronize(self):
        for stream in list(self.streams):
            self.cuStreamSynchronize(stream)


@cache
def get_session(path):
    """Return a cached ONNX Runtime session for the graph at `path`."""
    return import_onnxruntime().InferenceSession(path)


class FakeTensorRT:
    """Runs engines with ONNX Runtime: a plan holds a version and the path of a graph. The enums are TensorRT-RTX's.

    To inject failures, set `load_error` to a message, or `corrupt_outputs` to a function of a graph's path and outputs.
    """

    def __init__(self, gpu, monkeypatch):
        self.real, self.gpu, self.monkeypatch = pytest.importorskip("tensorrt_rtx"), gpu, monkeypatch
        self.build_configs, self.load_error, self.corrupt_outputs = [], None, lambda graph, outputs: outputs
        monkeypatch.setattr(builder, "build_engine", self.build_engine)
        kernels = nvrtc.CompiledKernels(b"cubin", {name: name for name in nvrtc.KERNEL_NAMES})
        monkeypatch.setattr(kernel_module, "get_compiled_kernels", lambda architecture: kernels)
        self.install("tensorrt", "10.16.1")

    def install(self, name, version):
        """Make the fake importable as the module `name`, of `version`."""
        fields = vars(self.real) | {"__version__": version, "__spec__": ModuleSpec(name, None)}
        fields["Runtime"] = lambda logger: assert_api_subset(self.real.Runtime, FakeRuntime(self, logger, version))
        self.monkeypatch.setitem(sys.modules, name, SimpleNamespace(**fields))
        self.version = version
        library.load_tensorrt.cache_clear()

    def build_engine(self, config):
        self.build_configs.append(config)
        Path(config.plan).parent.mkdir(parents=True, exist_ok=True)
        Path(config.plan).write_text(f"{self.version}\n{Path(config.graph).resolve()}")
        return sum(node.domain == "tallyrt" for node in onnx.load(config.graph).graph.node) if config.plugins else 0


def assert_api_subset(real, fake):
    """Return `fake`, after asserting that the class `real` has all of its public attributes."""
    assert {name for name in dir(type(fake)) if not name.startswith("_")} <= set(dir(real))
    return fake


class FakeRuntime:
    def __init__(self, trt, logger, version):
        self._trt, self._logger, self._version = trt, logger, version

    def deserialize_cuda_engine(self, plan):
        version, graph = plan.decode().split("\n")
        if message := self._trt.load_error or (version != self._version and "the version tag does not match"):
            return self._logger.log(self._trt.real.ILogger.Severity.ERROR, message)
        return assert_api_subset(self._trt.real.ICudaEngine, FakeEngine(self._trt, graph))


class FakeRuntimeConfig:
    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy


class FakeEngine:
    device_memory_size_v2 = num_io_tensors = 0

    def __init__(self, trt, graph):
        self._trt, self._graph, self._session, self._outputs = trt, graph, get_session(graph), {}
        self._inputs = [port.name for port in self._session.get_inputs()]
        ports = self._session.get_inputs() + self._session.get_outputs()
        self._types = {port.name: port.type[7:-1].replace("float", "float32") for port in ports}
        self.num_io_tensors = len(ports)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_dtype(self, name):
        return getattr(self._trt.real, self._types[name])

    def get_tensor_location(self, name):
        return self._trt.real.TensorLocation.DEVICE

    def get_tensor_mode(self, name):
        return getattr(self._trt.real.TensorIOMode, "INPUT" if name in self._inputs else "OUTPUT")

    def create_runtime_config(self):
        return assert_api_subset(self._trt.real.IRuntimeConfig, FakeRuntimeConfig())

    def create_execution_context(self, config):
        assert config.strategy == self._trt.real.ExecutionContextAllocationStrategy.USER_MANAGED
        return assert_api_subset(self._trt.real.IExecutionContext, FakeContext(self))

    def _run(self, inputs):
        return dict(zip(list(self._types)[len(inputs) :], self._session.run(None, inputs), strict=True))

    def _get_output_shapes(self, shapes):
        if (key := tuple(shapes.values())) not in self._outputs:
            outputs = self._run({name: np.ones(shape, self._types[name]) for name, shape in shapes.items()})
            self._outputs[key] = {name: output.shape for name, output in outputs.items()}
        return self._outputs[key]


class FakeContext:
    def __init__(self, engine):
        self._engine, self._gpu, self._shapes, self._addresses, self._has_run = engine, engine._trt.gpu, {}, {}, False

    def set_input_shape(self, name, shape):
        self._shapes[name], self._has_run = shape, False
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def get_tensor_shape(self, name):
        return self._engine._get_output_shapes(self._shapes)[name]

    def update_device_memory_size_for_shapes(self):
        return 1000

    def set_device_memory(self, address, size):
        self._scratch = address, size

    def _view_tensor(self, name, shape):
        dtype = np.dtype(self._engine._types[name])
        return (
            self._gpu.view_allocation(self._addresses[name], np.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        )

    def _run_inference(self):
        self._gpu.view_allocation(*self._scratch).fill(0xFF)
        outputs = self._engine._run({name: self._view_tensor(name, shape) for name, shape in self._shapes.items()})
        for name, output in self._engine._trt.corrupt_outputs(self._engine._graph, outputs).items():
            self._view_tensor(name, output.shape)[...] = output

    def execute_async_v3(self, stream):
        assert self._gpu.contexts[-1] == PRIMARY_CONTEXT and (self._has_run or stream not in self._gpu.capturing)
        self._gpu.enqueue(stream, self._run_inference)
        self._has_run = True
        return True


def link_bundle(bundle, directory):
    """Link the files of `bundle` into `directory` and return it, so that fake engines stay out of the shared cache."""
    for file in filter(Path.is_file, bundle.iterdir()):
        (directory / file.name).symlink_to(file)
    return directory
