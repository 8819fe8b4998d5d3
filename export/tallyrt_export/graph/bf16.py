"""A graph for bf16, whose biases compensate for the rounding of its weights (bias correction: Nagel et al., 2019).

Inputs that follow a ReLU have a large mean, so rounded weights shift every cell of a density map the same way, and the
count with them: by more than 1% for the shipped model.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import numpy_helper

from tallyrt.backends.cpu_features import import_openvino
from tallyrt.core.bundle import Bundle
from tallyrt.samples import render_crowd_scene

_CALIBRATION_SIZE, _CALIBRATION_PEOPLE = (256, 256), 70  # not a scene that the export is verified on


def _compute_channel_means(model: onnx.ModelProto, value_names: list[str]) -> dict[str, NDArray[Any]]:
    """Return the mean of each channel of the named NCHW values, on the calibration scene."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in value_names)
    core = import_openvino().Core()
    compiled = core.compile_model(
        core.read_model(probe.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    activations = compiled(render_crowd_scene(_CALIBRATION_SIZE, _CALIBRATION_PEOPLE)).values()
    return {name: activation.mean(axis=(0, 2, 3)) for name, activation in zip(value_names, activations, strict=True)}


def write_bf16_variant(bundle: Bundle, stage: str) -> None:
    """Add the "bf16-openvino" file of `stage` to `bundle`. Its weights are stored as fp32, but are exact in bf16."""
    model = onnx.load(bundle.get_graph_path(stage, "fp32-openvino"))
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    input_means = _compute_channel_means(model, list(dict.fromkeys(node.input[0] for node in convolutions)))
    for node in convolutions:
        input_name, weight_name, *bias_names = node.input
        rounded = torch.tensor(constants[weight_name]).bfloat16().float().numpy()
        group_width = rounded.shape[1]
        group_means = input_means[input_name].reshape(-1, group_width)
        rounding_error = (constants[weight_name] - rounded).sum(axis=(2, 3)).reshape(len(group_means), -1, group_width)
        correction = np.einsum("goi,gi->go", rounding_error, group_means).ravel()
        bias = correction + (constants[bias_names[0]] if bias_names else 0)
        new_constants = {f"{node.output[0]}_rounded": rounded, f"{node.output[0]}_shift": bias}
        node.input[1:] = list(new_constants)
        constants |= new_constants
    used_names = {name for node in graph.node for name in node.input}
    del graph.initializer[:], graph.value_info[:]
    graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in constants.items() if name in used_names
    )
    bundle.stages[stage]["bf16-openvino"] = f"{stage}.openvino.bf16.onnx"
    onnx.save(model, bundle.get_graph_path(stage, "bf16-openvino"))
