"""The I/O binding of the onnxruntime-cuda back end, with the CPU execution provider as a substitute."""

import numpy as np
import pytest

import tallyrt
from tallyrt.backends import onnxruntime_cuda
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError
from tallyrt.loading import create_counter
from tallyrt.samples import render_crowd_scene

SCENE = render_crowd_scene((150, 120), 20)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntime_cuda_binds_tensors_and_rejects_a_cpu_fallback(gpu, crowd_bundle, monkeypatch):
    bundle, backend_type = Bundle.open(crowd_bundle), onnxruntime_cuda.OnnxRuntimeCudaBackend
    onnxruntime = onnxruntime_cuda.import_onnxruntime()
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [backend_type.provider, "CPUExecutionProvider"])
    with pytest.raises(BackendError, match="cannot use the GPU"):
        backend_type(bundle, "fp32", None)
    monkeypatch.setattr(backend_type, "provider", "CPUExecutionProvider")
    monkeypatch.setattr(backend_type, "device_type", "cpu")
    pixels = SCENE[:, ::-1]  # not contiguous
    actual = create_counter(bundle, backend_type(bundle, "fp32", None)).count(pixels)
    expected = tallyrt.load(crowd_bundle, "openvino", precision="fp32").count(pixels)
    assert len(expected.points) > 10
    np.testing.assert_allclose(actual.density, expected.density, atol=1e-4)
    np.testing.assert_allclose(actual.points, expected.points, atol=0.01)
