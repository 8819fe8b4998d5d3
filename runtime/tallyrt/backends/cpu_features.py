"""Imports OpenVINO without telemetry, and detects the CPU's bf16 and VNNI instructions."""

from __future__ import annotations

import functools
import importlib
import os
import platform
import sys
import threading
from typing import Any

import numpy as np

_CONVERTER_MODULE = "openvino.tools.ovc"
_ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_import_lock = threading.Lock()


def import_openvino() -> Any:
    """Import OpenVINO without its model converter, which sends a telemetry event as it is imported.

    The user's telemetry settings stay as they are, and `openvino.convert_model` loads the converter when asked for.
    """

    def load_converter_lazily(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER_MODULE).convert_model

    with _import_lock:
        if "openvino" not in sys.modules:
            # Importing it now raises ImportError, which OpenVINO handles.
            sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
            try:
                vars(importlib.import_module("openvino")).setdefault("__getattr__", load_converter_lazily)
            finally:
                del sys.modules[_CONVERTER_MODULE]
        return importlib.import_module("openvino")


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions that oneDNN is allowed to use.

    OpenVINO reports the hardware's even when `ONEDNN_MAX_CPU_ISA` excludes them, and bf16 is then many times slower.
    """
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISAS_WITHOUT_BF16:
        return False
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@functools.cache
def cpu_has_vnni() -> bool:
    """Return whether the CPU has VNNI, without which x86's int8 products overflow in 16 bits.

    OpenVINO does not report it, so this runs a convolution that would overflow.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    openvino = import_openvino()
    opset, channels = openvino.opset13, 64
    pixels = opset.parameter([1, channels, 4, 4], np.float32)
    weights = opset.convert(opset.constant(np.full((channels, channels, 1, 1), 127, np.int8)), np.float32)
    quantized = opset.fake_quantize(pixels, *np.array([0, 255, 0, 255], np.float32), 256)
    output = opset.convolution(quantized, opset.multiply(weights, np.float32(0.5)), [1, 1], [0, 0], [0, 0], [1, 1])
    model = openvino.Model([output], [pixels])
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return bool((compiled(np.full((1, channels, 4, 4), 255, np.float32))[0] == channels * 255 * 127 / 2).all())
