"""Counts labeled images, and builds the report of `tallyrt eval`."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from tallyrt.backends.system_info import describe_machine
from tallyrt.core.boxes import Boxes
from tallyrt.core.count_options import CountOptions
from tallyrt.core.result import Result
from tallyrt.counters.base import Counter
from tallyrt.datasets import LabeledImage, merge_classes
from tallyrt.errors import DataError, PromptError

from .average_precision import AveragePrecision
from .contact_sheet import ContactSheet

_DEFAULT_SHOTS = 3


def evaluate_counter(
    counter: Counter,
    samples: Iterable[LabeledImage],
    shots: int | None = None,
    options: CountOptions = CountOptions(),
    *,
    sheet: ContactSheet | None = None,
    progress: Callable[[list[LabeledImage]], Iterable[LabeledImage]] = iter,
) -> dict[str, Any]:
    """Count `samples` and compare with their labels. GeCo counts each class, and GauNet all classes at once.

    Args:
        counter: The counter to evaluate.
        samples: The result of `read_dataset`.
        shots: How many of each sample's exemplars to use. The default is 3 for GeCo, and 0 for GauNet.
        options: The options of every count.
        sheet: Collects the results with the largest errors.
        progress: Wraps the list of samples to count, for example in a progress bar.

    Returns:
        The report: MAE, RMSE, AP where labels and results have boxes, times, settings, and a row for each count,
        largest error first.

    Raises:
        DataError: No sample can be counted, or a sample's exemplars are missing or invalid.
        PromptError: `shots` or `options` is invalid for this model.
    """
    counts_by_class = not counter.produces_density
    if shots is None:
        shots = _DEFAULT_SHOTS if counts_by_class else 0
    if shots < 0:
        raise PromptError(f"shots must be 0 or more, not {shots}")
    counter.validate_options(options, has_exemplars=shots > 0)  # so that this error does not name an image
    samples = list(samples) if counts_by_class else merge_classes(list(samples))
    queries = [sample for sample in samples if not _should_skip(sample, shots)]
    if not queries:
        raise DataError(f"there are no images {'with an object to take as an exemplar' if samples else 'to evaluate'}")
    has_boxes = counts_by_class and all(sample.boxes is not None for sample in queries)
    average_precision = AveragePrecision() if has_boxes else None
    rows = []
    for sample in progress(queries):
        exemplars = sample.exemplars[:shots] if shots else None
        result = _count_sample(counter, sample, exemplars, options)
        if average_precision and sample.boxes is not None:
            average_precision.add_query(sample.boxes, result.xyxy, result.confidence)
        if sheet:
            sheet.add_result(sample, result, exemplars)
        rows.append(_build_row(sample, result, shots))
    errors, times_ms = np.array([row["error"] for row in rows]), np.array([row["ms"] for row in rows])
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        **(average_precision.compute_metrics() if average_precision else {}),
        "image_count": len({sample.path for sample in queries}),
        "left_out": [sample.path.name for sample in samples if _should_skip(sample, shots)],
        "mean_ms": float(times_ms.mean()),
        "median_ms": float(np.median(times_ms)),
        "settings": _describe_settings(counter, shots, options),
        "images": sorted(rows, key=lambda row: -abs(row["error"])),
    }


def _should_skip(sample: LabeledImage, shots: int) -> bool:
    """Whether exemplars are needed, and `sample` has none because it has no objects or every box is too small.

    A sample from a format that never has exemplars is not skipped: `_count_sample` reports it.
    """
    return shots > 0 and len(sample.exemplars) == 0 and (sample.boxes is not None or len(sample.points) == 0)


def _count_sample(counter: Counter, sample: LabeledImage, exemplars: Boxes | None, options: CountOptions) -> Result:
    if exemplars is not None and len(exemplars) == 0:
        raise DataError(f"{sample.path} has no exemplar boxes: count it with 0 shots, or with GauNet")
    image = sample.path if sample.read_region is None else sample.read_pixels()
    try:
        return counter.count_with_options(image, options, exemplars)
    except PromptError as error:
        raise DataError(f"{sample.path}: {error}") from error


def _build_row(sample: LabeledImage, result: Result, shots: int) -> dict[str, Any]:
    return {
        "image": sample.path.name,
        "class": sample.category,
        "truth": len(sample.points),
        "count": result.count,
        "exemplars": len(sample.exemplars[:shots]),
        "error": result.count - len(sample.points),
        "ms": round(result.timings["total"], 1),
    }


def _describe_settings(counter: Counter, shots: int, options: CountOptions) -> dict[str, Any]:
    return {
        "model": counter.bundle.model,
        "weights_hash": counter.bundle.weights_hash,
        **asdict(counter.bundle.settings),
        "shots": shots,
        "threshold": options.threshold,
        "refine": options.refine,
        "scale": options.scale,
        "backend": counter.backend,
        "precision": counter.precision,
        "machine": describe_machine(),
    }
