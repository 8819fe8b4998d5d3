"""The suite behind `make bench`."""

import json

import numpy as np
import pytest
from PIL import ImageColor

from benchmarks.suite import arithmetic, run
from benchmarks.suite.cases import build_cases
from benchmarks.suite.chart import BACKEND_COLOR, BASELINE_COLOR, draw_chart
from benchmarks.suite.table import format_markdown
from tallyrt.core.bundle import Bundle
from tallyrt.core.images import read_image
from tallyrt.core.protocols import get_protocol
from tallyrt.samples import render_crowd_scene
from tallyrt_export.backends.torch_compiled import TorchCpuCompileBackend
from tallyrt_export.backends.torch_eager import TorchEagerBackend
from tallyrt_export.profiling.measure import Workload
from tallyrt_training.checkpoints.resolve import open_checkpoint


def measure_bars(pixels):
    """Return the color and the length in pixels of each bar in a chart, from the top."""
    bars = []
    for color in (BACKEND_COLOR, BASELINE_COLOR):
        is_colored = (pixels == ImageColor.getrgb(color)).all(axis=2)
        rows = np.flatnonzero(is_colored.sum(axis=1) > 40)  # antialiased text has a few gray pixels too
        for bar_rows in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1):
            bars.append((bar_rows[0], color, is_colored[bar_rows].all(axis=0).sum()))
    return [(color, length) for _, color, length in sorted(bars)]


def test_benchmark_bundle_report_becomes_a_table_and_a_chart(crowd_bundle, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "BASELINES", ["eager", "onnx"])  # the tuned one takes minutes to compile
    monkeypatch.setattr(run, "list_automatic_backends", lambda on_gpu: [] if on_gpu else ["openvino"])
    monkeypatch.setattr(run, "build_cases", lambda _: {"small": Workload(render_crowd_scene((160, 128), 10))})
    monkeypatch.setattr(run, "measure_cold_starts", lambda _: {})
    monkeypatch.setattr(run, "_MAX_ROUND_COUNT", 1)
    monkeypatch.setattr(run, "_ROUND_SECONDS", 0.1)
    monkeypatch.setattr(arithmetic, "_MATRIX_SIDE", 128)
    report = json.loads(json.dumps(run.benchmark_bundle(str(crowd_bundle), quick=False)))
    assert list(report) == ["model", "machine", "in_turns", "starts", "sides", "cases", "arithmetic"]
    for label in ("openvino fp32", "plain ONNX export fp32"):
        assert report["sides"][label]["with_eager"]["density_error"] < 1e-3
    assert "| Over eager PyTorch fp32 | Over plain ONNX export fp32 |" in format_markdown(report)

    case = report["cases"]["small"]
    times = np.linspace(100, 400, len(case))  # fixed, so that every bar is long enough to measure
    for figures, total_ms in zip(case.values(), times, strict=True):
        figures["ms"]["total"]["p50"] = total_ms
    draw_chart([report], tmp_path / "chart.png")
    colors, lengths = zip(*measure_bars(read_image(tmp_path / "chart.png")), strict=True)
    assert list(colors) == [BACKEND_COLOR] * (len(case) - 2) + [BASELINE_COLOR] * 2
    np.testing.assert_allclose(np.divide(lengths, lengths[-1]), times / times[-1], atol=0.01)


def test_cpu_compile_backend_matches_eager():
    model, inputs = open_checkpoint("gaunet-resnet50").build_model(), {"pixels": render_crowd_scene((96, 64), 4)}
    expected = TorchEagerBackend(model).run("density", inputs)["rates"]
    actual = TorchCpuCompileBackend(model, "fp32", compiler="eager").run("density", inputs)["rates"]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)


def test_build_cases_covers_one_tile_and_many(bundle):
    geco_bundle = Bundle.open(bundle)
    tile_counts = {
        name: len(get_protocol(geco_bundle.settings).plan_tiles(workload.pixels.shape[1::-1]))
        for name, workload in build_cases(geco_bundle).items()
    }
    assert tile_counts["100 objects, 4K"] == 28 and tile_counts["100 boxes, 640 x 640"] == 1


def test_count_operations_sums_the_calls_of_a_stage(bundle):
    geco_bundle = Bundle.open(bundle)
    input_specs = {"pixels": ((8, 8, 3), "uint8")} | {
        name: ((2, 32, 32), "float32" if "weights" in name else "int32")
        for name in ("rows", "columns", "row_weights", "column_weights")
    }
    call = ("encoder", input_specs)
    billions = arithmetic.count_operations(geco_bundle, [call])["encoder"]
    assert 200 < billions < 300  # Hiera-tiny's blocks take 24 x width² a token, and three attend to all 4,096 tokens
    assert arithmetic.count_operations(geco_bundle, [call] * 2) == {"encoder": pytest.approx(2 * billions)}
