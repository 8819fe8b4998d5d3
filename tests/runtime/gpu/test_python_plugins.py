"""The Python plugins on TensorRT-RTX's real classes, over the kernels' CPU build. None of it needs a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from tallyrt.errors import BackendError
from tallyrt.gpu.kernels import NCHW, NHWC, NHWC8
from tallyrt.gpu.tensorrt import plugin_operators
from tallyrt.gpu.tensorrt.plugins import define_plugin_creators
from tests.support.cpu_kernels import convert_layout, find_naive_peaks
from tests.support.plugin_graphs import GAUSSIAN_FIELDS, INVALID_FIELDS, build_plugin_engines, create_gaussian_conv_case

trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is for x86-64 Linux only")
FORMATS = {NCHW: trt.TensorFormat.LINEAR, NHWC: trt.TensorFormat.HWC, NHWC8: trt.TensorFormat.HWC8}


@pytest.fixture
def run_plugin(cpu_kernels, monkeypatch):
    monkeypatch.setattr(plugin_operators, "get_current_device", lambda: None)
    monkeypatch.setattr(plugin_operators, "load_kernel_module", lambda device: cpu_kernels)

    def run(plugin, inputs, outputs, layout=NCHW):
        descriptors = [describe_tensor(array.dtype, array.shape) for array in inputs]
        descriptors[0].format = FORMATS[layout]
        ranges = [SimpleNamespace(desc=descriptor, max=descriptor.dims) for descriptor in descriptors]
        workspace = np.empty(plugin.get_workspace_size(ranges, []), np.uint8)
        inputs = [np.ascontiguousarray(convert_layout(inputs[0], layout, np.nan)), *inputs[1:]]
        plugin.on_shape_change(descriptors, [])
        addresses = ([array.ctypes.data for array in arrays] for arrays in (inputs, outputs))
        plugin.enqueue(descriptors, [], *addresses, workspace.ctypes.data, 0)

    return run


def describe_tensor(dtype, shape=(), layout=NCHW):
    return SimpleNamespace(type=getattr(trt, np.dtype(dtype).name), dims=trt.Dims(shape), format=FORMATS[layout])


def reload_plugin(name, fields, dtype=None, log_error=print):
    """Return a context's copy of the plugin that is made from the fields which a first one serialized."""
    (creator,) = (creator for creator in define_plugin_creators(trt, log_error) if creator.name == name)
    arrays = {key: np.array(value, dtype, ndmin=1) for key, value in fields.items() if value is not None}
    plugin_fields = [
        trt.PluginField(key, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
        for key, array in arrays.items()
    ]
    built = creator.create_plugin(name, trt.PluginFieldCollection(plugin_fields), trt.TensorRTPhase.BUILD).clone()
    loaded = creator.create_plugin(name, built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)
    return loaded.attach_to_context(None)


@pytest.mark.parametrize("field_type", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("dtype", "layout"), [(np.float32, NCHW), (np.float32, NHWC), (np.float16, NCHW), (np.float16, NHWC8)]
)
def test_gaussian_conv_survives_serialization_and_matches_numpy(run_plugin, field_type, dtype, layout):
    inputs, expected = create_gaussian_conv_case(dtype, layout)
    actual = np.full(expected.shape, 99, dtype)
    run_plugin(reload_plugin("GaussianConv", GAUSSIAN_FIELDS, field_type), inputs, [actual], layout)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_local_max_nms_survives_serialization_and_matches_numpy(run_plugin, dtype):
    maps = np.random.default_rng(0).random((2, 1, 9, 14)).astype(dtype)
    peaks, counts = np.full((2, 5), -1, np.int32), np.full(2, -1, np.int32)
    run_plugin(
        reload_plugin("LocalMaxNMS", {"capacity": 5}), [maps, np.float32([0.875]), np.int32([1])], [peaks, counts]
    )
    expected = [find_naive_peaks(scores, 0.875).tolist() for scores in maps[:, 0]]
    assert peaks.tolist() == [indices[1:6] for indices in expected] and counts.tolist() == list(map(len, expected))


@pytest.mark.parametrize(("name", "fields", "message"), INVALID_FIELDS)
def test_creator_refuses_invalid_fields_and_logs_why(name, fields, message):
    log = []
    with pytest.raises(BackendError, match=message) as caught:
        reload_plugin(name, fields, log_error=log.append)
    assert log == [f"tallyrt::{name}: {caught.value}"]


def test_gaussian_conv_refuses_inputs_that_disagree_with_its_fields(run_plugin):
    inputs = [np.zeros(shape, np.float32) for shape in ((1, 3, 6, 7), (3, 3), (2, 4, 2))]
    with pytest.raises(BackendError, match=r"offsets \[channels, K, 2\]"):
        run_plugin(reload_plugin("GaussianConv", GAUSSIAN_FIELDS), inputs, [np.zeros(999)])


def test_gaussian_conv_offers_only_the_formats_that_the_kernel_has():
    plugin = reload_plugin("GaussianConv", GAUSSIAN_FIELDS)
    candidates = [(dtype, layout) for dtype in ("float32", "float16", "int32") for layout in FORMATS]

    def list_supported(*preceding):
        def is_supported(candidate):
            tensors = [
                SimpleNamespace(desc=describe_tensor(dtype, (), layout)) for dtype, layout in (*preceding, candidate)
            ]
            return plugin.supports_format_combination(len(preceding), tensors, 3)

        return list(filter(is_supported, candidates))

    constant = ("float32", NCHW)
    assert list_supported() == [constant, ("float32", NHWC), ("float16", NCHW), ("float16", NHWC8)]
    for input_format in list_supported():
        assert list_supported(input_format) == list_supported(input_format, constant) == [constant]
        assert list_supported(input_format, constant, constant) == [input_format]


def test_tensorrt_rtx_builds_each_plugin_and_stores_its_fields(tmp_path):
    plans = build_plugin_engines(tmp_path / "engines", "python")
    assert np.int64(GAUSSIAN_FIELDS["pads"]).tobytes() in plans[0] and b"capacity" in plans[2]
