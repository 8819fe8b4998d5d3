"""ONNX Runtime on a GPU, with outputs bound to the device."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.core.bundle import Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.errors import BackendError, create_gpu_error, format_exception_message
from tallyrt.gpu.driver import select_device

from .base import Backend
from .onnxruntime import import_onnxruntime


class OnnxRuntimeCudaBackend(Backend):
    """Runs each stage with the CUDA execution provider, and never falls back to the CPU."""

    name = "onnxruntime-cuda"
    on_gpu = True
    provider, device_type = "CUDAExecutionProvider", "cuda"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None, device: int | None = None) -> None:
        onnxruntime = import_onnxruntime()
        if self.provider not in onnxruntime.get_available_providers():
            raise ImportError(f"this onnxruntime has no {self.provider}")
        gpu = select_device(device)
        self.precision, self.device_index = precision, gpu.ordinal
        self.identity = f"{onnxruntime.__version__} {gpu.name}"
        onnxruntime.preload_dlls()  # CUDA and cuDNN, if they came from pip
        # The exhaustive search would time every convolution again for each new size of image.
        options = {"device_id": gpu.ordinal, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        self._sessions = {}
        for stage in bundle.stages:
            path = bundle.get_graph_path(stage, precision)
            try:
                session = onnxruntime.InferenceSession(str(path), providers=[(self.provider, options)])
            except Exception as error:  # its error classes share no other base
                raise create_gpu_error(f"{self.name} cannot load {path}", format_exception_message(error)) from error
            if self.provider not in session.get_providers():  # it only logs a fallback to the CPU
                raise BackendError(f"{self.name} cannot use the GPU: check its versions of CUDA and cuDNN")
            session.disable_fallback()
            self._sessions[stage] = session

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        session = self._sessions[stage]
        binding, output_names = session.io_binding(), [port.name for port in session.get_outputs()]
        stage_inputs = {port.name: inputs[port.name] for port in session.get_inputs()}
        host_inputs = {
            name: np.ascontiguousarray(tensor)
            for name, tensor in stage_inputs.items()
            if isinstance(tensor, np.ndarray)
        }
        try:
            for name, tensor in (stage_inputs | host_inputs).items():
                (binding.bind_cpu_input if name in host_inputs else binding.bind_ortvalue_input)(name, tensor)
            for name in output_names:
                binding.bind_output(name, self.device_type, self.device_index)
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)  # it waits for its own stream
        except Exception as error:
            raise create_gpu_error(
                f"{self.name} failed in the {stage} stage", format_exception_message(error)
            ) from error
        return dict(zip(output_names, binding.get_outputs(), strict=True))

    def to_host(self, tensor: Any) -> NDArray[Any]:
        return tensor.numpy()
