"""Running each benchmark target in a process of its own, so that its peak memory is measured alone.

`baselines` is imported only in the processes that need it: torch would add to the memory of every other target.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Concatenate, Protocol

from tallyrt.backends.registry import open_backend
from tallyrt.core.bundle import Bundle
from tallyrt.counters.base import Counter
from tallyrt.errors import Error
from tallyrt.loading import create_counter, load

from .config import BenchmarkTarget

_process_counters: list[Counter] = []  # in a target's process, its one counter


class RemoteCall(Protocol):
    """Calls `function(counter, *args)` in a target's process, and returns its result. All must be picklable."""

    def __call__[**Params, Returned](
        self, function: Callable[Concatenate[Any, Params], Returned], /, *args: Params.args, **kwargs: Params.kwargs
    ) -> Returned: ...


def _export_baseline_bundle(bundle_path: str, output_directory: Path) -> Bundle:
    from .baselines import export_baseline_bundle

    return export_baseline_bundle(bundle_path, output_directory)


def _open_counter(target: BenchmarkTarget, baseline_bundle: Bundle | None) -> None:
    if baseline_bundle is not None:
        counter = create_counter(baseline_bundle, open_backend(baseline_bundle, "onnxruntime", "fp32", target.threads))
    elif target.is_baseline:
        from .baselines import open_torch_baseline

        counter = open_torch_baseline(target)
    else:
        counter = load(
            target.model, target.name, precision=target.precision, threads=target.threads, device=target.device
        )
    _process_counters.append(counter)


def _call_with_counter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(_process_counters[0], *args, **kwargs)


@contextmanager
def _start_process(target: BenchmarkTarget) -> Iterator[Callable[..., Any]]:
    """Start a process, and yield a function that returns `function(*args, **kwargs)` from it."""

    def call_in_process(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return pool.submit(function, *args, **kwargs).result()
        except BrokenProcessPool as error:
            raise Error(f"the process of {target.label} died, perhaps out of memory") from error

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield call_in_process


@contextmanager
def start_target_process(target: BenchmarkTarget) -> Iterator[RemoteCall]:
    """Open the counter of `target` in a new process, and yield a `RemoteCall` to it."""
    with TemporaryDirectory() as directory:
        baseline_bundle = None
        if target.name == "onnx":
            with _start_process(target) as call_in_process:
                baseline_bundle = call_in_process(_export_baseline_bundle, target.model, Path(directory))
        with _start_process(target) as call_in_process:
            call_in_process(_open_counter, target, baseline_bundle)
            yield partial(call_in_process, _call_with_counter)
