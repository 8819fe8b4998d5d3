"""Timing one model's targets in interleaved rounds, so that the machine's drift affects all of them."""

from __future__ import annotations

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from tallyrt.backends.registry import BACKEND_SPECS, list_automatic_backends
from tallyrt.backends.system_info import describe_gpu, describe_machine
from tallyrt.core.bundle import Bundle
from tallyrt.core.result import Result
from tallyrt.counters.base import Counter
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.utils.timing import Timings
from tallyrt_export.profiling.agreement import compute_agreement
from tallyrt_export.profiling.config import BASELINES, BenchmarkTarget, get_baseline_target
from tallyrt_export.profiling.measure import (
    Workload,
    compute_percentiles,
    count_detected_objects,
    get_peak_memory_mb,
    run_workload,
    warm_up_counter,
)
from tallyrt_export.profiling.process import RemoteCall, start_target_process

from .cases import build_cases
from .latencies import measure_cold_starts, measure_second_prompt

FiguresByTarget = dict[BenchmarkTarget, dict[str, Any]]

_ROUND_SECONDS = 1.0  # the minimum for each target
_HEADLINE_SECONDS, _CASE_SECONDS, _MAX_ROUND_COUNT = 70, 20, 7


def list_targets(bundle: Bundle, machine: dict[str, Any]) -> list[BenchmarkTarget]:
    """Return each usable back end and precision, the default first, followed by the baselines."""
    is_usable = {
        "int8": machine["vnni"] and bundle.is_verified("openvino", "int8"),
        "bf16": machine["bf16"] and bundle.is_verified("openvino", "bf16"),
    }
    gpu_backends = list_automatic_backends(on_gpu=True)
    targets = [
        BenchmarkTarget(str(bundle.path), name, precision, machine["cores"], on_gpu=name in gpu_backends)
        for name in gpu_backends + list_automatic_backends(on_gpu=False)
        for precision in BACKEND_SPECS[name].precisions
        if is_usable.get(precision, True)
    ]
    return targets + [get_baseline_target(targets[0], name, machine["bf16"]) for name in BASELINES]


def _warm_up_and_count(counter: Counter, workload: Workload) -> tuple[Result, float]:
    """Return the warm-up's result, and the number of objects that `counter` finds by itself."""
    result = warm_up_counter(counter, workload)
    return result, count_detected_objects(counter, workload, result)


def _time_round(counter: Counter, workload: Workload, seconds: float) -> tuple[list[Timings], float]:
    """Run `workload` for at least `seconds`. Return each run's timings, and the peak memory in MB."""
    runs = [run_workload(counter, workload).timings]
    while sum(run["total"] for run in runs) < 1000 * seconds:
        runs.append(run_workload(counter, workload).timings)
    return runs, get_peak_memory_mb()


def _compute_sam_embedding(counter: GeCoCounter, workload: Workload) -> NDArray[Any]:
    """Return SAM's image embedding of the first tile, with a row for each token."""
    pipeline = counter.create_pipeline(counter.encode(workload.pixels), workload.exemplars)
    return pipeline.backend.read_outputs(pipeline.encode_tile(pipeline.image.tiles[0]), "sam_image")[0]


def _record_stage_calls(counter: Counter, workload: Workload) -> list[tuple[str, dict[str, Any]]]:
    """Return each run of a stage in `workload`, with the shape and dtype of each of its inputs."""
    calls, run_stage = [], counter._backend.run

    def record_and_run(stage: str, inputs: Any) -> Any:
        calls.append((stage, {name: (tensor.shape, tensor.dtype.name) for name, tensor in inputs.items()}))
        return run_stage(stage, inputs)

    with mock.patch.object(counter._backend, "run", record_and_run):
        run_workload(counter, workload)
    return calls


def _time_case(calls: dict[BenchmarkTarget, RemoteCall], workload: Workload, seconds: float) -> FiguresByTarget:
    """Time every target on `workload` for about `seconds`. Each one's figures include its `Result`, as "result"."""
    workloads = {target: replace(workload, refine="full") if target.is_baseline else workload for target in calls}
    warm_ups = {target: call(_warm_up_and_count, workloads[target]) for target, call in calls.items()}
    rounds: dict[BenchmarkTarget, list[list[Timings]]] = {target: [] for target in calls}
    peak_memory_mb = {}
    start = time.perf_counter()
    for round_count in range(1, _MAX_ROUND_COUNT + 1):
        for target, call in calls.items():
            runs, peak_memory_mb[target] = call(_time_round, workloads[target], _ROUND_SECONDS)
            rounds[target].append(runs)
        if (time.perf_counter() - start) * (round_count + 1) / round_count > seconds:
            break  # another round would overrun
    figures = {}
    for target, (result, count) in warm_ups.items():
        all_runs = [run for runs in rounds[target] for run in runs]
        figures[target] = {
            "ms": compute_percentiles(all_runs),
            "rounds_ms": [median(run["total"] for run in runs) for runs in rounds[target]],
            "boxes_only_ms": median(run["total"] - run.get("refiner", 0) for run in all_runs),
            "first_run_ms": result.timings["total"],
            "peak_memory_mb": peak_memory_mb[target],
            "count": count,
            "result": result,
        }
    return figures


def _time_group(
    targets: list[BenchmarkTarget], cases: dict[str, Workload], recorded_target: BenchmarkTarget
) -> tuple[dict[str, FiguresByTarget], FiguresByTarget]:
    """Open `targets` together and time them. Return the figures by case, and each target's details.

    The details are "open_s", OpenVINO's "embedding" for GeCo, and the "stage_calls" of `recorded_target`.
    """
    headline, figures_by_case = next(iter(cases.values())), {}
    details: FiguresByTarget = {}
    with ExitStack() as stack:
        calls = {}
        for target in targets:
            if not target.is_baseline:
                with start_target_process(target):  # so that what it compiles is cached
                    pass
            start = time.perf_counter()
            calls[target] = stack.enter_context(start_target_process(target))
            details[target] = {"open_s": time.perf_counter() - start}
        for name, workload in cases.items():
            print(f"{name}: {', '.join(target.label for target in targets)}", file=sys.stderr)
            seconds = _HEADLINE_SECONDS if workload is headline else _CASE_SECONDS
            figures_by_case[name] = _time_case(calls, workload, seconds)
        for target in (target for target in targets if target.name == "openvino"):
            if target == recorded_target:
                details[target]["stage_calls"] = calls[target](_record_stage_calls, headline)
            if headline.boxes is not None:
                details[target]["embedding"] = calls[target](_compute_sam_embedding, headline)
    return figures_by_case, details


def _compute_mean_cosine(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the mean cosine similarity of corresponding rows."""
    first, second = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first, second))
    return float((first * second).sum(axis=1).mean())


def _compute_accuracy(target: BenchmarkTarget, case: FiguresByTarget, details: FiguresByTarget) -> dict[str, Any]:
    """Compare with the eager baseline. Compare OpenVINO's lower precisions with its fp32 too: the windows match."""
    results: dict[BenchmarkTarget, Result] = {other: figures["result"] for other, figures in case.items()}
    eager_target = next(other for other in case if other.name == "eager")
    accuracy = {"with_eager": compute_agreement(results[target], results[eager_target])}
    if target.name == "openvino" and target.precision != "fp32":
        fp32_target = replace(target, precision="fp32")
        accuracy["with_fp32"] = compute_agreement(results[target], results[fp32_target])
        if "embedding" in details[target]:
            cosine = _compute_mean_cosine(details[target]["embedding"], details[fp32_target]["embedding"])
            accuracy["with_fp32"]["embedding_cosine"] = cosine
    return accuracy


def benchmark_bundle(bundle_path: str, quick: bool) -> dict[str, Any]:
    """Time every target on every case, or only on the headline case if `quick`, and return the JSON report."""
    from .arithmetic import compute_utilization  # these import torch, which the targets' processes must not load
    from .sam import compare_with_segment_anything

    bundle, machine = Bundle.open(bundle_path), describe_machine()
    targets, cases = list_targets(bundle, machine), dict(list(build_cases(bundle).items())[: 1 if quick else None])
    is_interleaved = bundle.settings.protocol != "release"  # those targets do not fit in memory together
    report: dict[str, Any] = {
        "model": bundle.model,
        "machine": machine | ({"gpu": describe_gpu()} if targets[0].on_gpu else {}),
        "in_turns": is_interleaved,
    }
    if is_interleaved and not quick:
        report["starts"] = measure_cold_starts(bundle)
    openvino_targets = [target for target in targets if target.name == "openvino"]
    figures_by_case: dict[str, FiguresByTarget] = {name: {} for name in cases}
    details: FiguresByTarget = {}
    for group in [targets] if is_interleaved else [[target] for target in targets]:
        group_figures, group_details = _time_group(group, cases, openvino_targets[0])
        details |= group_details
        for name, case in group_figures.items():
            figures_by_case[name] |= case
    headline = next(iter(figures_by_case.values()))
    report["sides"] = {
        target.label: {
            "name": target.name,
            "open_s": details[target]["open_s"],
            **_compute_accuracy(target, headline, details),
        }
        for target in targets
    }
    report["cases"] = {
        name: {
            target.label: {key: value for key, value in case[target].items() if key != "result"} for target in targets
        }
        for name, case in figures_by_case.items()
    }
    openvino_times = {target: headline[target]["ms"] for target in openvino_targets}
    report["arithmetic"] = compute_utilization(bundle, details[openvino_targets[0]]["stage_calls"], openvino_times)
    if bundle.settings.protocol == "tiled" and not quick:
        report["segment_anything"] = compare_with_segment_anything(targets[0])
        report["second_prompt"] = measure_second_prompt(targets[0])
    return report
