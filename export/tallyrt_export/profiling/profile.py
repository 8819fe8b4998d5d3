"""Timing a bundle against its baselines, with the same weights, image and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from tallyrt.backends.system_info import describe_gpu, describe_instruction_sets, describe_machine
from tallyrt.core.boxes import normalize_exemplars
from tallyrt.core.bundle import Bundle
from tallyrt.core.images import ImageSource, read_image
from tallyrt.errors import PromptError
from tallyrt.samples import render_crowd_scene

from .agreement import compute_agreement
from .config import BASELINES, BenchmarkTarget, get_baseline_target
from .measure import Workload, detect_unrefined_boxes, measure_latency
from .process import start_target_process
from .scenes import render_profile_scene


def profile_bundle(
    model: str,
    image: ImageSource | None = None,
    exemplars: ArrayLike | None = None,
    *,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    device: int | None = None,
    refine: str = "window",
    runs: int | None = None,
    also: Sequence[str] = (),
) -> dict[str, Any]:
    """Time `Counter.count` with masks, or with a density map and its points, and return the report.

    With GeCo, every target refines the 100 published boxes or, on `image`, those that the bundle finds.
    `also` names `BASELINES` to time besides the eager one.
    It starts processes, so a script must call it under `if __name__ == "__main__":`.
    """
    bundle, machine = Bundle.open(model), describe_machine()
    if refine not in ("window", "full"):
        raise PromptError(f"refine must be 'window' or 'full' in a profile, got {refine!r}")
    if runs is not None and runs < 1:
        raise PromptError(f"runs must be at least 1, got {runs}")
    workload = replace(_create_workload(bundle, image, exemplars), refine=refine, runs=runs)
    threads = machine["cores"] if threads is None else threads
    target = BenchmarkTarget(model, backend, precision, threads, device=device)
    with start_target_process(target) as call:
        bundle_figures, result = call(measure_latency, workload)
        if not bundle.produces_density:
            # The baselines start from the boxes that the bundle refined, not from the outcome of that refinement.
            boxes = call(detect_unrefined_boxes, workload) if workload.boxes is None else workload.boxes
            workload = replace(workload, boxes=boxes, refine="full")
    target = replace(target, on_gpu=bundle_figures["device"] == "GPU")
    baselines = {}
    for name in dict.fromkeys(["eager", *also]):
        with start_target_process(get_baseline_target(target, name, machine["bf16"])) as call:
            figures, expected = call(measure_latency, workload)
        speedup = {stage: figures["ms"][stage]["p50"] / times["p50"] for stage, times in bundle_figures["ms"].items()}
        baselines[name] = {**figures, "speedup": speedup, "agreement": compute_agreement(result, expected)}
    return {
        "model": bundle.model,
        "image": list(workload.pixels.shape[1::-1]),
        "objects": round(result.count),
        "threads": threads,
        "machine": machine | ({"gpu": describe_gpu(device)} if target.on_gpu else {}),
        "bundle": bundle_figures,
        **baselines,
        **{key: baselines["eager"][key] for key in ("speedup", "agreement")},
    }


def _create_workload(bundle: Bundle, image: ImageSource | None, exemplars: ArrayLike | None) -> Workload:
    """Return the workload for `image` or, without one, for the sample scene of the bundle's model."""
    if exemplars is not None and image is None:
        raise PromptError("exemplar boxes need an image")
    if exemplars is not None and bundle.produces_density:
        raise PromptError(f"{bundle.model} counts what it was trained on: give no boxes")
    if image is not None:
        pixels = read_image(image)
        return Workload(pixels, None if exemplars is None else normalize_exemplars(exemplars, pixels.shape[1::-1]))
    if bundle.produces_density:
        return Workload(render_crowd_scene())
    pixels, scene_exemplars, boxes = render_profile_scene()
    return Workload(pixels, scene_exemplars if bundle.supports_exemplars else None, boxes)


def format_report(report: dict[str, Any]) -> str:
    """Return a report of `profile_bundle` as text, with a table for each baseline."""
    bundle_figures, machine = report["bundle"], report["machine"]
    is_density = "density_error" in report["agreement"]
    task = "a density map and points" if is_density else f"masks for {report['objects']} objects"
    libraries, processor = (bundle_figures["backend"].split("-")[0], "torch"), machine.get("gpu", machine["cpu"])
    versions = (f"{name} {version}" for name, version in machine["packages"].items() if name.startswith(libraries))
    lines = [
        f"{report['model']}, {report['image'][0]} x {report['image'][1]} pixels, {task}",
        f"{processor}, {report['threads']} threads, {describe_instruction_sets(machine)}; {', '.join(versions)}",
    ]
    for name in (name for name in BASELINES if name in report):
        lines += ["", *_format_comparison(bundle_figures, report[name], BASELINES[name])]
        agreement = report[name]["agreement"]
        if is_density:
            lines += ["", f"the density map differs from {name}'s by {agreement['density_error']:.1e} of its sum"]
        elif agreement["box_iou"] is not None:
            lines += ["", f"mean IoU with {name}: boxes {agreement['box_iou']:.3f}, masks {agreement['mask_iou']:.3f}"]
    return "\n".join(lines)


def _format_comparison(bundle: dict[str, Any], baseline: dict[str, Any], title: str) -> list[str]:
    """Return the lines of a table of the figures in `bundle` and `baseline`."""
    lines = [
        f"{'':16}{bundle['backend'] + ' ' + bundle['precision']:>24}{title + ' ' + baseline['precision']:>24}",
        f"{'on the':16}{bundle['device']:>24}{baseline['device']:>24}",
        f"{'milliseconds':16}{'p50':>12}{'p95':>12}{'p50':>12}{'p95':>12}{'speed-up':>11}",
    ]
    for stage, ratio in baseline["speedup"].items():
        times = (figures["ms"][stage][percentile] for figures in (bundle, baseline) for percentile in ("p50", "p95"))
        lines.append(f"{stage:16}{''.join(f'{ms:12.1f}' for ms in times)}{ratio:10.1f}x")
    for label, key in (("peak memory, MB", "peak_memory_mb"), ("objects found", "count"), ("timed runs", "runs")):
        lines.append(f"{label:16}{bundle[key]:24.0f}{baseline[key]:24.0f}")
    return lines
