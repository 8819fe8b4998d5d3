"""Builds a bundle's engines with TensorRT-RTX, which needs no GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tallyrt.gpu.tensorrt.engine_cache import EngineTarget, get_or_build_engine


def build_all_engines(bundle, cache_directory, stages=None, plugins=False, worker_count=2):
    """Return the engines by (stage, precision). They are cached in `cache_directory`, and not in the bundle."""
    version = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is for x86-64 Linux only").__version__
    target, bundle = EngineTarget("tensorrt_rtx", version, "any", None, plugins), replace(bundle)
    bundle.get_cache_directories = lambda: [cache_directory]
    keys = [
        (stage, precision)
        for stage in stages or bundle.stages
        for precision in ("fp32", "fp16")
        if precision in bundle.stages[stage]
    ]
    with ThreadPoolExecutor(worker_count) as pool:
        return dict(zip(keys, pool.map(lambda key: get_or_build_engine(bundle, *key, target), keys), strict=True))
