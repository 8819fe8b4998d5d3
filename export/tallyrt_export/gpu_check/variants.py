"""The configurations that the GPU check runs a model in: two PyTorch baselines, and every installed GPU back end."""

import os
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from tallyrt.backends.registry import BACKEND_SPECS, open_backend
from tallyrt.core.bundle import Bundle, compute_file_fingerprint
from tallyrt.counters.base import Counter
from tallyrt.gpu.tensorrt.library import load_tensorrt
from tallyrt.loading import create_counter
from tallyrt_export.backends.torch_compiled import TorchCudaGraphBackend, compile_on_gpu, select_torch_device
from tallyrt_export.backends.torch_eager import create_reference_counter
from tallyrt_export.stages import Model
from tallyrt_training.gaunet import GaussianConv2d
from tallyrt_training.gaunet.model import GauNet

from .toolkit import can_build_libraries
from .workloads import create_bundle, load_model


@dataclass(frozen=True)
class Variant:
    """`backend` is a back end, "eager" or "compiled". `plugins` is "Python" or "C++" if its engines must have them."""

    backend: str
    precision: str = "fp16"
    plugins: str | None = None

    @property
    def label(self) -> str:
        """The variant's key in the report."""
        return f"{self.backend} {self.precision}" + (f" with {self.plugins} plugins" if self.plugins else "")

    @property
    def is_baseline(self) -> bool:
        """Whether it runs the published network in PyTorch."""
        return self.backend not in BACKEND_SPECS

    @property
    def needs_graphs(self) -> bool:
        """Whether it runs exported ONNX graphs."""
        return not self.is_baseline and self.backend != "torch-cuda"


EAGER, COMPILED = Variant("eager", "fp32"), Variant("compiled")
BACKENDS = (COMPILED.backend, *(name for name, spec in BACKEND_SPECS.items() if spec.on_gpu))


def list_variants(backends: list[str]) -> list[Variant]:
    """Return the eager baseline, then each variant of those of `backends` that are installed."""
    variants = [EAGER]
    for name in backends:
        if name in BACKEND_SPECS and not BACKEND_SPECS[name].is_installed:
            continue
        variants.append(Variant(name))
        if name in ("tensorrt", "tensorrt-rtx"):
            variants += [Variant(name, precision, "Python") for precision in ("fp16", "fp32")]
            if "TENSORRT_ROOT" in os.environ and can_build_libraries():
                variants.append(Variant(name, "fp16", "C++"))
    return [variant for variant in variants if not variant.needs_graphs or find_spec("onnxscript")]


def export_graphs(name: str, directory: Path) -> Bundle:
    """Write the ONNX graphs that the GPU back ends take, and return their bundle."""
    from tallyrt_export.graph.trace import write_graph  # it needs onnxscript

    bundle = create_bundle(model := load_model(name), directory)
    directory.mkdir()
    bundle.stages = {stage: write_graph(model, stage, directory) for stage in bundle.stages}
    bundle.files = {file.name: compute_file_fingerprint(file) for file in directory.iterdir()}
    return bundle


def open_variant(variant: Variant, model: Model, graphs: Bundle | None, plugin_library: Path | None) -> Counter:
    """Return a counter of `model`. It changes the environment and TensorRT's registry, so it needs its own process."""
    if graphs is None:
        bundle, device = create_bundle(model, Path()), select_torch_device(None)
        if variant == EAGER:
            return create_reference_counter(bundle, model.to(device))
        if variant == COMPILED:
            backend = partial(TorchCudaGraphBackend, precision=variant.precision, kernels=False)
            return create_reference_counter(bundle, model.to(device), backend, fused=True)
        return create_counter(bundle, compile_on_gpu(model, variant.precision, device))
    os.environ["TALLYRT_PLUGINS"] = "1" if variant.plugins else "0"
    if variant.plugins == "C++":  # the engines are built with the Python plugins all the same, in another process
        tensorrt = load_tensorrt(BACKEND_SPECS[variant.backend].module)
        tensorrt.check_result(
            tensorrt.trt.get_plugin_registry().load_library(str(plugin_library)), "load the C++ plugins"
        )
    return create_counter(graphs, open_backend(graphs, variant.backend, variant.precision, None))


def count_custom_nodes(model: Model) -> int:
    """Return the number of plugin layers that the engines of `model` must have: GaussianConv's and one LocalMaxNMS."""
    return 1 + isinstance(model, GauNet) * sum(isinstance(layer, GaussianConv2d) for layer in model.modules())
