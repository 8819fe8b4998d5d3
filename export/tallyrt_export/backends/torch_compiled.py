"""The back ends on torch.compile: `torch-cuda`, for GPUs without TensorRT, and the profiler's tuned CPU baseline."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config

from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.core.settings import FP32_STAGES
from tallyrt.errors import BackendError, create_gpu_error, format_exception_message
from tallyrt.gpu.graph_cache import CudaGraphCache
from tallyrt_export import torch_kernels
from tallyrt_export.ops.gaussian_conv import replace_gaussian_layers
from tallyrt_export.stages import Model, NmsFunction, TorchTensors, get_stages
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.hiera import Hiera
from tallyrt_training.geco.model import GeCo

from .torch_eager import TorchEagerBackend, disable_tf32

GraphReplay = Callable[[TorchTensors], TorchTensors]
"""Runs a captured CUDA graph on new inputs, and returns copies of its outputs."""

_AUTOCAST_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# Past its recompilation limit, dynamo would silently run eagerly, and that time would be reported as compiled.
_NO_EAGER_FALLBACK = {"recompile_limit": 64, "fail_on_recompile_limit_hit": True}


class _CompiledStagesBackend(TorchEagerBackend):
    """Holds each stage under torch.compile. Those in `static_stages` are compiled again for each input shape."""

    def __init__(self, model: Model, precision: str, compiler: str, static_stages: Collection[str] = ()) -> None:
        super().__init__(model)
        self.precision, self._stages = precision, get_stages(model)
        self._functions = {
            name: torch.compile(stage.compute, backend=compiler, dynamic=False if name in static_stages else None)
            for name, stage in self._stages.items()
        }

    def _call_compiled_stage(self, stage: str, inputs: TorchTensors, *arguments: NmsFunction) -> TorchTensors:
        """Run `stage` under autocast, unless it needs fp32. Floating-point outputs are returned in fp32."""
        dtype = _AUTOCAST_DTYPES.get(self.precision)
        enabled = dtype is not None and stage not in FP32_STAGES
        with torch.autocast(self.device.type, dtype, enabled=enabled, cache_enabled=False):
            outputs = self._functions[stage](self.model, inputs, *arguments)
        return {name: output.float() if output.is_floating_point() else output for name, output in outputs.items()}


class TorchCpuCompileBackend(_CompiledStagesBackend):
    """Runs on the CPU with frozen, prepacked weights, channels last and optional bf16 autocast. It changes `model`.

    Each image size is compiled separately, which runs fastest. The small fp32 stages run eagerly.
    """

    def __init__(self, model: Model, precision: str, compiler: str = "inductor") -> None:
        static_stages = get_stages(model).keys() - {"refiner"}
        super().__init__(model.to(memory_format=torch.channels_last), precision, compiler, static_stages)
        if isinstance(model, GeCo) and isinstance(model.backbone, Hiera):
            model.backbone.get_position_table()  # cached during the first run, it would cause a recompilation

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        if stage in FP32_STAGES:
            return super().run(stage, inputs)
        tensors = self._convert_inputs(self._stages[stage], inputs)
        if stage == "encoder":  # tiles of one size read slightly different spans of the image
            torch._dynamo.mark_dynamic(tensors["pixels"], [0, 1])
        with torch.no_grad(), inductor_config.patch(freezing=True), dynamo_config.patch(_NO_EAGER_FALLBACK):
            return self._call_compiled_stage(stage, tensors)


class TorchCompileBackend(_CompiledStagesBackend):
    """Runs in fp32 or under fp16 autocast, on the device that holds the model. It changes `model`.

    With `kernels`, tallyrt's CUDA kernels replace PyTorch's operators for the peaks and the Gaussian layers.
    """

    name = "torch-cuda"
    on_gpu = True

    def __init__(self, model: Model, precision: str, kernels: bool, compiler: str = "inductor") -> None:
        if kernels and isinstance(model, GauNet) and model.config.sigma <= 1:  # the kernel supports no wider blur
            model = replace_gaussian_layers(model, torch_kernels.gaussian_readings)
        super().__init__(model, precision, compiler)
        if precision == "fp16":  # or autocast would round these weights again on every run
            for module in (model.network if isinstance(model, GauNet) else model.backbone).modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    module.half()
        self._uses_kernels = kernels
        self._lock = threading.Lock()  # neither compilation nor a CUDA graph's buffers are thread-safe

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        try:
            with self._lock, torch.no_grad(), disable_tf32():
                outputs = self._launch_stage(stage, self._convert_inputs(self._stages[stage], inputs))
                if self.device.type == "cuda":  # the next stage may be called from another thread's stream
                    torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError as error:  # the compiler's errors, and OutOfMemoryError
            raise create_gpu_error(
                f"{self.name} failed in the {stage} stage", format_exception_message(error)
            ) from error
        return outputs

    def _launch_stage(self, stage: str, inputs: TorchTensors) -> TorchTensors:
        """Enqueue `stage` on the current stream, without synchronizing."""
        if self._uses_kernels and self._stages[stage].finds_peaks:
            return self._call_compiled_stage(stage, inputs, torch_kernels.local_max_nms)
        return self._call_compiled_stage(stage, inputs)


class TorchCudaGraphBackend(TorchCompileBackend):
    """Also captures a CUDA graph for each stage and set of input shapes that recurs."""

    def __init__(self, model: Model, precision: str, kernels: bool) -> None:
        super().__init__(model, precision, kernels)
        self.identity = f"{torch.__version__} {torch.cuda.get_device_name(self.device)} kernels={kernels}"
        self.graph_caches = {name: CudaGraphCache[GraphReplay](name) for name in self._stages}
        # The graphs share their memory, which is safe as one runs at a time and its outputs are copied at once.
        self._memory_pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def _launch_stage(self, stage: str, inputs: TorchTensors) -> TorchTensors:
        shapes, cache = tuple(tensor.shape for tensor in inputs.values()), self.graph_caches[stage]
        with torch.cuda.device(self.device):
            if shapes not in cache.graphs and cache.should_capture(shapes):
                cache.capture(shapes, partial(self._capture_graph, stage, inputs), RuntimeError)
            return cache.graphs[shapes](inputs) if shapes in cache.graphs else super()._launch_stage(stage, inputs)

    def _capture_graph(self, stage: str, inputs: TorchTensors) -> GraphReplay:
        static_inputs, graph = {name: tensor.clone() for name, tensor in inputs.items()}, torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # a failed capture would not restore the caller's stream
            super()._launch_stage(stage, static_inputs)  # libraries set up their state for a stream on first use
            with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
                static_outputs = super()._launch_stage(stage, static_inputs)

        def replay_graph(new_inputs: TorchTensors) -> TorchTensors:
            for name, tensor in new_inputs.items():
                static_inputs[name].copy_(tensor)
            graph.replay()
            return {name: tensor.clone() for name, tensor in static_outputs.items()}

        return replay_graph


def select_torch_device(index: int | None) -> torch.device:
    """Return the GPU of this index or, if it is None, the current one. Raises `BackendError` if PyTorch lacks it."""
    if not torch.cuda.is_available():
        raise BackendError(f"PyTorch {torch.__version__} finds no GPU: it needs a CUDA build and an NVIDIA driver")
    if index is not None and index >= (device_count := torch.cuda.device_count()):
        raise BackendError(f"device must be 0 to {device_count - 1}, the index of a visible GPU, got {index}")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def compile_on_gpu(model: Model, precision: str, device: torch.device) -> TorchCudaGraphBackend:
    """Move `model` to `device`, and return its back end: with tallyrt's kernels, if they can be loaded."""
    try:
        torch_kernels.load_kernels(device.index)
    except BackendError as error:
        logging.getLogger("tallyrt").warning("PyTorch runs its own operators in place of tallyrt's kernels: %s", error)
        return TorchCudaGraphBackend(model.to(device), precision, kernels=False)
    return TorchCudaGraphBackend(model.to(device), precision, kernels=True)


def open_torch_cuda(
    bundle: Bundle, precision: str, threads: int | None, device: int | None = None
) -> TorchCudaGraphBackend:
    """Open the `torch-cuda` back end on the checkpoint in `bundle`, on the GPU of index `device`."""
    gpu = select_torch_device(device)
    try:
        return compile_on_gpu(Checkpoint.load(bundle.verify_file(CHECKPOINT_NAME)).build_model(), precision, gpu)
    except RuntimeError as error:
        raise create_gpu_error("torch-cuda cannot load the model", format_exception_message(error)) from error
