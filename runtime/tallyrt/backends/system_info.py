"""The machine and the installed packages, for reports and for `tallyrt doctor`."""

from __future__ import annotations

import os
import platform
from importlib import metadata
from typing import Any

from tallyrt.errors import BackendError

from .cpu_features import cpu_has_bf16, cpu_has_vnni, import_openvino

_PACKAGES = (
    *("tallyrt", "numpy", "pillow", "openvino", "onnxruntime", "onnxruntime-gpu", "torch", "onnx", "onnxscript"),
    *("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "tensorrt-rtx-cu12", "tensorrt-rtx-cu13"),
    *("tensorrt", "tensorrt-cu12", "tensorrt-cu13", "tensorrt-lean-cu12", "tensorrt-lean-cu13"),
)


def get_installed_versions() -> dict[str, str]:
    """Return the version of each relevant package that is installed, by name."""
    return {name: distribution.version for name in _PACKAGES for distribution in metadata.distributions(name=name)}


def describe_machine() -> dict[str, Any]:
    """Return the CPU's model, core count and instruction sets, and the software versions."""
    return {
        "cpu": import_openvino().Core().get_property("CPU", "FULL_DEVICE_NAME").strip(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "bf16": cpu_has_bf16(),
        "vnni": cpu_has_vnni(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "packages": get_installed_versions(),
    }


def describe_instruction_sets(machine: dict[str, Any]) -> str:
    """Return text such as "with bf16, no VNNI" for a result of `describe_machine`."""
    return f"{'with' if machine['bf16'] else 'no'} bf16, {'with' if machine['vnni'] else 'no'} VNNI"


def describe_gpu(ordinal: int | None = None) -> str:
    """Return the name and architecture of the GPU that a back end would select, or why there is none."""
    try:
        from tallyrt.gpu.driver import select_device

        device = select_device(ordinal)
    except ImportError:
        return "not detected: the `cuda` extra is not installed"
    except BackendError as error:
        return f"none: {error}"
    return f"{device.name}, sm_{device.architecture}"
