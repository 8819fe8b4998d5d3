"""Each stage's throughput, as a fraction of the machine's throughput on one large matrix product."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from tallyrt.backends.cpu_features import cpu_has_bf16, import_openvino
from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle
from tallyrt_export.profiling.config import BenchmarkTarget
from tallyrt_export.stages import get_stages
from tallyrt_training.checkpoints.checkpoint import Checkpoint

StageCall = tuple[str, dict[str, tuple[tuple[int, ...], str]]]
"""A stage's name, and the shape and dtype of each of its inputs."""

_MATRIX_SIDE = 2048
_RUN_COUNT = 20
_COUNTED_STAGES = ("encoder", "decoder", "refiner", "density")


def measure_matmul_throughput(precision: str, threads: int) -> float:
    """Return billions of operations per second, in the fastest of a few matrix products on OpenVINO."""
    openvino, rng, shape = import_openvino(), np.random.default_rng(0), (_MATRIX_SIDE, _MATRIX_SIDE)
    op, int8_weights = openvino.opset13, rng.integers(-127, 128, shape, np.int8)
    parameter = activations = op.parameter(list(shape), np.float32)
    weights = op.constant(int8_weights.astype(np.float32))
    if precision == "int8":
        activations = op.fake_quantize(parameter, *np.array([0, 1, 0, 1], np.float32), 256)
        weights = op.multiply(op.convert(op.constant(int8_weights), np.float32), np.float32(0.5))
    options = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32", "INFERENCE_NUM_THREADS": threads}
    model = openvino.Model([op.matmul(activations, weights, False, True)], [parameter])
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    matrix, durations = rng.random(shape, np.float32), []
    for _ in range(_RUN_COUNT):
        start = time.perf_counter()
        request.infer([matrix], share_inputs=True, share_outputs=True)
        durations.append(time.perf_counter() - start)
    return 2 * _MATRIX_SIDE**3 / min(durations) / 1e9


def count_operations(bundle: Bundle, calls: list[StageCall]) -> dict[str, float]:
    """Return billions of operations by stage, two for each multiply-add, counted by PyTorch on shapes alone."""
    model, totals = Checkpoint.load(bundle.verify_file(CHECKPOINT_NAME)).build_empty_model().eval(), Counter[str]()
    for stage_name, input_specs in calls:
        if stage_name not in _COUNTED_STAGES:
            continue
        stage = get_stages(model)[stage_name]
        inputs = {
            name: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for name, (shape, dtype) in input_specs.items()
            if name in stage.inputs
        }
        with FlopCounterMode(display=False) as flop_counter:
            stage.compute(model, inputs)
        totals[stage_name] += flop_counter.get_total_flops()
    return {name: total / 1e9 for name, total in totals.items()}


def compute_utilization(
    bundle: Bundle, calls: list[StageCall], times: dict[BenchmarkTarget, dict[str, Any]]
) -> dict[str, Any]:
    """Return the operations in `calls`, the peak throughput by precision, and each target's fraction of it by stage."""
    operations, threads = count_operations(bundle, calls), next(iter(times)).threads
    float_precision = "bf16" if cpu_has_bf16() else "fp32"
    precisions = sorted({target.precision for target in times} | {float_precision})
    peak_rates = {precision: measure_matmul_throughput(precision, threads) for precision in precisions}
    shares: dict[str, dict[str, float]] = {target.label: {} for target in times}
    for target, stage_times in times.items():
        for stage, billions in operations.items():
            is_unquantized = target.precision == "int8" and stage in ("decoder", "refiner")
            rate = 1000 * billions / stage_times[stage]["p50"]
            shares[target.label][stage] = rate / peak_rates[float_precision if is_unquantized else target.precision]
    return {"billion_operations": operations, "billions_a_second": peak_rates, "shares": shares}
