"""Verifies a GPU back end, on its first load, against the bundle's fp32 graphs on the CPU."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import suppress

from tallyrt.core.bundle import compute_json_checksum
from tallyrt.counters.base import Counter
from tallyrt.errors import MismatchError
from tallyrt.gpu.graph_cache import RUNS_TO_REPLAY
from tallyrt.utils.files import write_atomically

from .comparison import collect_reference_outputs, compare_outputs


def verify_against_cpu(counter: Counter, identity: str, open_reference: Callable[[], Counter]) -> None:
    """Raise `MismatchError` unless `counter` matches the reference. The result is cached for each `identity`."""
    bundle, label = counter.bundle, f"{counter.backend} in {counter.precision}"
    file_name = f"{counter.backend}.{counter.precision}.{compute_json_checksum([identity, bundle.files])}.json"
    for path in (directory / file_name for directory in bundle.get_cache_directories()):
        with suppress(OSError, ValueError, KeyError, TypeError):
            failures = list(json.loads(path.read_bytes())["faults"])
            break
    else:
        logging.getLogger("tallyrt").warning("checking %s against the CPU, once", label)
        path, failures = bundle.get_cache_directories()[0] / file_name, _collect_failures(counter, open_reference)
        with write_atomically(path) as temporary:
            temporary.write_text(json.dumps({"identity": identity, "faults": failures}, indent=2))
    if failures:
        raise MismatchError(f"{label} differs from the CPU: {'; '.join(failures)} (delete {path} to check again)")


def _collect_failures(counter: Counter, open_reference: Callable[[], Counter]) -> list[str]:
    references = collect_reference_outputs(open_reference())
    try:
        for _ in range(RUNS_TO_REPLAY):  # so that CUDA graphs are checked too
            if failures := compare_outputs(counter, references)["faults"]:
                return failures
    except MismatchError as error:
        return [str(error)]
    return []
