"""TensorRT, its lean runtime and TensorRT-RTX. Tensors stay on the GPU from the first stage to the last."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.bundle import Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.core.images import HostOrDevicePixels
from tallyrt.errors import BackendError, OutOfMemoryError, format_exception_message
from tallyrt.gpu.device_image import DevicePixels
from tallyrt.gpu.driver import select_device
from tallyrt.gpu.kernel_module import load_kernel_module
from tallyrt.gpu.stream_executor import OutputSpec, Shape, StreamExecutorPool
from tallyrt.gpu.tensorrt.engine_cache import PLUGIN_STAGES, CachedEngine, EngineTarget, get_or_build_engine
from tallyrt.gpu.tensorrt.library import FULL_MODULE, LEAN_MODULE, RTX_MODULE, TensorRTLibrary, load_tensorrt

from .base import Backend

_log = logging.getLogger("tallyrt")


class TensorRTBackend(Backend):
    """Runs each stage as a TensorRT engine, which is built on first use and then cached."""

    name = "tensorrt"
    module = FULL_MODULE
    on_gpu = True

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, device: int | None = None) -> None:
        if find_spec(self.module) is None:
            raise ImportError(f"no module named {self.module!r}")
        self.precision, self._device = precision, select_device(device)  # first: TensorRT may crash without a GPU
        self.device_index = self._device.ordinal
        self._library = load_tensorrt(self.module)
        target = EngineTarget(self.module, self._library.version, self._device.name, self._device.ordinal)
        with self._device.lock_exclusively():
            try:
                self._runtime = self._library.trt.Runtime(self._library.logger)
            except (RuntimeError, TypeError):  # how the bindings report a null pointer
                self._library.check_result(None, "start")
        stages = self._load_plugin_stages(bundle, target)
        stages |= {name: self._load_stage(bundle, name, target) for name in bundle.stages if name not in stages}
        self._stages, self.engines = stages, {name: stage.cached_engine for name, stage in stages.items()}
        self.identity = " ".join([target.directory_name, *(self.engines[name].crc32 for name in bundle.stages)])
        self._executors = StreamExecutorPool(self._device, lambda name: _ContextProgram(stages[name]))

    def _load_plugin_stages(self, bundle: Bundle, target: EngineTarget) -> dict[str, _EngineStage]:
        """Return the stages that have custom nodes, built with the plugins; or none if the plugins are unavailable."""
        if self.module == LEAN_MODULE or os.environ.get("TALLYRT_PLUGINS") == "0":
            return {}
        try:
            load_kernel_module(self._device)
            self._library.register_plugins()
            target = replace(target, plugins=True)
            return {name: self._load_stage(bundle, name, target) for name in bundle.stages if name in PLUGIN_STAGES}
        except OutOfMemoryError:
            raise
        except BackendError as error:
            _log.warning("TensorRT runs standard operators in place of tallyrt's plugins: %s", str(error))
            return {}

    def _load_stage(self, bundle: Bundle, name: str, target: EngineTarget) -> _EngineStage:
        def deserialize_engine(cached_engine: CachedEngine) -> _EngineStage:
            with self._device.lock_exclusively():
                engine = self._runtime.deserialize_cuda_engine(cached_engine.plan.read_bytes())
                return _EngineStage(
                    self._library, name, cached_engine, self._library.check_result(engine, f"load {cached_engine.plan}")
                )

        cached_engine = get_or_build_engine(bundle, name, self.precision, target)
        try:
            return deserialize_engine(cached_engine)
        except OutOfMemoryError:
            raise
        except BackendError as error:  # the plan is intact, and of this version, but perhaps of another platform
            _log.warning("%s", format_exception_message(error))
            return deserialize_engine(get_or_build_engine(bundle, name, self.precision, target, rebuild=True))

    @property
    def graph_count(self) -> int:
        """The number of CUDA graphs that have been captured, by calls that have ended."""
        return self._executors.graph_count

    def prepare_image(self, pixels: HostOrDevicePixels) -> HostOrDevicePixels:
        return pixels if isinstance(pixels, DevicePixels) and pixels.device is self._device else np.asarray(pixels)

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        dtypes = self._stages[stage].inputs
        stage_inputs = {name: inputs[name] for name in dtypes}
        host_inputs = {
            name: np.asarray(tensor, dtypes[name])
            for name, tensor in stage_inputs.items()
            if isinstance(tensor, np.ndarray)
        }
        return self._executors.run(stage, stage_inputs | host_inputs)

    def to_host(self, tensor: Any) -> NDArray[Any]:
        return self._executors.download(tensor)


class TensorRTLeanBackend(TensorRTBackend):
    """Runs version-compatible engines on the lean runtime, which has no builder and no plugins."""

    name = "tensorrt-lean"
    module = LEAN_MODULE


class TensorRTRTXBackend(TensorRTBackend):
    """Runs engines on TensorRT-RTX."""

    name = "tensorrt-rtx"
    module = RTX_MODULE


class _EngineStage:
    """An engine, which threads may share, and the types of its tensors."""

    def __init__(self, library: TensorRTLibrary, name: str, cached_engine: CachedEngine, engine: Any) -> None:
        self.library, self.name, self.cached_engine, self.engine = library, name, cached_engine, engine
        self.inputs: dict[str, np.dtype[Any]] = {}
        self.outputs: dict[str, np.dtype[Any]] = {}
        trt = library.trt
        for tensor in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_location(tensor) != trt.TensorLocation.DEVICE:
                raise BackendError(f"TensorRT requires {tensor!r} of the {name} stage in host memory")
            dtypes = self.inputs if engine.get_tensor_mode(tensor) == trt.TensorIOMode.INPUT else self.outputs
            dtypes[tensor] = np.dtype(trt.nptype(engine.get_tensor_dtype(tensor)))
        self.runtime_config = library.check_result(engine.create_runtime_config(), f"configure the {name} stage")
        self.runtime_config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        if library.module == RTX_MODULE:  # it compiles kernels for each new context, unless the contexts share a cache
            self._kernel_cache = self.runtime_config.create_runtime_cache()
            self.runtime_config.set_runtime_cache(self._kernel_cache)


class _ContextProgram:
    """An execution context as a `Program`. It uses its executor's scratch memory, so each context costs little."""

    def __init__(self, stage: _EngineStage) -> None:
        self._stage, self._check_result = stage, stage.library.check_result
        context = stage.engine.create_execution_context(stage.runtime_config)
        self._context = self._check_result(context, f"start the {stage.name} stage")

    def prepare(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, OutputSpec], int]:
        context, stage = self._context, self._stage
        for name, shape in shapes.items():
            self._check_result(
                context.set_input_shape(name, shape), f"set the shape of {name} to {shape} in the {stage.name} stage"
            )
        outputs = {name: (tuple(context.get_tensor_shape(name)), dtype) for name, dtype in stage.outputs.items()}
        self._check_result(
            all(min(shape, default=0) > 0 for shape, _ in outputs.values()),
            f"infer the output shapes of the {stage.name} stage",
        )
        # Zero is also how it reports a failure, and the engine's upper bound is right in either case.
        return outputs, context.update_device_memory_size_for_shapes() or stage.engine.device_memory_size_v2

    def bind(self, addresses: Mapping[str, int], scratch: int, scratch_bytes: int) -> None:
        self._context.set_device_memory(scratch, scratch_bytes)
        for name, address in addresses.items():
            self._check_result(self._context.set_tensor_address(name, address), f"set the address of {name}")

    def enqueue(self, stream: int) -> None:
        self._check_result(self._context.execute_async_v3(stream), f"run the {self._stage.name} stage")
