"""OpenVINO on the CPU."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from tallyrt.core.bundle import Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.core.settings import FP32_STAGES
from tallyrt.errors import BackendError, format_exception_message

from .base import Backend
from .cpu_features import cpu_has_bf16, cpu_has_vnni, import_openvino
from .openvino_cache import CompiledModel, get_or_compile_model

# OpenVINO caches up to 5,000 kernels, one for each layer and input shape. GeCo has few tile sizes, but GauNet
# has thousands, so its memory would grow with each new image size.
_DENSITY_CACHE_CAPACITY = 100


class OpenVINOBackend(Backend):
    """Runs each stage as a compiled OpenVINO model on the CPU.

    With int8, the other layers run in bf16 if this CPU and the one that verified the bundle both have it.
    """

    name = "openvino"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None) -> None:
        if precision == "auto":
            candidates = (
                candidate
                for candidate, is_supported in (("int8", cpu_has_vnni), ("bf16", cpu_has_bf16))
                if bundle.is_verified(self.name, candidate) and is_supported()
            )
            precision = next(candidates, "fp32")
        elif precision == "bf16" and not cpu_has_bf16():
            raise BackendError("openvino cannot run bf16 on this CPU, which has no bf16 instructions")
        elif precision == "int8" and not cpu_has_vnni():
            raise BackendError("openvino cannot run int8 on this CPU, which has no VNNI instructions")
        elif precision == "int8" and not bundle.has_variant("int8-openvino"):
            raise BackendError(f"{bundle.path} has no int8 graph: export it with --precision int8")
        self.precision = precision
        exported_with_bf16 = any(record["precision"] == "bf16" for record in bundle.verification)
        uses_bf16 = precision == "bf16" or (precision == "int8" and exported_with_bf16 and cpu_has_bf16())
        core = import_openvino().Core()
        self._stages = {}
        for stage in bundle.stages:
            path = bundle.get_graph_path(stage, f"{precision}-openvino", "fp32-openvino", "fp32-inlined")
            options: dict[str, Any] = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_PRECISION_HINT": "bf16" if uses_bf16 and stage not in FP32_STAGES else "f32",
                "ENABLE_CPU_PINNING": False,  # the cores belong to the application
            }
            if stage == "density":
                options["CPU_RUNTIME_CACHE_CAPACITY"] = _DENSITY_CACHE_CAPACITY
            try:
                self._stages[stage] = _CompiledStage(get_or_compile_model(core, bundle, path, options, threads))
                if stage == "encoder":
                    self._stages[stage].warm_up()
            except RuntimeError as error:
                raise BackendError(f"openvino cannot load {path}: {format_exception_message(error)}") from error

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        try:
            return self._stages[stage].run(inputs)
        except RuntimeError as error:
            raise BackendError(f"openvino failed in the {stage} stage: {format_exception_message(error)}") from error


class _CompiledStage:
    """A compiled graph, with one request for each concurrent call."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled
        self._idle_requests: deque[Any] = deque()

    def warm_up(self) -> None:
        """Run on a tiny image, so that the mapped weights are released before a large image's features exist."""
        inputs = {}
        for name, port in zip(self._compiled.inputs, self._compiled.model.inputs, strict=True):
            shape = [dimension.min_length or 2 for dimension in port.partial_shape]
            inputs[name] = np.zeros(shape, port.element_type.to_dtype())
        self.run(inputs)
        self._compiled.release_pages()

    def run(self, inputs: Tensors) -> Tensors:
        try:
            request = self._idle_requests.pop()
        except IndexError:
            request = self._compiled.model.create_infer_request()
        results = request.infer([inputs[name] for name in self._compiled.inputs], share_inputs=True)
        self._idle_requests.append(request)
        return dict(zip(self._compiled.outputs, results.values(), strict=True))
