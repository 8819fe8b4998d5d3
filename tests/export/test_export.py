import json
import os
import shutil
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx.inliner
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tallyrt
from tallyrt.backends.cpu_features import import_openvino
from tallyrt.backends.onnxruntime import import_onnxruntime
from tallyrt.core.bundle import ENGINE_CACHE_NAME, MANIFEST_NAME, Bundle
from tallyrt.core.images import read_image
from tallyrt.errors import BundleError, ExportError
from tallyrt.samples import COINS
from tallyrt.verification import geco as geco_verification
from tallyrt_export import export as export_module
from tallyrt_export.atomic_directory import replace_directory_atomically
from tallyrt_export.ops import local_max_nms
from tallyrt_export.sample_overlay import write_sample_overlay
from tallyrt_training.checkpoints.resolve import open_checkpoint
from tests.support.paths import ROOT


def copy_bundle(source, destination, copy_function=shutil.copy2):
    ignore = shutil.ignore_patterns(ENGINE_CACHE_NAME)
    return Path(shutil.copytree(source, destination, ignore=ignore, copy_function=copy_function))


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    """The default bundle with its own manifest. Its other files are symlinks: unlink one before writing to it."""

    def link_or_copy(source, destination):
        (shutil.copy2 if Path(source).name == MANIFEST_NAME else os.symlink)(source, destination)

    return copy_bundle(bundle.absolute(), tmp_path / "linked here ü", link_or_copy)


@pytest.fixture
def reuse_graphs(bundle, monkeypatch):
    """Make exports copy the default bundle's graphs, instead of tracing them again."""

    def copy_graph(model, name, output_directory):
        files = Bundle.open(bundle).stages[name]
        for file in files.values():
            shutil.copy(bundle / file, output_directory)
        return files

    monkeypatch.setattr(export_module, "write_graph", copy_graph)


@pytest.fixture(scope="module")
def node_runners():
    graph = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20, "tallyrt" : 1]>
        nms (float[h, w] scores, float[1] threshold, int32[1] skip) => (int32[8] peaks, int32[1] count) {
            peaks, count = tallyrt.LocalMaxNMS <capacity = 8> (scores, threshold, skip)
        }""")
    graph.functions.append(onnx.parser.parse_function(local_max_nms.BODY))
    session = import_onnxruntime().InferenceSession(graph.SerializeToString())
    core = import_openvino().Core()
    inlined = core.read_model(onnx.inliner.inline_local_functions(graph).SerializeToString())
    compiled = core.compile_model(inlined, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [
        lambda inputs: session.run(None, inputs),
        lambda inputs: compiled(inputs).values(),
        lambda inputs: local_max_nms.local_max_nms(*map(torch.tensor, inputs.values()), 8),
    ]


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 10), st.integers(0, 999))
def test_local_max_nms_handles_ties_borders_and_overflow(node_runners, height, width, skip, seed):
    scores = np.random.default_rng(seed).integers(-3, 4, (height, width)).astype(np.float32)
    peaks = [
        y * width + x
        for y, x in np.ndindex(height, width)
        if -2 < scores[y, x] == scores[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2].max()
    ]
    for run in node_runners:
        page, count = run({"scores": scores, "threshold": np.float32([-2]), "skip": np.int32([skip])})
        assert (page.tolist(), count.tolist()) == ((peaks[skip:] + [0] * 8)[:8], [len(peaks)])


def test_graphs_are_valid_and_hold_the_custom_node(bundle):
    for path in bundle.glob("*.onnx"):
        onnx.checker.check_model(path)
        assert str(ROOT).encode() not in path.read_bytes()
    (node,) = [node for node in onnx.load(bundle / "decoder.fp32.onnx").graph.node if node.domain == "tallyrt"]
    assert node.op_type == "LocalMaxNMS" and "plugin_namespace" in [attribute.name for attribute in node.attribute]


def test_manifest_records_the_verification(bundle):
    record = json.loads((bundle / "manifest.json").read_text())["verification"][0]
    assert record["passed"] and record["images"]["coins.png"]["pytorch_count"] == pytest.approx(24, abs=1)


@pytest.mark.parametrize(
    ("name", "offset", "failed_quantity"),
    [
        ("head.query_decoder.objectness_projection.bias", -0.05, "objectness"),
        ("head.query_decoder.box_mlp.layers.2.bias", 0.1, "decoder_boxes"),
    ],
)
def test_export_bundle_fails_on_mismatch_and_keeps_the_old_bundle(
    bundle_copy, reuse_graphs, monkeypatch, name, offset, failed_quantity
):
    monkeypatch.setattr(geco_verification, "SAMPLES", {COINS.path.name: COINS})  # one is enough to show the mismatch
    checkpoint, original = open_checkpoint("geco-tiny"), Bundle.open(bundle_copy)
    perturbed = replace(checkpoint, tensors=checkpoint.tensors | {name: checkpoint.tensors[name] + offset})
    with pytest.raises(ExportError, match=f"differs from PyTorch: {failed_quantity}"):
        export_module.export_bundle(perturbed, bundle_copy, "fp32")
    assert Bundle.open(bundle_copy) == original


def test_replace_directory_keeps_the_old_bundle_when_killed_and_cleans_up_later(bundle_copy):
    original = Bundle.open(bundle_copy)
    code = (
        "import os, sys, pathlib\n"
        "from tallyrt_export.atomic_directory import replace_directory_atomically\n"
        "with replace_directory_atomically(pathlib.Path(sys.argv[1])) as staging:\n"
        "    (staging / 'manifest.json').write_text('{'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, bundle_copy]).returncode == 9
    assert Bundle.open(bundle_copy) == original
    with pytest.raises(KeyboardInterrupt), replace_directory_atomically(bundle_copy) as staging:
        assert list(staging.iterdir()) == []
        raise KeyboardInterrupt
    assert Bundle.open(bundle_copy) == original
    assert [path for path in bundle_copy.parent.iterdir() if path.is_dir()] == [bundle_copy]


def test_replace_directory_keeps_user_files(bundle_copy, tmp_path):
    (bundle_copy / "prompts").mkdir()
    (bundle_copy / "prompts" / "manifest.json").write_text("mine")
    (bundle_copy / "other.fp32.onnx").write_text("mine too")
    (bundle_copy / "prompts" / "other.fp32.onnx").write_text("and this")
    with replace_directory_atomically(bundle_copy) as staging:
        (staging / "manifest.json").write_text("replaced")
    assert {str(path.relative_to(bundle_copy)): path.read_text() for path in bundle_copy.rglob("*.*")} == {
        "manifest.json": "replaced",
        "other.fp32.onnx": "mine too",
        "prompts/manifest.json": "mine",
        "prompts/other.fp32.onnx": "and this",
    }
    with (
        pytest.raises(ExportError, match="neither empty nor a bundle"),
        replace_directory_atomically(bundle_copy / "prompts"),
    ):
        pass


def test_load_accepts_a_moved_bundle(bundle, tmp_path):
    moved = copy_bundle(bundle, tmp_path / "moved here ü")
    assert tallyrt.load(moved).count(COINS.path, COINS.exemplars).count == pytest.approx(24, abs=1)


@pytest.mark.parametrize("name", ["manifest.json", "refiner.fp32.onnx"])
@pytest.mark.parametrize("corruption", ["deleted", "truncated", "altered"])
def test_load_names_a_missing_or_corrupt_file(bundle_copy, name, corruption):
    content = (bundle_copy / name).read_bytes()
    (bundle_copy / name).unlink()
    if corruption != "deleted":
        (bundle_copy / name).write_bytes(
            content[:-20] if corruption == "truncated" else content.replace(b"0.", b"1.", 1)
        )
    with pytest.raises(BundleError, match=name):
        tallyrt.load(bundle_copy)


def test_load_accepts_format_1(bundle_copy, counter, coins):
    manifest = json.loads((bundle_copy / "manifest.json").read_text())
    fields = {name: manifest[name] for name in ("model", "weights_hash", "settings", "stages", "files", "verification")}
    checksum = f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
    (bundle_copy / "manifest.json").write_text(json.dumps({"format_version": 1, "checksum": checksum, **fields}))
    actual = tallyrt.load(bundle_copy, precision="fp32").count(coins, COINS.exemplars)
    np.testing.assert_array_equal(actual.xyxy, counter.count(coins, COINS.exemplars).xyxy)


@pytest.mark.parametrize(
    ("counter_fixture", "name", "expected_count"), [("counter", "coins", 24), ("crowd_counter", "crowd", 400)]
)
def test_write_sample_overlay_counts_and_draws(request, tmp_path, counter_fixture, name, expected_count):
    result, overlay_path = write_sample_overlay(request.getfixturevalue(counter_fixture), tmp_path)
    assert result.count == pytest.approx(expected_count, rel=0.25) and overlay_path == tmp_path / f"{name}-overlay.png"
    assert read_image(overlay_path).shape[1::-1] == result.size


def test_load_asks_for_an_upgrade_on_a_newer_format(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(BundleError, match="upgrade"):
        tallyrt.load(tmp_path)
