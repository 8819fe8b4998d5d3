"""Comparing a counter with a reference on the sample images of its model."""

from types import ModuleType
from typing import Any

from tallyrt.counters.base import Counter

from . import gaunet, geco


def collect_reference_outputs(reference: Counter) -> dict[str, Any]:
    """Return the outputs that `compare_outputs` expects, by the name of each sample."""
    checks = _get_verification_module(reference)
    return {
        name: checks.collect_outputs(reference, sample, is_reference=True) for name, sample in checks.SAMPLES.items()
    }


def compare_outputs(counter: Counter, reference_outputs: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest's record for the back end and precision of `counter`: `faults` lists the exceeded limits."""
    checks, images, failures = _get_verification_module(counter), {}, []
    for name, expected in reference_outputs.items():
        actual = checks.collect_outputs(counter, checks.SAMPLES[name], is_reference=False)
        errors = checks.compute_errors(expected, actual)
        images[name] = {"pytorch_count": expected.count, "bundle_count": actual.count, "differences": errors}
        for quantity, limit in checks.TOLERANCES[counter.precision].items():
            if not errors[quantity] <= limit:
                failures.append(f"{quantity} on {name}: {errors[quantity]:.2g} (limit {limit:g})")
    record = {"backend": counter.backend, "precision": counter.precision}
    return {**record, "passed": not failures, "faults": failures, "images": images}


def _get_verification_module(counter: Counter) -> ModuleType:
    """Both modules have `SAMPLES`, `TOLERANCES`, `collect_outputs` and `compute_errors`."""
    return gaunet if counter.produces_density else geco
