"""Builds TensorRT-RTX engines with the plugins. It can abort, so it is a script.

Its arguments are the C++ library or "python", and ONNX files. Beside each it writes the plan, and the outcome as JSON.
"""

import json
import sys
from pathlib import Path

import tensorrt_rtx as trt

from tallyrt.gpu.tensorrt.library import RTX_MODULE, load_tensorrt

logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
if sys.argv[1] != "python":
    assert builder.get_plugin_registry().load_library(sys.argv[1])
load_tensorrt(RTX_MODULE).register_plugins()  # it leaves the C++ ones in place
for path in sys.argv[2:]:
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, outcome = trt.OnnxParser(network, logger), None
    if parser.parse_from_file(path):
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        graph_input = network.get_input(0)
        ranges = [
            (1, 2, 3) if axis < len(graph_input.shape) - 2 else (8, 17, 40) for axis in range(len(graph_input.shape))
        ]
        sides = [
            side_range if side < 0 else (side,) * 3 for side, side_range in zip(graph_input.shape, ranges, strict=True)
        ]
        profile.set_shape(graph_input.name, *zip(*sides, strict=True))
        config.add_optimization_profile(profile)
        if (plan := builder.build_serialized_network(network, config)) is not None:
            Path(path).with_suffix(".plan").write_bytes(plan)
            outputs = map(network.get_output, range(network.num_outputs))
            outcome = {
                "plugins": sum(layer.type == trt.LayerType.PLUGIN_V3 for layer in network),
                "outputs": [[output.dtype.name, list(output.shape)] for output in outputs],
            }
    Path(path).with_suffix(".json").write_text(json.dumps(outcome))
