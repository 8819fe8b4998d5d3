"""Real builds by TensorRT-RTX, which needs no GPU, and the fp16 graphs."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tallyrt.backends.registry import open_backend
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError
from tallyrt.gpu.tensorrt import builder
from tallyrt.loading import create_counter, open_counter
from tallyrt.verification import comparison
from tests.support.build_engines import build_all_engines

FP32, FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16


@pytest.mark.parametrize("bundle_fixture", ["bundle", "crowd_bundle"])
def test_tensorrt_builds_every_stage_in_both_precisions(request, bundle_fixture, tmp_path):
    engines = build_all_engines(Bundle.open(request.getfixturevalue(bundle_fixture)), tmp_path)
    assert not any(engine.plugin_layers for engine in engines.values())
    for plan in (engine.plan.read_bytes() for engine in engines.values()):  # no prefix and no trailing bytes
        assert plan[1:4] == b"trt" and int.from_bytes(plan[16:24], "little") == len(plan)
    assert len(list(tmp_path.rglob("timing.cache"))) == 1


@pytest.mark.parametrize(
    ("bundle_fixture", "plugin_counts"), [("bundle", {"decoder": 1}), ("crowd_bundle", {"density": 13, "peaks": 1})]
)
def test_tensorrt_builds_both_models_with_the_plugins_and_no_toolkit(
    request, bundle_fixture, plugin_counts, tmp_path, monkeypatch
):
    bundle = Bundle.open(request.getfixturevalue(bundle_fixture))
    for name in ("PATH", "TENSORRT_ROOT", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    engines = build_all_engines(bundle, tmp_path, plugin_counts, plugins=True)
    expected = {(stage, precision): plugin_counts[stage] for stage in plugin_counts for precision in ("fp32", "fp16")}
    expected.pop(("peaks", "fp16"), None)  # that stage always runs in fp32
    assert {key: engine.plugin_layers for key, engine in engines.items()} == expected


def test_build_engine_failure_names_the_cause_and_leaves_no_plan(bundle, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = onnx.load(bundle / "decoder.fp32.onnx")
    del model.functions[:]
    onnx.save(model, tmp_path / "bare.onnx")
    with pytest.raises(BackendError, match=r"bare\.onnx.*LocalMaxNMS"):
        builder.build_engine(
            builder.EngineBuildConfig(
                "tensorrt_rtx", str(tmp_path / "bare.onnx"), str(tmp_path / "bare.plan"), {}, None
            )
        )
    assert not (tmp_path / "bare.plan").exists()


@pytest.mark.parametrize("bundle_fixture", ["bundle", "crowd_bundle"])
def test_graphs_use_only_dtypes_in_tensorrt_operator_table(request, bundle_fixture):
    """TensorRT-RTX accepts more than the table lists, so a build does not show this."""
    consumers = set()
    for path in request.getfixturevalue(bundle_fixture).glob("*.onnx"):
        if path.name.count(".") == 2 or "inlined" in path.name:  # not those that only a CPU back end takes
            model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
            consumers |= {
                (node.op_type, value.dtype) for node in model.graph for value in node.inputs[:1] if value is not None
            }
    assert {operator for operator, dtype in consumers if dtype == ir.DataType.UINT8} == {"Cast"}
    assert {dtype for operator, dtype in consumers if operator == "CumSum"} == {FP32}


def write_graph_with_explicit_rounding(source_path: Path, output_path: Path):
    """Rewrite each fp16 operator as an fp32 one between casts: ONNX Runtime would skip most of a GPU's rounding."""
    model = ir.load(source_path)
    for node in [node for node in model.graph if node.op_type != "Cast" and node.outputs[0].dtype == FP16]:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == FP16:
                model.graph.insert_before(node, cast := ir.node("Cast", [value], {"to": int(FP32)}))
                node.replace_input_with(index, cast.outputs[0])
        for value in node.outputs:
            uses, value.type = list(value.uses()), ir.TensorType(FP32)
            model.graph.insert_after(node, cast := ir.node("Cast", [value], {"to": int(FP16)}))
            cast.outputs[0].type = ir.TensorType(FP16)
            for consumer, index in uses:
                consumer.replace_input_with(index, cast.outputs[0])
    ir.save(model, output_path)


@pytest.mark.parametrize("bundle_fixture", ["bundle", "crowd_bundle"])
def test_fp16_graphs_round_within_tolerance(request, bundle_fixture, tmp_path):
    bundle = Bundle.open(request.getfixturevalue(bundle_fixture))
    references = dict([*comparison.collect_reference_outputs(open_counter(bundle, "openvino", "fp32")).items()][:1])
    for stage in bundle.stages:
        write_graph_with_explicit_rounding(bundle.get_graph_path(stage, "fp16"), tmp_path / stage)
    bundle.stages = {stage: {"fp32": str(tmp_path / stage)} for stage in bundle.stages}
    backend = open_backend(bundle, "onnxruntime", "fp32", None)
    backend.precision = "fp16"
    record = comparison.compare_outputs(create_counter(bundle, backend), references)
    assert record["passed"] and max(next(iter(record["images"].values()))["differences"].values()) > 1e-4


def test_fp16_graphs_keep_norms_and_peaks_in_fp32(bundle):
    input_dtypes = {}
    for node in (node for path in bundle.glob("*.fp16.onnx") for node in ir.load(path).graph):
        input_dtypes.setdefault(node.op_type, []).extend(value.dtype for value in node.inputs[:1])
    assert set(input_dtypes["LayerNormalization"] + input_dtypes["LocalMaxNMS"]) == {FP32}
    assert np.mean([dtype == FP16 for dtype in input_dtypes["MatMul"] + input_dtypes["Gemm"]]) > 0.9
