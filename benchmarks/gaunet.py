"""Times a GauNet bundle against the published counters on ONNX Runtime, and then on large images.

python benchmarks/gaunet.py bundles/gaunet
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import nn

from tallyrt.backends.onnxruntime import import_onnxruntime
from tallyrt.backends.system_info import describe_machine
from tallyrt.samples import render_crowd_scene
from tallyrt_export.profiling.config import BenchmarkTarget
from tallyrt_export.profiling.measure import Workload, measure_latency
from tallyrt_export.profiling.process import start_target_process
from tallyrt_training.gaunet import csrnet
from tallyrt_training.gaunet.layers import ConvolutionFactory
from tallyrt_training.gaunet.mcnn import MCNN

ROUND_COUNT, RUN_COUNT = 5, 3
IMAGE_SIZES = ((640, 480), (1280, 960), (2736, 1824), (8660, 5774))


def build_published_networks() -> dict[str, nn.Module]:
    """Return CSRNet and MCNN with random weights, which run as fast as trained ones."""
    plain = ConvolutionFactory(gaussian=False)
    return {
        "CSRNet": nn.Sequential(csrnet.build_front_end(), csrnet.build_branch(plain, "B"), nn.Conv2d(64, 1, 1)),
        "MCNN": nn.Sequential(MCNN(plain).columns, nn.Conv2d(30, 1, 1)),
    }


def create_onnxruntime_timer(network: nn.Module, workload: Workload, threads: int) -> Callable[[], float]:
    """Export and warm up `network`. Return a function that times it on ONNX Runtime: the median in milliseconds."""
    image = torch.tensor(workload.pixels).permute(2, 0, 1)[None].contiguous() / 255
    program = torch.onnx.export(network.eval(), (image,), input_names=["x"], verbose=False)
    assert program is not None
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)

    def time_run() -> float:
        start = time.perf_counter()
        session.run(None, {"x": image.numpy()})
        return 1000 * (time.perf_counter() - start)

    time_run()
    return lambda: median(time_run() for _ in range(RUN_COUNT))


def measure_target(target: BenchmarkTarget, workload: Workload) -> dict[str, Any]:
    """Return the figures of `measure_latency`, from a new process."""
    with start_target_process(target) as call:
        figures, _ = call(measure_latency, workload)
    return figures


def print_network_comparison(target: BenchmarkTarget, workload: Workload) -> None:
    """Time the bundle and the published networks, interleaved so that the machine's drift affects all of them."""
    timers: dict[str, Callable[[], float]] = {
        "the bundle": lambda: measure_target(target, workload)["ms"]["total"]["p50"]
    }
    for name, network in build_published_networks().items():
        timers[f"{name} on ONNX Runtime"] = create_onnxruntime_timer(network, workload, target.threads)
    rounds = np.array([[timer() for timer in timers.values()] for _ in range(ROUND_COUNT)])
    print(f"{'1024 x 768':26}{'median, ms':>12}{'ratio':>8}  range of the rounds' ratios")
    for name, times, ratios in zip(timers, rounds.T, rounds.T / rounds[:, 0], strict=True):
        print(f"{name:26}{median(times):12.0f}{median(ratios):7.2f}x  {ratios.min():.2f} to {ratios.max():.2f}")


def print_size_scaling(target: BenchmarkTarget, workload: Workload) -> None:
    """Time the bundle on the image of `workload`, repeated to each of `IMAGE_SIZES`."""
    print(f"\n{'size':14}{'MP':>6}{'ms':>9}{'ms an MP':>10}{'peak MB':>9}{'count an MP':>13}")
    for width, height in IMAGE_SIZES:
        pixels = np.pad(workload.pixels, ((0, height), (0, width), (0, 0)), "wrap")[:height, :width]
        figures, megapixels = measure_target(target, replace(workload, pixels=pixels)), width * height / 1e6
        total_ms = figures["ms"]["total"]["p50"]
        print(
            f"{f'{width} x {height}':14}{megapixels:6.1f}{total_ms:9.0f}{total_ms / megapixels:10.0f}"
            f"{figures['peak_memory_mb']:9.0f}{figures['count'] / megapixels:13.0f}"
        )


def main(bundle_path: str) -> None:
    print(machine := describe_machine())
    target = BenchmarkTarget(bundle_path, "auto", "auto", machine["cores"])
    workload = Workload(render_crowd_scene(), runs=RUN_COUNT)
    print_network_comparison(target, workload)
    print_size_scaling(target, workload)


if __name__ == "__main__":
    main(*sys.argv[1:])
