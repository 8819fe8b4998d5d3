"""Finding the layers and activations of a graph that can run in int8."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

_MIN_INPUT_CHANNELS, _MIN_OUTPUT_CHANNELS = 64, 32  # a narrower layer gains nothing


def get_constant_input(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return the input of `node` at `index`, or None if it is absent or not a constant."""
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_weights(node: ir.Node) -> NDArray[Any]:
    """Return the constant weights of a Conv or MatMul as [outputs, inputs, taps]."""
    weights = get_constant_input(node, 1)
    assert weights is not None
    return weights.reshape(*weights.shape[:2], -1) if node.op_type == "Conv" else weights.T[..., None]


def find_quantizable_layers(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """Return the wide Conv and MatMul nodes with constant weights, by their input.

    A depthwise convolution has one input channel in each group, and so is not among them.
    """
    layers = defaultdict(list)
    for node in graph:
        if node.op_type in ("Conv", "MatMul") and (value := node.inputs[0]) and get_constant_input(node, 1) is not None:
            out_channels, in_channels = get_weights(node).shape[:2]
            if in_channels >= _MIN_INPUT_CHANNELS and out_channels >= _MIN_OUTPUT_CHANNELS:
                layers[value].append(node)
    return dict(layers)


def find_gaussian_readings(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """Return the depthwise convolutions of each factored Gaussian layer, by the blurred map that they read."""
    consumers = defaultdict(list)
    for node in graph:
        if node.op_type == "Conv" and node.attributes.get_int("group", 1) > 1 and (value := node.inputs[0]):
            consumers[value].append(node)
    return {value: nodes for value, nodes in consumers.items() if len(nodes) > 1}


def find_projection_shortcuts(graph: ir.Graph) -> list[ir.Value]:
    """Return a ResNet's projection shortcuts. Their Add is fused into the other convolution only if they are 8-bit."""

    def is_conv_output(value: ir.Value | None) -> bool:
        return value is not None and (producer := value.producer()) is not None and producer.op_type == "Conv"

    additions = (node for node in graph if node.op_type == "Add" and all(map(is_conv_output, node.inputs)))
    return [shortcut for node in additions if (shortcut := node.inputs[1])]


def find_quantizable_activations(graph: ir.Graph) -> dict[str, int]:
    """Return the channel axis of each activation that may be quantized, by its name."""
    layer_inputs = {
        str(value.name): 1 if layers[0].op_type == "Conv" else -1
        for value, layers in find_quantizable_layers(graph).items()
    }
    feature_maps = (*find_projection_shortcuts(graph), *find_gaussian_readings(graph))
    return layer_inputs | {str(value.name): 1 for value in feature_maps}
