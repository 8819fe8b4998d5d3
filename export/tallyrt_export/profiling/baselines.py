"""The baselines: the published model with a bundle's weights, run eagerly, compiled, or exported with no rewrites."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle
from tallyrt.counters.base import Counter
from tallyrt.errors import BackendError
from tallyrt_export.backends.torch_compiled import TorchCompileBackend, TorchCpuCompileBackend, select_torch_device
from tallyrt_export.backends.torch_eager import create_reference_counter
from tallyrt_export.graph.trace import write_baseline_graph
from tallyrt_export.stages import Model
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.geco.model import GeCo

from .config import BenchmarkTarget


def _load_model(bundle: Bundle) -> Model:
    return Checkpoint.load(bundle.verify_file(CHECKPOINT_NAME)).build_model()


def open_torch_baseline(target: BenchmarkTarget) -> Counter:
    """Return the counter of the "eager" or the "tuned" baseline. It sets PyTorch's thread count for the process."""
    torch.set_num_threads(target.threads)
    bundle, on_gpu = Bundle.open(target.model), target.on_gpu and torch.cuda.is_available()
    model = _load_model(bundle).to(select_torch_device(target.device) if on_gpu else "cpu")
    if target.name == "eager":
        return create_reference_counter(bundle, model)
    if target.on_gpu and not on_gpu:  # or a run on the CPU would be reported as fp16
        raise BackendError("the bundle runs on a GPU, so the tuned baseline needs a PyTorch that finds one")
    create_backend = partial(TorchCompileBackend, kernels=False) if on_gpu else TorchCpuCompileBackend
    return create_reference_counter(bundle, model, partial(create_backend, precision=target.precision), fused=True)


def export_baseline_bundle(bundle_path: str, output_directory: Path) -> Bundle:
    """Export the model of a bundle with no rewrites, and return a bundle of those graphs: the "onnx" baseline."""
    bundle = Bundle.open(bundle_path)
    if isinstance(model := _load_model(bundle), GeCo):
        model.use_reference_ops(True)
    stages = {name: write_baseline_graph(model, name, output_directory) for name in bundle.stages}
    return replace(bundle, path=output_directory, stages=stages)
