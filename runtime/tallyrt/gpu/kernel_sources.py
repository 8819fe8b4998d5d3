"""The kernels' CUDA sources, and the constants that a host shares with them."""

import re
from functools import cache
from pathlib import Path


def get_plugin_source_directory() -> Path:
    """Return `trt_plugins/`, which a wheel has in this package and a checkout at its root."""
    package = Path(__file__).resolve().parent
    return package / "trt_plugins" if (package / "trt_plugins").is_dir() else package.parents[2] / "trt_plugins"


@cache
def read_kernel_headers() -> dict[str, bytes]:
    """Return the content of every header in `trt_plugins/kernels`, by file name. They hold all the device code."""
    paths = sorted((get_plugin_source_directory() / "kernels").iterdir())
    return {path.name: path.read_bytes() for path in paths if path.suffix in (".h", ".cuh")}


@cache
def get_kernel_constant(name: str) -> int:
    """Return a constant of `sizes.h`, such as "kBlockSize" or "kMaxBatch"."""
    (value,) = re.findall(rf"constexpr \w+ {name} = (\d+);", read_kernel_headers()["sizes.h"].decode())
    return int(value)
