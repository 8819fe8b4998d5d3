"""Checks each GPU back end against eager PyTorch, and times `Counter.count` on it.

Each variant has a process, so that all compile at once and each has its own plugin registry. They are then timed one
at a time.
"""

import multiprocessing
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from tallyrt.backends.tensorrt import TensorRTBackend
from tallyrt.core.bundle import Bundle
from tallyrt.core.result import Result
from tallyrt.counters.base import Counter
from tallyrt.gpu.driver import get_current_device
from tallyrt.gpu.graph_cache import RUNS_TO_REPLAY
from tallyrt.verification import comparison
from tallyrt_export.backends.torch_compiled import TorchCudaGraphBackend
from tallyrt_export.profiling.agreement import compute_agreement
from tallyrt_export.profiling.measure import Workload, compute_percentiles, run_workload

from .toolkit import build_library
from .variants import COMPILED, EAGER, Variant, count_custom_nodes, export_graphs, list_variants, open_variant
from .workloads import (
    Tensors,
    collect_tensors,
    compute_tensor_errors,
    create_workload,
    has_trained_weights,
    limit_peak_count,
    load_model,
)

MODELS = ("geco-tiny", "gaunet-resnet50", "geco-h")
_RUN_COUNT, _THREAD_COUNT = 20, 4
_TENSOR_TOLERANCE = 0.05  # of a tensor's deviation; a wrong layer gives about 1
_COUNT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Outputs:
    """What a variant computed. `samples` is the eager baseline's `verification.observe`, with trained weights."""

    tensors: Tensors
    result: Result
    samples: dict[str, Any] | None


class VariantRunner:
    """One variant of one model, in the process that runs it."""

    def __init__(self, name: str, variant: Variant, graphs: Bundle | None, plugin_library: Path | None) -> None:
        torch.set_num_threads(2)
        model, self.variant, self.is_trained = load_model(name), variant, has_trained_weights(name)
        self.workload: Workload = create_workload(model)
        self.expected_plugin_layers = count_custom_nodes(model) if variant.plugins else 0
        self.counter: Counter = open_variant(variant, model, graphs, plugin_library)
        # The baselines refine as published, over the whole tile.
        refine = "full" if variant.is_baseline else "window"
        self.tasks = {"density": refine} if self.workload.exemplars is None else {"masks": refine, "boxes": "none"}

    def count_objects(self, refine: str) -> Result:
        """Count as a user would: the objects are those that the model finds."""
        return run_workload(self.counter, replace(self.workload, boxes=None, refine=refine))

    def compute_outputs(self) -> Outputs:
        """Run until CUDA graphs replay, so that the outputs come from them and the timing starts warm."""
        if not self.is_trained:
            self.counter = limit_peak_count(self.counter, collect_tensors(self.counter, self.workload))
        for _ in range(RUNS_TO_REPLAY):
            tensors = collect_tensors(self.counter, self.workload)
            results = [self.count_objects(refine) for refine in self.tasks.values()]
        is_reference = self.is_trained and self.variant == EAGER
        return Outputs(
            tensors, results[0], comparison.collect_reference_outputs(self.counter) if is_reference else None
        )

    def check_outputs(self, actual: Outputs, expected: Outputs) -> dict[str, Any]:
        """Compare with the eager baseline. `failures` lists what exceeds a limit."""
        errors, backend = compute_tensor_errors(actual.tensors, expected.tensors), self.counter._backend
        report: dict[str, Any] = {"tensor_errors": errors, "count": actual.result.count}
        failures = [f"{name} has error {error:.3g}" for name, error in errors.items() if not error <= _TENSOR_TOLERANCE]
        if self.is_trained:
            if abs(actual.result.count - expected.result.count) > _COUNT_TOLERANCE * expected.result.count:
                failures.append(f"the count is {actual.result.count}, and eager PyTorch's {expected.result.count}")
            else:
                report |= compute_agreement(actual.result, expected.result)
        if expected.samples and self.variant.needs_graphs:  # a first load's check; torch.compile would take minutes
            failures += comparison.compare_outputs(self.counter, expected.samples)["faults"]
        if isinstance(backend, TensorRTBackend):
            report["plugin_layers"] = sum(engine.plugin_layers for engine in backend.engines.values())
            if report["plugin_layers"] != self.expected_plugin_layers:
                failures.append(f"expected {self.expected_plugin_layers} plugin layers")
        return {"failures": failures, **report}

    def measure_latency(self) -> dict[str, Any]:
        """Return the percentiles of each task's milliseconds, and the number of CUDA graphs that served them."""
        milliseconds, backend = {}, self.counter._backend
        for task, refine in self.tasks.items():
            timings = []
            for _ in range(_RUN_COUNT):
                start = time.perf_counter()
                stage_timings = self.count_objects(refine).timings
                timings.append(stage_timings | {"total": 1000 * (time.perf_counter() - start)})
            milliseconds[task] = compute_percentiles(timings)
        if isinstance(backend, TorchCudaGraphBackend):
            return {
                "ms": milliseconds,
                "cuda_graphs": sum(len(cache.graphs) for cache in backend.graph_caches.values()),
            }
        return {"ms": milliseconds, "cuda_graphs": backend.graph_count if isinstance(backend, TensorRTBackend) else 0}

    def check_threads(self, expected_count: float) -> bool:
        """Return whether concurrent calls give the count of a serial one."""
        refines = [next(iter(self.tasks.values()))] * (_THREAD_COUNT * RUNS_TO_REPLAY)
        with ThreadPoolExecutor(_THREAD_COUNT) as pool:
            counts = list(pool.map(lambda refine: self.count_objects(refine).count, refines))
        return bool(np.allclose(counts, expected_count, rtol=_COUNT_TOLERANCE))


_runners: list[VariantRunner] = []  # this process's one runner


def _open_and_warm_up_variant(
    name: str, variant: Variant, graphs: Bundle | None, plugin_library: Path | None
) -> Outputs:
    _runners.append(VariantRunner(name, variant, graphs, plugin_library))
    return _runners[0].compute_outputs()


def _measure_and_check_variant(actual: Outputs, expected: Outputs) -> dict[str, Any]:
    (runner,) = _runners
    report = runner.measure_latency() | runner.check_outputs(actual, expected)
    if runner.variant.needs_graphs and not runner.check_threads(actual.result.count):
        report["failures"].append("concurrent calls give other counts")
    return {"passed": not report["failures"], **report}


def _report_model(pools: dict[Variant, ProcessPoolExecutor], outputs: dict[Variant, Future[Outputs]]) -> dict[str, Any]:
    reports: dict[Variant, dict[str, Any]] = {}
    for variant, pool in pools.items():
        try:
            report = pool.submit(
                _measure_and_check_variant, outputs[variant].result(), outputs[EAGER].result()
            ).result()
        except Exception:
            reports[variant] = {"passed": False, "error": traceback.format_exc()[:4000]}
            continue
        report["speedup_over"] = {
            baseline.label: {
                task: reports[baseline]["ms"][task]["total"]["p50"] / stages["total"]["p50"]
                for task, stages in report["ms"].items()
            }
            for baseline in (EAGER, COMPILED)
            if "ms" in reports.get(baseline, {})
        }
        reports[variant] = report
    return {variant.label: report for variant, report in reports.items()}


def check_models(names: list[str], backends: list[str]) -> dict[str, Any]:
    """Return a JSON-serializable report on the presets `names`, for each of `backends` that is installed."""
    variants, context = list_variants(backends), multiprocessing.get_context("spawn")
    with TemporaryDirectory() as directory, ExitStack() as stack:
        pools = {
            name: {variant: stack.enter_context(ProcessPoolExecutor(1, context)) for variant in variants}
            for name in names
        }
        outputs: dict[str, dict[Variant, Future[Outputs]]] = {name: {} for name in names}
        exports, plugin_library = {}, None
        for name in names:
            for variant, pool in pools[name].items():
                if not variant.needs_graphs:
                    outputs[name][variant] = pool.submit(_open_and_warm_up_variant, name, variant, None, None)
                elif name not in exports:
                    exports[name] = pool.submit(export_graphs, name, Path(directory, name))
        if any(variant.plugins == "C++" for variant in variants):
            plugin_library = build_library(
                "tallyrt_plugins", get_current_device().architecture, Path(directory, "build")
            )
        for name in sorted(exports, key=lambda name: not name.startswith("gaunet")):  # the quickest export first
            for variant in (variant for variant in variants if variant.needs_graphs):
                arguments = (name, variant, exports[name].result(), plugin_library)
                outputs[name][variant] = pools[name][variant].submit(_open_and_warm_up_variant, *arguments)
        wait([future for name in names for future in outputs[name].values()])  # the GPU and the cores must be idle
        reports = {name: _report_model(pools[name], outputs[name]) for name in names}
    return {
        "passed": all(report["passed"] for model in reports.values() for report in model.values()),
        "weights": {name: "trained" if has_trained_weights(name) else "random" for name in names},
        **reports,
    }
