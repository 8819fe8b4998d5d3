"""How the GPU check judges the kernels: it must pass correct results and fail incorrect ones."""

import json
import shutil

import numpy as np
import pytest
import torch

from tallyrt_export.gpu_check import kernels as gpu_check
from tests.support.cpu_kernels import compute_naive_readings, find_naive_peaks, make_quantized_scores

GEOMETRY = (3, 5), (3, 4, 2, 1), (1, 2)


@pytest.mark.parametrize(
    ("dtype", "factor", "expected_error", "should_pass"),
    [
        (torch.float32, 1, 0, True),
        (torch.float32, 1.0001, 1e-4, False),
        (torch.float16, 1.0001, 1e-4, True),
        (torch.float16, 1.01, 1e-2, False),
        (torch.float32, np.nan, 1, False),
    ],
)
def test_check_gaussian_output_applies_the_tolerance_of_the_input_type(dtype, factor, expected_error, should_pass):
    torch.manual_seed(0)
    inputs = torch.rand(2, 5, 9, 11).to(dtype), torch.rand(5, 5), torch.rand(5, 3, 2) - 0.5
    readings = torch.tensor(compute_naive_readings(*(tensor.numpy() for tensor in inputs), *GEOMETRY))
    verdict = gpu_check._check_gaussian_output(readings * factor, *inputs, *GEOMETRY)
    assert verdict == {"error": pytest.approx(expected_error, abs=1e-6), "passed": should_pass}


def test_check_nms_output_requires_exact_indices_and_count():
    scores = torch.tensor(make_quantized_scores(9, 13)).float()
    indices = torch.tensor(find_naive_peaks(scores.numpy(), 0)).int()
    inputs = scores, torch.zeros(1), torch.zeros(1).int(), len(indices)
    count = torch.tensor([len(indices)]).int()
    assert gpu_check._check_nms_output((indices, count), *inputs) == {"passed": True}
    for incorrect_outputs in ((indices + 1, count), (indices.flip(0), count), (indices, count + 1)):
        assert gpu_check._check_nms_output(incorrect_outputs, *inputs) == {"passed": False}


@pytest.mark.parametrize(("program", "expected"), [("true", True), ("false", False), ("absent", None)])
def test_sanitizer_verdict_follows_its_exit_status(monkeypatch, program, expected):
    monkeypatch.setattr(gpu_check, "find_toolkit_program", lambda _: shutil.which(program))
    row = gpu_check._run_sanitizer("memcheck")
    assert row["passed"] is expected and ("not installed" in row["output"]) == (expected is None)


def test_small_cases_pass_for_the_real_kernels(operators, monkeypatch):
    monkeypatch.setattr(gpu_check, "SMALL_LAYERS", gpu_check.SMALL_LAYERS[:1])
    rows = json.loads(json.dumps(gpu_check.run_small_cases("cpu"), allow_nan=False))
    assert [row["passed"] for row in rows] == [True] * 2 * (3 + len(gpu_check.SMALL_MAPS))  # two types, three layouts


@pytest.mark.parametrize("can_compile", [True, False])
def test_timed_cases_are_checked_and_report_each_form(operators, monkeypatch, can_compile):
    def compile_function(function, **options):
        if not can_compile:
            raise RuntimeError("no Triton")
        return function

    monkeypatch.setattr(torch, "compile", compile_function)
    monkeypatch.setattr(gpu_check, "_capture_graph", lambda function: function)
    monkeypatch.setattr(gpu_check, "_measure_microseconds", lambda function: 1.0)
    monkeypatch.setattr(gpu_check, "TIMED_LAYERS", [((1, 8, 6, 8), 2)])
    monkeypatch.setattr(gpu_check, "TIMED_MAPS", [(9, 9)])
    rows = [*gpu_check._time_layers("cpu"), *gpu_check._time_maps("cpu")]
    assert [len(row["microseconds"]) for row in rows] == ([6, 4] if can_compile else [4, 3])
    assert all(row["passed"] and row.get("not_compiled") == (None if can_compile else "no Triton") for row in rows)


@pytest.mark.parametrize("verdict", [True, None, False])
@pytest.mark.parametrize(
    "part", ["run_small_cases", "_time_layers", "_time_maps", "_check_c_library", "_run_sanitizer"]
)
def test_check_kernels_fails_only_if_a_part_fails(monkeypatch, part, verdict):
    def get_row(name):
        return {"passed": verdict if name == part else True}

    for name in ("run_small_cases", "_time_layers", "_time_maps"):
        monkeypatch.setattr(gpu_check, name, lambda _, name=name: [get_row(name)])
    for name in ("_check_c_library", "_run_sanitizer"):
        monkeypatch.setattr(gpu_check, name, lambda _, name=name: get_row(name))
    assert gpu_check.check_kernels("cpu")["passed"] is (verdict is not False)
