"""The back ends by name, each imported only when used.

Each is a factory `(bundle, precision, threads) -> Backend`. One that runs on a GPU also takes the keyword `device`.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from importlib.metadata import EntryPoint, distributions, entry_points
from importlib.util import find_spec

from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError, format_exception_message

from .base import Backend

PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")
_ENTRY_POINT_GROUP = "tallyrt.backends"
_GPU_PRECISIONS = ("fp16", "fp32")


@dataclass(frozen=True)
class BackendSpec:
    """Describes a back end without importing it.

    `factory` is None if an entry point registers it. `module` is present if it is installed. `automatic` is whether
    "auto" considers it.
    """

    factory: str | None
    module: str
    precisions: tuple[str, ...]
    install_hint: str
    _: KW_ONLY
    on_gpu: bool
    automatic: bool = True

    @property
    def is_installed(self) -> bool:
        """Whether the back end's library is installed."""
        if self.module == "onnxruntime-gpu":  # its module has the name of the CPU package's
            return any(distributions(name=self.module))
        return find_spec(self.module) is not None


BACKEND_SPECS = {  # in the order that "auto" tries them
    "tensorrt": BackendSpec(
        "tensorrt:TensorRTBackend", "tensorrt", _GPU_PRECISIONS, "`tensorrt-cu13` or `tensorrt-cu12` extra", on_gpu=True
    ),
    "tensorrt-lean": BackendSpec(
        "tensorrt:TensorRTLeanBackend",
        "tensorrt_lean",
        _GPU_PRECISIONS,
        "`cuda` or `cuda-cu12` extra, and tensorrt-lean",
        on_gpu=True,
    ),
    "onnxruntime-cuda": BackendSpec(
        "onnxruntime_cuda:OnnxRuntimeCudaBackend",
        "onnxruntime-gpu",
        _GPU_PRECISIONS,
        "`onnxruntime-gpu` extra",
        on_gpu=True,
    ),
    "openvino": BackendSpec(
        "openvino:OpenVINOBackend", "openvino", ("int8", "bf16", "fp32"), "dependencies", on_gpu=False
    ),
    "onnxruntime": BackendSpec(
        "onnxruntime:OnnxRuntimeBackend", "onnxruntime", ("fp32",), "`onnxruntime` extra", on_gpu=False
    ),
    "tensorrt-rtx": BackendSpec(
        "tensorrt:TensorRTRTXBackend",
        "tensorrt_rtx",
        _GPU_PRECISIONS,
        "`cuda` or `cuda-cu12` extra, and tensorrt-rtx",
        on_gpu=True,
        automatic=False,
    ),
    "torch": BackendSpec(None, "torch", ("fp32",), "`export` extra", on_gpu=False, automatic=False),
    "torch-cuda": BackendSpec(None, "torch", _GPU_PRECISIONS, "`export` extra", on_gpu=True, automatic=False),
}


def list_automatic_backends(on_gpu: bool) -> list[str]:
    """Return the names of the installed GPU or CPU back ends that "auto" considers, fastest first."""
    return [
        name for name, spec in BACKEND_SPECS.items() if spec.automatic and spec.on_gpu == on_gpu and spec.is_installed
    ]


def list_backend_factories() -> dict[str, EntryPoint]:
    """Return the entry point of each built-in or registered back end, by name."""
    built_in = {
        name: EntryPoint(name, f"{__package__}.{spec.factory}", _ENTRY_POINT_GROUP)
        for name, spec in BACKEND_SPECS.items()
        if spec.factory
    }
    return built_in | {entry_point.name: entry_point for entry_point in entry_points(group=_ENTRY_POINT_GROUP)}


def open_backend(bundle: Bundle, name: str, precision: str, threads: int | None, device: int | None = None) -> Backend:
    """Return the back end `name` in `precision`, or raise `BackendError`. Only a CPU back end accepts "auto"."""
    factories, spec = list_backend_factories(), BACKEND_SPECS.get(name)
    if name not in factories:
        raise BackendError(f"unknown back end {name!r}; choose from: auto, {', '.join(factories)}")
    if spec and precision not in ("auto", *spec.precisions):
        raise BackendError(f"{name} runs {', '.join(spec.precisions)} only, not {precision}")
    if device is not None and not (spec and spec.on_gpu):
        raise BackendError(f"device={device} chooses a GPU, and the {name} back end runs on the CPU")
    if precision == "fp16" and not bundle.has_variant("fp16"):
        raise BackendError(f"{bundle.path} has no fp16 graphs: export it again")
    try:
        options = {} if device is None else {"device": device}
        backend: Backend = factories[name].load()(bundle, precision, threads, **options)
    except ImportError as error:
        hint = f": install tallyrt's {spec.install_hint}" if spec else ""
        raise BackendError(f"the {name} back end is not installed ({format_exception_message(error)}){hint}") from error
    return backend
