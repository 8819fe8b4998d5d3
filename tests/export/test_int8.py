import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from PIL import Image

import tallyrt
from tallyrt.backends.cpu_features import cpu_has_vnni, import_openvino
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError, ExportError, ImageError
from tallyrt.loading import open_counter
from tallyrt.samples import COINS
from tallyrt.verification import comparison
from tallyrt_export import export as export_module
from tallyrt_export.graph.int8 import variant
from tallyrt_export.graph.int8.calibration import collect_statistics, load_calibration_images
from tallyrt_export.graph.int8.layers import find_quantizable_activations
from tallyrt_export.graph.int8.rewrite import quantize_model
from tallyrt_training.checkpoints.resolve import open_checkpoint

needs_vnni = pytest.mark.skipif(not cpu_has_vnni(), reason="this CPU has no VNNI")

GRAPHS = {
    "tokens": (
        "g (float[1, 300, 64] x) => (float[1, 300, 64] y) { h = MatMul (x, a) g = Relu (h) y = MatMul (g, b) }",
        {"a": (64, 96), "b": (96, 64)},
    ),
    "residual": (
        """g (float[1, 64, 16, 16] x) => (float[1, 64, 16, 16] y) {
            p = Conv (x, a)  q = Conv (x, b)  s = Add (p, q)  r = Relu (s)
            t = Conv <pads = [1, 1, 1, 1]> (r, c, bias)  y = Add (t, r) }""",
        {"a": (64, 64, 1, 1), "b": (64, 64, 1, 1), "c": (64, 64, 3, 3), "bias": (64,)},
    ),
    "padded": (
        "g (float[1, 64, 16, 16] x) => (float[1, 64, 16, 16] y) { y = Conv <pads = [1, 1, 1, 1]> (x, a) }",
        {"a": (64, 64, 3, 3)},
    ),
}


def build_quantized_graph(directory, name, rng, transform=lambda array: array):
    """Return a graph, its int8 version and a held-out input, whose channels' scales differ up to a hundredfold."""
    text, shapes = GRAPHS[name]
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    for weight_name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.1, shape).astype("f"), weight_name))
    onnx.save(model, path := directory / "graph.onnx")
    shape, channel_shape = ((1, 300, 64), (64,)) if name == "tokens" else ((1, 64, 16, 16), (64, 1, 1))
    scale, offset = 10 ** rng.uniform(-1, 1, channel_shape), rng.normal(size=channel_shape)
    *calibration_inputs, held_out_input = (
        {"x": transform((rng.normal(size=shape) + offset) * scale).astype("f")} for _ in range(5)
    )
    graph = ir.load(path)
    quantize_model(graph, collect_statistics(path, find_quantizable_activations(graph.graph), calibration_inputs))
    return model, ir.to_proto(graph), held_out_input


def count_int8_layers(model):
    return sum(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 for tensor in model.graph.initializer)


@settings(max_examples=6)
@given(st.sampled_from(["tokens", "residual"]), st.integers(0, 999))
def test_quantize_model_gives_a_valid_graph_close_to_the_original(tmp_path_factory, name, seed):
    original, quantized, inputs = build_quantized_graph(
        tmp_path_factory.mktemp("int8"), name, np.random.default_rng(seed)
    )
    onnx.checker.check_model(quantized, full_check=True)
    expected, *actual = (ReferenceEvaluator(model).run(None, inputs)[0] for model in (original, quantized))
    if cpu_has_vnni():
        core = import_openvino().Core()
        actual.append(core.compile_model(core.read_model(quantized.SerializeToString()), "CPU")(inputs)[0])
    assert count_int8_layers(quantized) == (2 if name == "tokens" else 3)
    for output in actual:
        assert 0 < (output - expected).std() / expected.std() < 0.05


def test_quantize_model_skips_noisy_layers_and_padded_signed_inputs(tmp_path):
    def add_outlier(tokens):
        tokens[0, 0] *= 1000
        return tokens / 1000 + 1000

    rng = np.random.default_rng(0)
    assert count_int8_layers(build_quantized_graph(tmp_path, "tokens", rng, add_outlier)[1]) == 0
    assert count_int8_layers(build_quantized_graph(tmp_path, "padded", rng)[1]) == 0
    assert count_int8_layers(build_quantized_graph(tmp_path, "padded", rng, np.abs)[1]) == 1


@needs_vnni
def test_shipped_models_run_in_int8_by_default(bundle, crowd_counter):
    counter = tallyrt.load(bundle)
    assert (counter.precision, crowd_counter.precision) == ("int8", "int8")
    assert counter.count(COINS.path, COINS.exemplars).count == 24


@needs_vnni
def test_verification_rejects_a_badly_calibrated_graph(crowd_bundle, tmp_path):
    good_bundle = Bundle.open(crowd_bundle)
    for name in good_bundle.files:
        if "int8" not in name:
            (tmp_path / name).symlink_to(crowd_bundle / name)
    variant.write_int8_variant(bad_bundle := replace(good_bundle, path=tmp_path), [np.full((64, 64, 3), 128, np.uint8)])
    references = comparison.collect_reference_outputs(open_counter(good_bundle, "openvino", "fp32"))
    assert "count on" in " ".join(
        comparison.compare_outputs(open_counter(bad_bundle, "openvino", "int8"), references)["faults"]
    )


def test_auto_precision_adds_int8_only_for_shipped_weights(monkeypatch):
    monkeypatch.setattr(export_module, "cpu_has_vnni", lambda: True)
    shipped, untrained = open_checkpoint("geco-tiny"), open_checkpoint("geco-tiny", untrained=True)
    cases = [(shipped, "auto"), (shipped, "fp32"), (untrained, "auto"), (untrained, "int8")]
    assert ["int8" in export_module._select_precisions(*case) for case in cases] == [True, False, False, True]


def test_int8_errors_name_the_missing_requirement(bundle, monkeypatch, tmp_path):
    checkpoint = open_checkpoint("geco-tiny")
    with pytest.raises(ExportError, match="are for int8"):
        export_module.export_bundle(checkpoint, tmp_path, "fp32", [COINS.path])
    for module in ("tallyrt.backends.openvino", "tallyrt_export.export"):
        monkeypatch.setattr(f"{module}.cpu_has_vnni", lambda: False)
    with pytest.raises(ExportError, match="no VNNI"):
        export_module.export_bundle(checkpoint, tmp_path, "int8")
    with pytest.raises(BackendError, match="no VNNI"):
        tallyrt.load(bundle, precision="int8")
    monkeypatch.setattr("tallyrt.backends.openvino.cpu_has_vnni", lambda: True)
    with pytest.raises(BackendError, match="--precision int8"):
        open_counter(replace(Bundle.open(bundle), stages={}), "openvino", "int8")


def test_load_calibration_images_appends_user_images(tmp_path):
    settings = open_checkpoint("geco-tiny").config.settings
    for index in range(40):
        Image.new("L", (8, 8), index).save(tmp_path / f"{index:02}.png")
    user_images = load_calibration_images(settings, tmp_path)[len(load_calibration_images(settings, None)) :]
    assert [image[0, 0, 0] for image in user_images] == list(range(0, 40, 3))
    with pytest.raises(ImageError, match="absent"):
        load_calibration_images(settings, [tmp_path / "absent.png"])


@needs_vnni
def test_cpu_features_report_no_vnni_or_bf16_under_avx2():
    code = "from tallyrt.backends.cpu_features import cpu_has_bf16, cpu_has_vnni; print(cpu_has_vnni(), cpu_has_bf16())"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "False False\n"
