"""ONNX graphs of one plugin node, and their builds by TensorRT-RTX."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.cpu_kernels import SUPPORT_DIRECTORY, compute_naive_readings, convert_layout

GAUSSIAN_FIELDS = {"channels": 3, "window": [3, 5], "pads": [1, 4, 2, 3], "strides": [2, 1]}
INVALID_FIELDS = [
    ("GaussianConv", {**GAUSSIAN_FIELDS, "pads": None}, "pads must hold 4"),
    ("GaussianConv", {**GAUSSIAN_FIELDS, "window": [3]}, "window must hold 2"),
    ("GaussianConv", {**GAUSSIAN_FIELDS, "strides": np.float32([1, 1])}, "strides must hold 2 int32 or int64"),
    ("GaussianConv", {**GAUSSIAN_FIELDS, "strides": [1, 0]}, "strides (must be )?1 to 16"),
    ("GaussianConv", {**GAUSSIAN_FIELDS, "channels": 2**32 + 3}, "65536"),
    ("LocalMaxNMS", {}, "capacity must hold 1"),
    ("LocalMaxNMS", {"capacity": 0}, "capacity must be"),
]


def create_gaussian_conv_case(dtype, layout):
    """Return seeded inputs for a layer with `GAUSSIAN_FIELDS`, and its expected output in `layout`."""
    rng = np.random.default_rng(0)
    inputs = [rng.random((2, 3, 6, 7)).astype(dtype), *(rng.random(shape, np.float32) for shape in ((3, 3), (3, 4, 2)))]
    expected = convert_layout(
        compute_naive_readings(*inputs, GAUSSIAN_FIELDS["window"], GAUSSIAN_FIELDS["pads"], GAUSSIAN_FIELDS["strides"]),
        layout,
        0,
    )
    return inputs, expected


def declare_tensor(name, dtype, shape):
    """Return an ONNX value info for a NumPy `dtype`."""
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def make_node_graph(name, fields, dtype, shape, constants, outputs):
    """Return a model of the one plugin node `name`, whose inputs are "x" and `constants`."""
    node = onnx.helper.make_node(
        name, ["x", *constants], outputs, domain="tallyrt", plugin_namespace="tallyrt", plugin_version="1", **fields
    )
    graph_input, graph_outputs = (
        declare_tensor("x", dtype, shape),
        [declare_tensor(*output, None) for output in outputs.items()],
    )
    weights = [onnx.numpy_helper.from_array(value, key) for key, value in constants.items()]
    graph = onnx.helper.make_graph([node], name, [graph_input], graph_outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 20), onnx.helper.make_opsetid("tallyrt", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_layer_graph(dtype, shape, blur_side=5):
    """Return a GaussianConv model with a `blur_side` x `blur_side` blur."""
    constants = {"blur": np.ones((blur_side, blur_side), np.float32), "offsets": np.zeros((3, 4, 2), np.float32)}
    return make_node_graph("GaussianConv", GAUSSIAN_FIELDS, dtype, shape, constants, {"readings": dtype})


def make_peaks_graph(dtype, shape):
    """Return a LocalMaxNMS model with a capacity of 7."""
    constants = {"threshold": np.zeros(1, dtype), "skip": np.zeros(1, np.int32)}
    return make_node_graph(
        "LocalMaxNMS", {"capacity": 7}, dtype, shape, constants, {"peaks": np.int32, "count": np.int32}
    )


def build_plugin_engines(directory, plugins):
    """Build each plugin in both types, with static and dynamic shapes, check its outputs, and return the plans.

    `plugins` is the path of the C++ library, or "python".
    """
    libraries = Path(pytest.importorskip("tensorrt_rtx_libs").__file__).parent
    directory.mkdir()
    # Its parser opens this name, which the wheel lacks.
    (directory / "libtensorrt_rtx.so").symlink_to(next(libraries.glob("libtensorrt_rtx.so.*")))
    cases = [(make_layer_graph(np.float32, [1, 3, 12, 15], blur_side=7), None)]
    for dtype, name in ((np.float32, "FLOAT"), (np.float16, "HALF")):
        cases += [
            (make_layer_graph(dtype, [2, 3, 12, 15]), [[name, [2, 12, 5, 14]]]),
            (make_layer_graph(dtype, ["n", 3, "h", "w"]), [[name, [-1, 12, -1, -1]]]),
            (make_peaks_graph(dtype, ["h", "w"]), [["INT32", [7]], ["INT32", [1]]]),
            (make_peaks_graph(dtype, ["n", "h", "w"]), [["INT32", [-1, 7]], ["INT32", [-1]]]),
        ]
    paths = [directory / f"{index}.onnx" for index in range(len(cases))]
    for path, (model, _) in zip(paths, cases, strict=True):
        onnx.save(model, path)
    command = [sys.executable, SUPPORT_DIRECTORY / "build_node.py", plugins, *paths]
    environment = os.environ | {"LD_LIBRARY_PATH": str(directory)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    log = process.stdout + process.stderr
    assert process.returncode == 0, log
    expected = [outputs and {"plugins": 1, "outputs": outputs} for _, outputs in cases]
    assert [json.loads(path.with_suffix(".json").read_text()) for path in paths] == expected, log
    assert "3 x 3 or 5 x 5" in log
    return [path.with_suffix(".plan").read_bytes() for path in paths[1:]]
