"""The GPU check's comparison of back ends with eager PyTorch, on the fake driver and on the CPU."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tallyrt.core.bundle import Bundle
from tallyrt.loading import create_counter
from tallyrt.samples import render_crowd_scene
from tallyrt_export.backends.torch_compiled import TorchCompileBackend
from tallyrt_export.backends.torch_eager import create_reference_counter
from tallyrt_export.gpu_check import models, variants, workloads

SCENE = render_crowd_scene((150, 120), 20)


def test_gpu_check_starts_without_the_export_dependencies():
    absent = ["huggingface_hub", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "openvino", "scipy", "filelock"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import tallyrt_export.gpu_check.__main__ as check\n"
    )
    code += "sys.exit(check.main())"
    process = subprocess.run([sys.executable, "-c", code, "report.json", "none"], capture_output=True, text=True)
    assert "unknown part 'none'" in process.stderr


@pytest.mark.parametrize("name", ["geco-tiny", "gaunet-resnet50"])
def test_compiled_stages_in_fp16_are_within_the_gpu_check_tolerance(name, tmp_path):
    model, model_copy = workloads.load_model(name), workloads.load_model(name)
    bundle, workload = workloads.create_bundle(model, tmp_path), workloads.create_workload(model)
    workload = replace(workload, pixels=workload.pixels[:128, :128])
    if workload.boxes is not None:
        workload = replace(workload, exemplars=np.array([[9.0, 9, 49, 49]]), boxes=np.array([[9.0, 9, 40, 40]] * 3))
    with torch._dynamo.error_on_graph_break(True):  # a break would mean a wait for the device, and no CUDA graph
        compiled = create_counter(bundle, TorchCompileBackend(model_copy, "fp16", kernels=False, compiler="eager"))
        actual = workloads.collect_tensors(compiled, workload)
    expected = workloads.collect_tensors(create_reference_counter(bundle, model), workload)
    assert all(1e-5 < error < 0.05 for error in workloads.compute_tensor_errors(actual, expected).values())
    mirrored = {key: tensor[..., ::-1] for key, tensor in actual.items()}
    assert min(workloads.compute_tensor_errors(mirrored, expected).values()) > 0.2


def test_gpu_check_passes_a_correct_engine_and_fails_a_wrong_one(fake_tensorrt, gpu, uncached_bundle, monkeypatch):
    monkeypatch.setenv("TALLYRT_PLUGINS", "1")  # so that it is restored
    monkeypatch.delenv("TENSORRT_ROOT", raising=False)
    monkeypatch.setattr(variants, "select_torch_device", lambda index: torch.device("cpu"))
    monkeypatch.setattr(models, "create_workload", lambda model: workloads.Workload(SCENE))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    eager, *engine_variants = variants.list_variants(["tensorrt", "onnxruntime-cuda"])
    assert [variant.plugins for variant in engine_variants] == [None, "Python", "Python"]
    expected = models.VariantRunner("gaunet-resnet50", eager, None, None).compute_outputs()
    runner = models.VariantRunner("gaunet-resnet50", engine_variants[-1], Bundle.open(uncached_bundle), None)
    report = runner.check_outputs(runner.compute_outputs(), expected)
    assert report["failures"] == [] and report["plugin_layers"] == 14 and report["density_error"] < 1e-3
    latency = runner.measure_latency()
    assert latency["cuda_graphs"] == gpu.calls.count("cuGraphInstantiate") - gpu.calls.count("cuGraphExecDestroy") >= 2
    percentiles = latency["ms"]["density"]
    assert set(percentiles) == {"density", "peaks", "total"}
    assert percentiles["peaks"]["p50"] < percentiles["density"]["p50"] < percentiles["total"]["p50"]
    assert runner.check_threads(expected.result.count)

    fake_tensorrt.corrupt_outputs = lambda graph, outputs: {
        name: output * 1.1 if output.dtype.kind == "f" else output for name, output in outputs.items()
    }
    failures = " ".join(runner.check_outputs(runner.compute_outputs(), expected)["failures"])
    assert all(part in failures for part in ("rates has error", "the count is", "count on a crowd"))
    assert not runner.check_threads(expected.result.count)
