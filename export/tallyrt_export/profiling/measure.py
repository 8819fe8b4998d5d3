"""Timing `Counter.count` on one workload."""

import resource
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from tallyrt.core.boxes import Boxes
from tallyrt.core.images import Pixels
from tallyrt.core.result import Result
from tallyrt.counters.base import Counter
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.fixed_boxes import create_fixed_box_counter
from tallyrt.gpu.graph_cache import RUNS_TO_REPLAY
from tallyrt.utils.timing import Timings

STAGES = ("encoder", "prototypes", "decoder", "selection", "refiner", "density", "peaks", "total")
_TARGET_SECONDS = 20
_MIN_RUN_COUNT, _MAX_RUN_COUNT = 3, 30


@dataclass(frozen=True)
class Workload:
    """The arguments of a count. GeCo refines `boxes` or, without them, what it finds. `runs` is the number to time."""

    pixels: Pixels
    exemplars: Boxes | None = None
    boxes: Boxes | None = None
    refine: str = "window"
    runs: int | None = None


def run_workload(counter: Counter, workload: Workload) -> Result:
    """Call `counter.count`, with masks wherever the model and `workload.refine` give them."""
    if workload.boxes is not None:
        assert isinstance(counter, GeCoCounter)
        counter = create_fixed_box_counter(counter, workload.boxes)
    masks = not counter.produces_density and workload.refine != "none"
    return counter.count(workload.pixels, workload.exemplars, masks=masks, refine=workload.refine)


def warm_up_counter(counter: Counter, workload: Workload) -> Result:
    """Run `workload` until the next run is in its steady state, and return the last result."""
    return [run_workload(counter, workload) for _ in range(1 if counter.device is None else RUNS_TO_REPLAY)][-1]


def detect_unrefined_boxes(counter: Counter, workload: Workload) -> Boxes:
    """Return the boxes that a GeCo `counter` finds in the image of `workload`, before their refinement."""
    return counter.count(workload.pixels, workload.exemplars, refine="none").xyxy.astype(float)


def count_detected_objects(counter: Counter, workload: Workload, result: Result) -> float:
    """Return how many objects `counter` finds by itself. `result` is its result of `workload`."""
    return result.count if workload.boxes is None else len(detect_unrefined_boxes(counter, workload))


def measure_latency(counter: Counter, workload: Workload) -> tuple[dict[str, Any], Result]:
    """Warm up, then time `workload`. Return the figures, and a result to compare."""
    result = warm_up_counter(counter, workload)
    affordable_runs = 1000 * _TARGET_SECONDS / result.timings["total"]
    run_count = workload.runs or int(np.clip(affordable_runs, _MIN_RUN_COUNT, _MAX_RUN_COUNT))
    progress = tqdm(range(run_count), counter.backend, unit="run", disable=None)
    timings = [run_workload(counter, workload).timings for _ in progress]
    figures = {
        "backend": counter.backend,
        "precision": counter.precision,
        "refine": workload.refine,
        "runs": run_count,
        "device": "CPU" if counter.device is None else "GPU",
        "count": count_detected_objects(counter, workload, result),
        "ms": compute_percentiles(timings),
        "peak_memory_mb": get_peak_memory_mb(),
    }
    return figures, result


def compute_percentiles(timings: list[Timings]) -> dict[str, dict[str, float]]:
    """Return `p50` and `p95` of each stage that the runs have."""
    percentiles = {
        name: np.percentile([run[name] for run in timings], [50, 95]) for name in STAGES if name in timings[0]
    }
    return {name: {"p50": float(p50), "p95": float(p95)} for name, (p50, p95) in percentiles.items()}


def get_peak_memory_mb() -> float:
    """Return the peak resident memory of this process."""
    if sys.platform == "linux":  # getrusage would report the parent's peak, which survives exec there
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
