"""Opens a bundle on a back end, and returns its counter."""

from __future__ import annotations

import logging
import os
from functools import lru_cache, partial
from numbers import Integral
from typing import Any

from .backends.base import Backend
from .backends.registry import BACKEND_SPECS, PRECISIONS, list_automatic_backends, open_backend
from .core.bundle import Bundle
from .counters.base import Counter
from .counters.gaunet import GauNetCounter
from .counters.geco.counter import GeCoCounter
from .errors import BackendError, BundleError, MismatchError, OutOfMemoryError
from .verification.gpu_parity import verify_against_cpu

_log = logging.getLogger("tallyrt")


def load(
    bundle: str | os.PathLike[str],
    backend: str = "auto",
    *,
    precision: str = "auto",
    threads: int | None = None,
    device: int | None = None,
) -> Counter:
    """Open the bundle in the directory `bundle`, and return its counter.

    A back end, precision or device that is specified is never substituted. "auto" selects the fastest back end that
    works. `device` is the index of a GPU among those visible to CUDA; by default it is the GPU that is current in this
    thread, or else the first. The first load on a GPU builds its engines, and verifies them against the CPU.

    Raises `BundleError` if the bundle is missing or damaged, and `BackendError` if the back end cannot run it.
    """
    return open_counter(Bundle.open(bundle), backend, precision, threads, device)


def reload_counter(bundle_path: str, weights_hash: str, *, use_cache: bool = True, **options: Any) -> Counter:
    """Return `load(bundle_path, **options)`. Raises `BundleError` unless the bundle still has `weights_hash`.

    A process pool unpickles a counter for every task, so with `use_cache` a process reuses its last two counters.
    """
    if Bundle.read_manifest(bundle_path).weights_hash != weights_hash:
        raise BundleError(f"{bundle_path} has different weights than when the counter was loaded: load it again")
    if use_cache:
        return _load_cached(os.getpid(), weights_hash, bundle_path, **options)
    return load(bundle_path, **options)


@lru_cache(maxsize=2)
def _load_cached(process_id: int, weights_hash: str, bundle_path: str, **options: Any) -> Counter:
    """`process_id` and `weights_hash` only extend the cache key: a back end does not survive a fork."""
    return load(bundle_path, **options)


def open_counter(
    bundle: Bundle, backend: str, precision: str, threads: int | None = None, device: int | None = None
) -> Counter:
    """Return a counter for an opened bundle. The arguments are those of `load`."""
    if precision not in PRECISIONS:
        raise BackendError(f"unknown precision {precision!r}; choose from: {', '.join(PRECISIONS)}")
    if threads is not None and threads < 1:
        raise BackendError(f"threads must be at least 1, got {threads}")
    if device is not None and (isinstance(device, bool) or not isinstance(device, Integral) or device < 0):
        raise BackendError(f"device must be the index of a GPU, such as 0, got {device!r}")
    if backend == "auto":
        return _open_fastest_counter(bundle, precision, threads, device)
    if precision == "auto" and backend in BACKEND_SPECS and BACKEND_SPECS[backend].on_gpu:
        precision = "fp32"
        if bundle.has_variant("fp16"):
            try:
                return open_counter(bundle, backend, "fp16", threads, device)
            except MismatchError as error:
                _log.warning("using fp32, because %s", str(error))
    opened_backend = open_backend(bundle, backend, precision, threads, None if device is None else int(device))
    counter = create_counter(bundle, opened_backend)
    options: dict[str, Any] = {"backend": backend, "precision": counter.precision, "threads": threads, "device": device}
    counter.loader = partial(reload_counter, str(bundle.path), bundle.weights_hash, **options)
    if opened_backend.on_gpu:
        verify_against_cpu(counter, opened_backend.identity, lambda: open_counter(bundle, "openvino", "fp32", threads))
    return counter


def create_counter(bundle: Bundle, backend: Backend) -> Counter:
    """Return the counter for the model of `bundle`, running on `backend`."""
    return (GauNetCounter if bundle.produces_density else GeCoCounter)(bundle, backend)


def _open_fastest_counter(bundle: Bundle, precision: str, threads: int | None, device: int | None) -> Counter:
    """Return a counter on the first automatic back end that can run `bundle`."""
    names, failures = list_automatic_backends(on_gpu=True), []
    if device is None:
        names += list_automatic_backends(on_gpu=False)
    elif not names:
        install_hint = BACKEND_SPECS["tensorrt"].install_hint
        raise BackendError(
            f"device={device} needs a GPU back end: install tallyrt's {install_hint}, or select torch-cuda"
        )
    for name in names:
        if precision in ("auto", *BACKEND_SPECS[name].precisions):
            try:
                return open_counter(bundle, name, precision, threads, device)
            except OutOfMemoryError:  # may be transient, whereas a fallback to the CPU would be permanent
                raise
            except BackendError as error:
                failures.append(str(error))
                if BACKEND_SPECS[name].on_gpu and name != names[-1]:
                    _log.warning("%s is installed, but will not be used: %s", name, failures[-1])
    causes = "; ".join(failures) or f"no installed back end supports precision {precision}"
    raise BackendError(f"no back end can run this bundle: {causes}")
