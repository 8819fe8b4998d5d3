"""The report of `tallyrt doctor`: the installed packages, and whether a bundle runs on this machine."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np

from tallyrt.backends.registry import BACKEND_SPECS, list_automatic_backends
from tallyrt.backends.system_info import describe_gpu, describe_instruction_sets, describe_machine
from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle
from tallyrt.loading import load

_MODULES_BY_EXTRA = {
    "onnxruntime": ("onnxruntime",),
    "serve": ("cachetools", "fastapi", "prometheus_client", "python_multipart", "uvicorn"),
    "heic": ("pillow_heif",),
    "tiff": ("imagecodecs",),
    "video": ("av",),
    "ray": ("ray",),
    "eval": ("pycocotools", "scipy", "yaml"),
    "train": ("torch", "scipy", "matplotlib"),
    "export": ("torch", "onnxscript"),
}


def generate_diagnostics(model: str | None = None, device: int | None = None) -> Iterator[str]:
    """Yield the report's lines. Raises `Error` if the bundle `model` is damaged, or a back end cannot run it."""
    machine = describe_machine()
    yield f"Python {machine['python']} on {machine['system']}"
    yield f"CPU: {machine['cpu']}, {machine['cores']} cores, {describe_instruction_sets(machine)}"
    yield "packages: " + ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    for extra, modules in _MODULES_BY_EXTRA.items():
        yield f"extra `{extra}`: {'installed' if all(map(find_spec, modules)) else 'not installed'}"
    yield f"GPU: {describe_gpu(device)}"
    yield f"GPU back ends: {', '.join(list_automatic_backends(on_gpu=True)) or 'none installed'}"
    if model is None:
        return
    bundle = Bundle.open(model)
    bundle.verify_file(CHECKPOINT_NAME)
    yield f"bundle: {bundle.model}, {len(bundle.files)} files intact"
    for check in bundle.verification:
        verdict = "matched" if check["passed"] else "did not match"
        yield f"at export: {check['backend']} in {check['precision']} {verdict} PyTorch"
    for name in list_automatic_backends(on_gpu=False) + list_automatic_backends(on_gpu=True):
        counter = load(model, name, device=device if BACKEND_SPECS[name].on_gpu else None)
        counter.count(np.zeros((64, 64, 3), np.uint8), [(8, 8, 40, 40)] if counter.supports_exemplars else None)
        yield f"back end {name}: runs it in {counter.precision}"
