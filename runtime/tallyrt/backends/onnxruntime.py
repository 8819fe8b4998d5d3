"""ONNX Runtime on the CPU."""

from __future__ import annotations

import os
from typing import Any

from tallyrt.core.bundle import Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.errors import BackendError, format_exception_message

from .base import Backend


def import_onnxruntime() -> Any:
    """Import ONNX Runtime with telemetry disabled, unless the user has set `ORT_DISABLE_TELEMETRY`.

    Official builds upload usage events unless that variable is set at import.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class OnnxRuntimeBackend(Backend):
    """Runs each stage in an ONNX Runtime session on the CPU, in fp32."""

    name = "onnxruntime"

    def __init__(self, bundle: Bundle, precision: str, threads: int | None) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        # Each stage has its own threads, which would spin on the cores that the next stage needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._sessions = {}
        for stage in bundle.stages:
            path = bundle.get_graph_path(stage, "fp32-onnxruntime", "fp32-openvino")
            try:
                session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            except Exception as error:  # its error classes share no other base
                raise BackendError(f"onnxruntime cannot load {path}: {format_exception_message(error)}") from error
            self._sessions[stage] = session

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        session = self._sessions[stage]
        names = [output.name for output in session.get_outputs()]
        feed = {port.name: inputs[port.name] for port in session.get_inputs()}
        try:
            return dict(zip(names, session.run(names, feed), strict=True))
        except Exception as error:
            raise BackendError(f"onnxruntime failed in the {stage} stage: {format_exception_message(error)}") from error
