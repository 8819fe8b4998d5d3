"""Selecting a CPU back end, the back ends' agreement, and their isolation from torch and the network."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tallyrt
from tallyrt.backends import openvino as openvino_backend
from tallyrt.backends.registry import open_backend
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError
from tallyrt.samples import COINS


def run_python(code, *arguments, **environment):
    base_environment = {
        name: value for name, value in os.environ.items() if name not in ("CI", "ORT_DISABLE_TELEMETRY")
    }
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=base_environment | environment
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize("name", ["onnxruntime", "torch"])
def test_backend_matches_openvino(bundle, counter, coins, name):
    other = tallyrt.load(bundle, name)
    assert other.backend == name
    for boxes in (COINS.exemplars, None):
        expected, actual = (candidate.count(coins, boxes, masks=True) for candidate in (counter, other))
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-3)
        assert np.abs(actual.xyxy[:, None] - expected.xyxy).max(axis=2).min(axis=1).max() < 1.5


@pytest.mark.parametrize(
    ("name", "precision", "message"),
    [
        ("tpu", "auto", "unknown back end 'tpu'; choose from: auto, tensorrt"),
        ("tensorrt", "auto", "not installed.*`tensorrt-cu13`"),
        ("auto", "fp16", "no installed back end supports precision fp16"),
        ("onnxruntime", "bf16", "fp32 only"),
        ("openvino", "bf16", "no bf16 instructions"),
        ("auto", "bf16", "no back end can run"),
        ("auto", "fp8", "unknown precision"),
    ],
)
def test_load_rejects_unavailable_backend_or_precision(bundle, monkeypatch, name, precision, message):
    monkeypatch.setattr(openvino_backend, "cpu_has_bf16", lambda: False)
    with pytest.raises(BackendError, match=message):
        tallyrt.load(bundle, name, precision=precision)


def test_load_names_the_extra_of_a_missing_backend(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(BackendError, match="`onnxruntime` extra"):
        tallyrt.load(bundle, "onnxruntime")


@pytest.mark.parametrize(("passed", "expected_precision"), [(True, "bf16"), (False, "fp32")])
def test_openvino_selects_bf16_only_if_the_export_verified_it(bundle, monkeypatch, passed, expected_precision):
    monkeypatch.setattr(openvino_backend, "cpu_has_bf16", lambda: True)
    record = {"backend": "openvino", "precision": "bf16", "passed": passed}
    empty_bundle = replace(Bundle.open(bundle), stages={}, verification=[record])
    assert open_backend(empty_bundle, "openvino", "auto", None).precision == expected_precision


def test_count_raises_on_non_finite_output(counter, coins, coin_prompt):
    overflowing = replace(coin_prompt, prototypes=np.full_like(coin_prompt.prototypes, np.inf))
    with pytest.raises(BackendError, match="non-finite"):
        counter.count(coins, prompt=overflowing)


@pytest.mark.parametrize("name", ["openvino", "onnxruntime"])
def test_backend_runs_without_torch_or_telemetry(bundle, tmp_path, name):
    """Both libraries' telemetry keeps an identifier under the home directory, so an empty home shows that it is off."""
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "onnx", "scipy", "safetensors", "huggingface_hub"]))
        connections = []
        sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.")) and connections.append(event))
        import tallyrt
        result = tallyrt.load(sys.argv[1], sys.argv[3]).count(sys.argv[2], [(305, 16, 365, 72)], masks=True)
        print(result.count > 20, connections, [name for name in sys.modules if "telemetry" in name or ".ovc" in name])
    """
    assert run_python(code, bundle, COINS.path, name, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)) == "True [] []"
    assert list(tmp_path.iterdir()) == []


def test_import_openvino_loads_the_converter_on_demand():
    code = """if True:
        import sys, types
        from tallyrt.backends.cpu_features import import_openvino
        openvino = import_openvino()
        assert "openvino.tools.ovc" not in sys.modules
        sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="loaded")  # the real one would report
        print(openvino.convert_model)
    """
    assert run_python(code) == "loaded"


@pytest.mark.skipif(sys.platform != "linux", reason="resident memory is allocator-specific")
def test_gaunet_memory_is_bounded_over_many_image_sizes(crowd_bundle):
    program = """
import itertools, sys, numpy, psutil, tallyrt
counter, pixels = tallyrt.load(sys.argv[1], "openvino", threads=1), numpy.zeros((256, 256, 3), numpy.uint8)
for sides in ((256, 224), range(32, 257, 32)):
    for height, width in itertools.product(sides, repeat=2):
        counter.count(pixels[:height, :width])
    print(psutil.Process().memory_info().rss / 1e6)
"""
    before, after = map(float, subprocess.check_output([sys.executable, "-c", program, crowd_bundle]).split())
    assert after - before < 120  # about 65 MB, against 180 MB with the default capacity of the kernel cache
