"""The shipped GauNet bundle, through the Python interface and the CLI."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import tallyrt
from tallyrt.backends.registry import open_backend
from tallyrt.counters.gaunet import GauNetCounter
from tallyrt.datasets import read_dataset
from tallyrt.errors import ExportError, PromptError
from tallyrt.evaluation.evaluate import evaluate_counter
from tallyrt.samples import render_crowd_scene
from tallyrt_export.export import export_bundle
from tallyrt_export.graph import gaussian_lowering
from tallyrt_export.profiling.profile import format_report
from tallyrt_training.checkpoints.resolve import open_checkpoint
from tallyrt_training.engine.recipe import GauNetRecipe
from tallyrt_training.tasks.gaunet.calibration import count_point_matches
from tallyrt_training.tasks.gaunet.train import split_held_out

SCENE = render_crowd_scene((403, 301), 80)


@pytest.fixture(scope="module")
def result(crowd_counter):
    return crowd_counter.count(SCENE)


def test_result_has_points_and_density_that_sums_to_count(result):
    assert result.count == pytest.approx(80, rel=0.25) and result.density.shape == (76, 101)
    assert result.density.min() >= 0 and result.density.sum() == pytest.approx(result.count)
    for size in (None, (1, 1), (37, 900)):
        assert result.density_at(size).sum(dtype=float) == pytest.approx(result.count, rel=1e-5)
    assert len(result.points) == len(result.confidence) == pytest.approx(80, rel=0.3)
    assert ((result.points >= 0) & (result.points < result.size)).all() and (np.diff(result.confidence) <= 0).all()


@pytest.mark.parametrize("size", [(1, 1), (33, 700), (640, 480)])
@pytest.mark.parametrize("color", ["black", "white", "gray", "blue", "tan", "noise"])
def test_count_is_zero_on_blank_frame(crowd_counter, size, color):
    noise = np.random.default_rng(0).normal(110, 8, (*size[::-1], 3)).astype(np.uint8)
    blank = crowd_counter.count(noise if color == "noise" else Image.new("RGB", size, color))
    assert 0 <= blank.count < 0.5 and len(blank.points) == 0


def test_tiled_density_matches_single_pass(crowd_counter):
    bundle, pixels = crowd_counter.bundle, render_crowd_scene((900, 600), 300)
    tiled_counter = GauNetCounter(replace(bundle, settings=replace(bundle.settings, tile=512)), crowd_counter._backend)
    expected, actual = crowd_counter.count(pixels), tiled_counter.count(pixels)
    assert actual.count == pytest.approx(expected.count, rel=1e-3)
    tolerance = 0.005 if tiled_counter.precision == "fp32" else 0.05
    assert np.abs(actual.density - expected.density).sum() < tolerance * expected.count
    assert count_point_matches(actual.points, expected.points) >= 0.98 * max(len(expected.points), len(actual.points))


def test_count_paginates_peaks_beyond_graph_capacity(crowd_counter):
    class DensePeakBackend:
        """Returns a map with a peak in every other row and column. The real `peaks` stage finds them."""

        read_outputs, prepare_image = crowd_counter._backend.read_outputs, crowd_counter._backend.prepare_image

        def run(self, stage, inputs):
            if stage != "density":
                return crowd_counter._backend.run(stage, inputs)
            return {"density": np.tile(np.float32([[1, 0], [0, 0]]), np.array(inputs["pixels"].shape[:2]) // 8)}

    result = GauNetCounter(crowd_counter.bundle, DensePeakBackend()).count(np.zeros((1200, 2400), np.uint8))
    assert len(np.unique(result.points, axis=0)) == len(result.points) == result.count == 45_000


def test_scale_option_keeps_image_coordinates(crowd_counter, result):
    doubled = crowd_counter.count(Image.fromarray(SCENE).resize((806, 602), Image.Resampling.LANCZOS), scale=0.5)
    assert doubled.count == pytest.approx(result.count, rel=0.05) and doubled.cell == (8, 8)
    assert count_point_matches(doubled.points / 2, result.points) > 0.85 * len(result.points)


def test_threshold_filters_points_without_rerunning_network(crowd_counter, result, monkeypatch):
    encoded = crowd_counter.encode(SCENE)
    crowd_counter.count(encoded)
    run = crowd_counter._backend.run

    def run_without_network(stage, inputs):
        assert stage != "density", "the network ran again"
        return run(stage, inputs)

    monkeypatch.setattr(crowd_counter._backend, "run", run_without_network)
    filtered = crowd_counter.count(encoded, threshold=float(result.confidence[10]))
    assert filtered.count == result.count and np.array_equal(filtered.points, result.points[:10])


@pytest.mark.parametrize("name", ["onnxruntime", "torch"])
def test_backends_produce_equal_density(crowd_bundle, name):
    expected, actual = (
        tallyrt.load(crowd_bundle, backend, precision="fp32").count(SCENE) for backend in ("openvino", name)
    )
    np.testing.assert_allclose(actual.density, expected.density, atol=1e-4)


def test_bf16_count_is_within_one_percent(crowd_bundle, monkeypatch):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("OpenVINO runs or emulates bf16 only with AVX-512")
    monkeypatch.setattr("tallyrt.backends.openvino.cpu_has_bf16", lambda: True)
    fp32_count, bf16_count = (
        tallyrt.load(crowd_bundle, precision=precision).count(SCENE).count for precision in ("fp32", "bf16")
    )
    assert 1e-6 < abs(bf16_count / fp32_count - 1) < 0.01


def test_concurrent_counts_match_serial_counts(crowd_counter):
    images = [SCENE[: 100 + 20 * index] for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        concurrent_counts = [result.count for result in pool.map(crowd_counter.count, images)]
    assert concurrent_counts == [crowd_counter.count(image).count for image in images]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"boxes": [(1, 1, 9, 9)]}, "give no boxes"), ({"masks": True}, "no masks"), ({"scale": 0}, "scale must be")],
)
def test_count_rejects_unsupported_options(crowd_counter, options, message):
    with pytest.raises(PromptError, match=message):
        crowd_counter.count(SCENE, **options)


def test_custom_node_graph_matches_lowered_graph(crowd_counter):
    bundle = crowd_counter.bundle
    nodes = onnx.load(bundle.get_graph_path("density")).graph.node
    assert [node.op_type for node in nodes if node.domain == "tallyrt"] == ["GaussianConv"] * 13
    custom_node_bundle = replace(
        bundle, stages={stage: {"fp32": files["fp32"]} for stage, files in bundle.stages.items()}
    )
    actual, expected = (
        GauNetCounter(variant, open_backend(variant, "onnxruntime", "fp32", None)).count(SCENE)
        for variant in (custom_node_bundle, bundle)
    )
    np.testing.assert_allclose(actual.density, expected.density, atol=1e-4)


def test_export_selects_fastest_form_for_each_backend(crowd_counter):
    bundle = crowd_counter.bundle
    layers = gaussian_lowering.find_gaussian_layers(onnx.load(bundle.get_graph_path("density")))
    shapes = [layer.shape_key for layer in layers.values()]
    for backend in ("openvino", "onnxruntime"):
        times = bundle.forms[backend]
        assert all({"factored", "folded"} <= by_form.keys() for by_form in times.values())
        fastest_forms = [min(times[shape], key=times[shape].get) for shape in shapes]
        nodes = onnx.load(bundle.get_graph_path("density", f"fp32-{backend}")).graph.node
        depthwise = [
            node for node in nodes if any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
        ]
        assert len(depthwise) == 5 * fastest_forms.count("factored") + fastest_forms.count("half-folded")


def test_export_fails_when_lowered_layers_differ(tmp_path, monkeypatch):
    original = gaussian_lowering.compute_bilinear_taps
    monkeypatch.setattr(gaussian_lowering, "compute_bilinear_taps", lambda offsets, window: original(-offsets, window))
    with pytest.raises(ExportError, match="differs from PyTorch"):
        export_bundle(open_checkpoint("gaunet-mcnn", untrained=True), tmp_path / "bundle")


def test_count_command_writes_every_format_and_overlay(cli, crowd_bundle, result, tmp_path):
    Image.fromarray(np.pad(SCENE, ((0, 0), (0, 300), (0, 0)))).save(tmp_path / "crowd.png")

    def run_count(output_format):
        return cli("count", "crowd.png", "--model", crowd_bundle, "--format", output_format, "--overlay", ".").stdout

    row = json.loads(run_count("jsonl"))
    assert row["count"] == pytest.approx(result.count, rel=0.05) and len(row["points"]) == len(row["confidence"]) > 50
    assert float(next(csv.DictReader(run_count("csv").splitlines()))["count"]) == row["count"]
    (tmp_path / "coco.json").write_text(run_count("coco"))
    assert [entry["keypoints"][:2] for entry in COCO(tmp_path / "coco.json").anns.values()] == row["points"]
    overlay = np.asarray(Image.open(tmp_path / "crowd-overlay.png"))
    x, y = np.round(row["points"][0]).astype(int)
    assert overlay[y, x, 0] > 200 and not overlay[:, 500:].any()


def test_profile_command_reports_bundle_and_eager_model(cli, crowd_bundle, tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "crowd.png")
    process = cli("profile", "--model", crowd_bundle, "--image", "crowd.png", "--runs", 1, "--format", "json")
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["bundle"]["count"] == pytest.approx(report["eager"]["count"], rel=0.01)
    assert "the density map differs" in format_report(report)
    assert list(report["speedup"]) == ["density", "peaks", "total"]


def test_shipped_model_counts_held_out_crowds(crowd_counter, shanghaitech):
    _, held_out = split_held_out(read_dataset(shanghaitech, "train"), GauNetRecipe().held_out_share)
    images = evaluate_counter(crowd_counter, held_out[::2])["images"]
    assert np.median([abs(row["error"]) / row["truth"] for row in images]) < 0.15
