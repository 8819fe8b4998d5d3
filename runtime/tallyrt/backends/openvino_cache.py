"""Caches compiled models by graph, options, OpenVINO version and CPU model. Each serves every image size.

OpenVINO's own cache is not used: it writes in place, and does not notice damaged weights.
"""

from __future__ import annotations

import io
import logging
import mmap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tallyrt.core.bundle import Bundle, compute_json_checksum
from tallyrt.core.cache_records import read_cache_record, write_cache_record
from tallyrt.errors import Error
from tallyrt.utils.files import write_atomically

from .cpu_features import cpu_has_bf16, cpu_has_vnni, import_openvino


@dataclass(frozen=True)
class CompiledModel:
    """A compiled model, and its graph's input and output names.

    The names are stored because compilation also gives a port the names of the values fused into it.
    """

    model: Any
    inputs: list[str]
    outputs: list[str]
    mapped: mmap.mmap | None = None
    """The cached file, from which the model reads its weights. OpenVINO does not keep it alive."""

    def release_pages(self) -> None:
        """Release the mapped file's pages. After its first run, OpenVINO has its own repacked copy of the weights."""
        if self.mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapped.madvise(mmap.MADV_DONTNEED)


def get_or_compile_model(
    core: Any, bundle: Bundle, graph: Path, options: dict[str, Any], threads: int | None
) -> CompiledModel:
    """Return `graph` compiled for the CPU with `options`: from the cache, or else compiled and then cached."""
    openvino, config = import_openvino(), {**options, "INFERENCE_NUM_THREADS": threads or 0}
    cpu_properties = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    key = compute_json_checksum(
        [
            bundle.get_graph_fingerprints(graph),
            options,
            openvino.get_version(),
            cpu_properties,
            cpu_has_bf16(),
            cpu_has_vnni(),
        ]
    )
    directories = bundle.get_cache_directories() if bundle.has_manifest else []
    blob_paths = [directory / "openvino" / f"{graph.stem}.{key}.blob" for directory in directories]
    for blob_path in blob_paths:
        if record := read_cache_record(blob_path, "inputs", "outputs"):
            with suppress(RuntimeError, OSError), blob_path.open("rb") as file:  # OpenVINO rejects an incompatible blob
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
                content = openvino.Tensor(np.frombuffer(mapped, np.uint8), shared_memory=True)
                return CompiledModel(
                    core.import_model(content, "CPU", config), record["inputs"], record["outputs"], mapped
                )
    model = core.read_model(graph)
    inputs, outputs = ([port.any_name for port in ports] for ports in (model.inputs, model.outputs))
    compiled = CompiledModel(core.compile_model(model, "CPU", config), inputs, outputs)
    if blob_paths:
        _write_to_cache(compiled, blob_paths[0])
    return compiled


def _write_to_cache(compiled: CompiledModel, blob_path: Path) -> None:
    """Write the blob and its record. A full or read-only disk only makes the next start slower."""
    try:
        with write_atomically(blob_path) as temporary:
            compiled.model.export_model(stream := io.BytesIO())
            temporary.write_bytes(stream.getbuffer())
        write_cache_record(blob_path, inputs=compiled.inputs, outputs=compiled.outputs)
    except (Error, MemoryError, OSError, RuntimeError) as error:
        logging.getLogger("tallyrt").info("the compiled model is not cached: %s", error)
