"""The C++ plugins and the C++ example, compiled against the headers under $TENSORRT_ROOT. None of it needs a GPU."""

import ctypes
import os
import re
import subprocess
from ctypes import c_char_p, c_int32, c_void_p
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tallyrt.gpu.kernel_sources import get_plugin_source_directory
from tallyrt.gpu.kernels import NCHW, NHWC, NHWC8
from tallyrt_export.gpu_check.toolkit import build_library, can_build_libraries, find_toolkit_program
from tests.support.cpu_kernels import (
    SUPPORT_DIRECTORY,
    build_cpu_kernels,
    convert_layout,
    find_naive_peaks,
    run_command,
)
from tests.support.plugin_graphs import GAUSSIAN_FIELDS, INVALID_FIELDS, build_plugin_engines, create_gaussian_conv_case

pytestmark = pytest.mark.skipif(
    not (can_build_libraries() and os.environ.get("TENSORRT_ROOT")),
    reason="it needs nvcc, CMake, and TensorRT's headers in $TENSORRT_ROOT",
)

# The values of TensorRT's DataType, TensorFormat and PluginFieldType.
DATA_TYPES = {"float32": 0, "float16": 1, "int32": 3}
FORMATS = {NCHW: 0, NHWC8: 2, NHWC: 8}
FIELD_TYPES = {"float32": 1, "int32": 5, "int64": 10}


class Field(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXXFLAGS", "-Werror")
        return build_library("tallyrt_plugins", 90, tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """The plugins over the kernels' CPU build."""
    files = [SUPPORT_DIRECTORY / "plugin_probe.cpp", *(get_plugin_source_directory() / "plugins").glob("*.cpp")]
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    dry_run = run_command(find_toolkit_program("nvcc"), "--dryrun", "-c", "empty.cu")
    headers = Path(os.environ["TENSORRT_ROOT"], "include"), re.search(r'INCLUDES="-I(.*?)"', dry_run)[1]
    probe = ctypes.CDLL(
        str(build_cpu_kernels(path, ["-fPIC", "-shared"], *(f"-isystem{directory}" for directory in headers), *files))
    )
    probe.reload_plugin.restype, probe.run_plugin.argtypes = c_void_p, [c_void_p] * 4
    return probe


def reload_plugin(probe, name, fields, dtype=None):
    arrays = {key: np.array(value, dtype) for key, value in fields.items() if value is not None}
    plugin_fields = [
        Field(key.encode(), array.ctypes.data, FIELD_TYPES[array.dtype.name], array.size)
        for key, array in arrays.items()
    ]
    return probe.reload_plugin(name.encode(), (Field * len(plugin_fields))(*plugin_fields), len(plugin_fields))


def run_plugin(probe, plugin, inputs, outputs, layout=NCHW):
    rows = np.int64(
        [[DATA_TYPES[array.dtype.name], 0, array.ndim, *array.shape, *[0] * (4 - array.ndim)] for array in inputs]
    )
    rows[0, 1] = FORMATS[layout]
    arrays = [np.ascontiguousarray(convert_layout(inputs[0], layout, np.nan)), *inputs[1:], *outputs]
    buffers, workspace = np.uint64([array.ctypes.data for array in arrays]), np.empty(4096, np.int32)
    assert plugin
    return probe.run_plugin(plugin, rows.ctypes.data, buffers.ctypes.data, workspace.ctypes.data)


def test_library_compiles_without_warnings_or_nvidia_dependencies(library):
    symbols = [line.split()[-1] for line in run_command("nm", "-D", "--defined-only", library).splitlines()]
    assert symbols == ["getCreators", "setLoggerFinder"]
    assert not any(name in run_command("readelf", "-d", library) for name in ("libnvinfer", "libcuda"))


@pytest.mark.parametrize("field_type", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("dtype", "layout"), [(np.float32, NCHW), (np.float32, NHWC), (np.float16, NCHW), (np.float16, NHWC8)]
)
def test_gaussian_conv_survives_serialization_and_matches_numpy(probe, field_type, dtype, layout):
    inputs, expected = create_gaussian_conv_case(dtype, layout)
    actual = np.full(expected.shape, 99, dtype)
    assert (
        run_plugin(probe, reload_plugin(probe, "GaussianConv", GAUSSIAN_FIELDS, field_type), inputs, [actual], layout)
        == 0
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_local_max_nms_survives_serialization_and_matches_numpy(probe, dtype):
    maps = np.random.default_rng(0).random((2, 1, 9, 14)).astype(dtype)
    peaks, counts = np.full((2, 5), -1, np.int32), np.full(2, -1, np.int32)
    plugin = reload_plugin(probe, "LocalMaxNMS", {"capacity": 5})
    assert run_plugin(probe, plugin, [maps, np.float32([0.875]), np.int32([1])], [peaks, counts]) == 0
    expected = [find_naive_peaks(scores, 0.875).tolist() for scores in maps[:, 0]]
    assert peaks.tolist() == [indices[1:6] for indices in expected] and counts.tolist() == list(map(len, expected))


@pytest.mark.parametrize(("name", "fields", "message"), INVALID_FIELDS)
def test_creator_rejects_invalid_fields(probe, capfd, name, fields, message):
    assert reload_plugin(probe, name, fields) is None
    assert re.search(message, capfd.readouterr().err)


def test_gaussian_conv_rejects_inputs_that_disagree_with_its_fields(probe, capfd):
    inputs = [np.zeros(shape, np.float32) for shape in ((1, 3, 6, 7), (3, 3), (2, 4, 2))]
    assert run_plugin(probe, reload_plugin(probe, "GaussianConv", GAUSSIAN_FIELDS), inputs, [np.zeros(999)]) != 0
    assert "offsets [channels, K, 2]" in capfd.readouterr().err


def test_cpp_and_python_plugins_give_the_same_engines(library, tmp_path):
    """TensorRT's serialization of dynamic shapes varies between identical builds, so a mismatch is retried."""
    cpp_builds, python_builds = [], []
    for attempt in range(6):
        cpp_builds.append(build_plugin_engines(tmp_path / f"cpp-{attempt}", library))
        python_builds.append(build_plugin_engines(tmp_path / f"python-{attempt}", "python"))
        plans_by_case = zip(zip(*cpp_builds, strict=True), zip(*python_builds, strict=True), strict=True)
        has_equal_plan = [not set(cpp_plans).isdisjoint(python_plans) for cpp_plans, python_plans in plans_by_case]
        if all(has_equal_plan):
            break
    assert all(has_equal_plan), has_equal_plan


def test_cpp_example_compiles_without_warnings_and_checks_its_arguments(library, tmp_path):
    """It links to TensorRT-RTX's library, which has the same entry point. Counting needs a GPU."""
    libraries = Path(pytest.importorskip("tensorrt_rtx_libs").__file__).parent
    options = [f"-DTENSORRT_LIBRARY={next(libraries.glob('libtensorrt_rtx.so.*'))}", "-DCMAKE_CXX_FLAGS=-Werror"]
    run_command("cmake", "-S", get_plugin_source_directory().parent / "examples" / "cpp", "-B", tmp_path, *options)
    run_command("cmake", "--build", tmp_path)
    Image.new("RGB", (5, 3), (10, 32, 35)).save(image := tmp_path / "image.ppm")
    (truncated := tmp_path / "truncated.ppm").write_bytes(image.read_bytes()[:-1])
    for arguments, message in (
        ([], "usage: count_crowd"),
        ([library, "absent.plan", library], "is not a readable 8-bit binary PPM file"),
        ([library, "absent.plan", truncated], "fewer pixels than its header states"),
        ([library, "absent.plan", image], "cannot read absent.plan"),
    ):
        process = subprocess.run([tmp_path / "count_crowd", *arguments], capture_output=True, text=True)
        assert process.returncode == 1 and message in process.stderr
