"""A bundle's TensorRT engines: plain plans, cached by library, version, GPU and graph."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tallyrt.core.bundle import Bundle, compute_json_checksum
from tallyrt.core.cache_records import read_cache_record, write_cache_record
from tallyrt.core.input_shapes import get_input_specs, resolve_shape
from tallyrt.errors import BackendError

from . import builder
from .library import FULL_MODULE, LEAN_MODULE

PLUGIN_STAGES = ("decoder", "density", "peaks")
_BUILD_VERSION = 2  # increment it with any change to how an engine is built


@dataclass(frozen=True)
class EngineTarget:
    """The library and GPU that engines are built for. `device` is the GPU's index; only TensorRT-RTX accepts None."""

    module: str
    version: str
    gpu: str
    device: int | None
    plugins: bool = False

    @property
    def directory_name(self) -> str:
        """The name of the cache subdirectory for this library, version and GPU model."""
        return re.sub(r"[^\w.]+", "-", f"{self.module}-{self.version}-{self.gpu}")


@dataclass(frozen=True)
class CachedEngine:
    """A serialized engine: its path, its checksum and the number of its plugin layers."""

    plan: Path
    crc32: str
    plugin_layers: int


def get_or_build_engine(
    bundle: Bundle, stage: str, precision: str, target: EngineTarget, rebuild: bool = False
) -> CachedEngine:
    """Return the engine of `stage` from the cache. Build it if it is missing or corrupt, or if `rebuild`."""
    graph, plugins = bundle.get_graph_path(stage, precision), target.plugins and stage in PLUGIN_STAGES
    profile = {
        name: [resolve_shape(shape, point) for point in ("min", "opt", "max")]
        for name, (_, shape) in get_input_specs(bundle.settings).items()
    }
    key = compute_json_checksum([_BUILD_VERSION, bundle.get_graph_fingerprints(graph), profile, plugins])
    name = Path(target.directory_name, f"{graph.stem}.{key}.plan")
    for directory in [] if rebuild else bundle.get_cache_directories():
        if record := read_cache_record(directory / name, "plugin_layers"):
            return CachedEngine(directory / name, record["file"]["crc32"], record["plugin_layers"])
    if target.module == LEAN_MODULE and find_spec(FULL_MODULE) is None:
        cached_targets = sorted(
            {plan.parent.name for directory in bundle.get_cache_directories() for plan in directory.glob("*/*.plan")}
        )
        raise BackendError(
            f"the lean runtime cannot build, and {bundle.path} has no usable {stage} engine in {precision} for "
            f"{target.directory_name}; it has engines for: {', '.join(cached_targets) or 'nothing'}. "
            "Load the bundle once on this kind of GPU with the full TensorRT of the same version installed too"
        )
    logging.getLogger("tallyrt").warning("building the %s engine for %s, once; it may take minutes", stage, target.gpu)
    plan, is_lean = bundle.get_cache_directories()[0] / name, target.module == LEAN_MODULE
    module = FULL_MODULE if is_lean else target.module
    plugin_layers = builder.build_engine(
        builder.EngineBuildConfig(module, str(graph), str(plan), profile, target.device, plugins, is_lean)
    )
    return CachedEngine(plan, write_cache_record(plan, plugin_layers=plugin_layers)["file"]["crc32"], plugin_layers)
