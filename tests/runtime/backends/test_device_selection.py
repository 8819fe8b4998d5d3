"""Selecting a GPU, and the errors and fallbacks without a usable one."""

import numpy as np
import pytest

import tallyrt
from tallyrt.cli import main
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError
from tallyrt.samples import COINS
from tests.support import fake_gpu


def test_load_uses_the_given_device(fake_tensorrt, uncached_bundle):
    assert tallyrt.load(uncached_bundle, device=np.int64(1)).device == 1 and [
        config.device for config in fake_tensorrt.build_configs
    ] == [1, 1]
    assert tallyrt.load(uncached_bundle).device == 0 and tallyrt.load(uncached_bundle, "openvino").device is None


@pytest.mark.parametrize(
    ("backend", "device", "message"),
    [
        ("auto", 2, "device must be 0 to 1, the index of a visible GPU, got 2"),
        ("auto", -1, "device must be the index of a GPU, such as 0, got -1"),
        ("auto", "cuda:0", "got 'cuda:0'"),
        ("auto", True, "got True"),
        ("openvino", 0, "the openvino back end runs on the CPU"),
    ],
)
def test_load_never_moves_an_invalid_device_to_the_cpu(fake_tensorrt, uncached_bundle, backend, device, message):
    with pytest.raises(BackendError, match=message):
        tallyrt.load(uncached_bundle, backend, device=device)


def test_load_names_the_extra_that_a_device_needs(crowd_bundle, monkeypatch):
    monkeypatch.setattr("tallyrt.loading.list_automatic_backends", lambda on_gpu: [] if on_gpu else ["openvino"])
    with pytest.raises(BackendError, match="device=0 needs a GPU back end: install tallyrt's `tensorrt-cu13`"):
        tallyrt.load(crowd_bundle, device=0)


def test_cli_passes_the_device(fake_tensorrt, uncached_bundle, capsys):
    count_arguments = ["count", str(COINS.path), "--model", str(uncached_bundle), "--device", "1"]
    assert main(count_arguments) == 0 and {config.device for config in fake_tensorrt.build_configs} == {1}
    assert main([*count_arguments, "--ray"]) == 1 and "--device cannot go with --ray" in capsys.readouterr().err
    assert (
        main(["doctor", "--model", str(uncached_bundle), "--device", "5"]) == 1 and "got 5" in capsys.readouterr().err
    )


@pytest.mark.parametrize("cause", ["unsupported GPU", "no GPU"])
def test_export_warns_once_and_counts_on_the_cpu_without_a_usable_gpu(
    fake_tensorrt, gpu, uncached_bundle, tmp_path, caplog, capsys, monkeypatch, cause
):
    def refuse_initialization(flags):
        raise fake_gpu.DriverError(fake_gpu.STATUS.CUDA_ERROR_NO_DEVICE)

    if cause == "no GPU":
        gpu.cuInit, expected = refuse_initialization, "the NVIDIA driver finds no GPU"
    else:
        gpu.capability, expected = (7, 0), "No GPU has compute capability 7.0, and tallyrt needs 7.5 (Turing) or later"
    monkeypatch.setattr("tallyrt_export.export.export_bundle", lambda *_: Bundle.open(uncached_bundle))
    assert main(["export", "gaunet-resnet50", "--sample", str(tmp_path)]) == 0
    (warning,) = caplog.messages
    assert expected in warning and "\n" not in warning and not fake_tensorrt.build_configs
    assert "counted" in capsys.readouterr().out and (tmp_path / "crowd-overlay.png").is_file()


@pytest.mark.skipif(fake_gpu.has_driver(), reason="needs a machine with no NVIDIA driver")
def test_load_without_a_driver_fails_for_a_named_backend_and_warns_for_auto(crowd_bundle, cli, tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise SystemExit('imported before the driver was found')")
    named, auto = (
        cli("count", COINS.path, "--model", crowd_bundle, "--backend", backend) for backend in ("tensorrt", "auto")
    )
    assert named.returncode == 1 and named.stderr.startswith("tallyrt: error: the NVIDIA driver is missing")
    assert auto.returncode == 0 and "tensorrt is installed, but will not be used: the NVIDIA driver" in auto.stderr
    with pytest.raises(BackendError, match="finds no GPU"):
        tallyrt.load(crowd_bundle, "torch-cuda")
    with pytest.raises(BackendError, match="`onnxruntime-gpu` extra"):
        tallyrt.load(crowd_bundle, "onnxruntime-cuda")
