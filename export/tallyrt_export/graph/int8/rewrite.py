"""Inserting QuantizeLinear and DequantizeLinear nodes where OpenVINO fuses them into the preceding layer.

Attention, norms, the Gaussian layers' blurs and a transformer's residual stream stay in floating point.
NNCF 3.5 is not used: its placement made GeCo's encoder slower than bf16, and GauNet count 9.5% low.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .calibration import ChannelStatistics
from .grids import HEADROOM, QuantizationParameters, quantize_weights, select_quantization_parameters
from .layers import (
    find_gaussian_readings,
    find_projection_shortcuts,
    find_quantizable_layers,
    get_constant_input,
    get_weights,
)

_MAX_RELATIVE_NOISE = 0.08  # a layer that would be noisier stays in floating point
_IDENTITY_QUANTIZATION = (np.float32(1), np.uint8(0))  # scale and zero point


class _GraphEditor:
    """Inserts quantization nodes and their constants into a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._value_count = graph, 0

    def _create_value(self, array: Any = None) -> ir.Value:
        """Return a uniquely named value, which is an initializer if `array` is given."""
        self._value_count += 1
        value = ir.val(f"int8_{self._value_count}")
        if array is not None:
            value.const_value = ir.tensor(np.asarray(array), name=value.name)
            self._graph.register_initializer(value)
        return value

    def insert_node(self, before: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Insert a node ahead of `before`, and return its output. Arrays among `inputs` become initializers."""
        values = [operand if isinstance(operand, ir.Value) else self._create_value(operand) for operand in inputs]
        output = self._create_value()
        self._graph.insert_before(before, ir.node(op_type, values, attributes, outputs=[output], name=output.name))
        return output

    def quantize_input(self, layer: ir.Node, value: Any, scale: NDArray[Any], zero_point: NDArray[Any]) -> ir.Value:
        """Return `value`, the input of `layer`, as uint8 levels.

        A Gaussian layer's readings, which have equal widths, are quantized before they are concatenated.
        """
        is_conv, producer = layer.op_type == "Conv", value.producer()
        if is_conv and producer and producer.op_type == "Concat" and _concatenates_readings(producer):
            part_count = len(producer.inputs)
            parts = zip(producer.inputs, np.split(scale, part_count), np.split(zero_point, part_count), strict=True)
            return self.insert_node(layer, "Concat", *(self.quantize_input(layer, *part) for part in parts), axis=1)
        shape = (-1, 1, 1) if is_conv else (-1,)
        # The scale is a separate Mul because OpenVINO rejects per-channel scales along a token's last axis.
        value = self.insert_node(layer, "Mul", value, 1 / scale.reshape(shape))
        if zero_point.any():
            value = self.insert_node(layer, "Add", value, zero_point.reshape(shape).astype(np.float32))
        return self.insert_node(layer, "QuantizeLinear", value, *_IDENTITY_QUANTIZATION)

    def replace_reading(self, reading: ir.Node, levels: ir.Value, input_scale: NDArray[Any]) -> None:
        """Make a depthwise convolution read `levels` with int8 taps. Each channel's taps keep their sum."""
        taps = get_weights(reading).reshape(np.shape(get_constant_input(reading, 1)))  # type: ignore[arg-type]
        quantized = np.round(127 * taps / taps.max(axis=(2, 3), keepdims=True))
        scales = input_scale * taps.sum(axis=(1, 2, 3)) / quantized.sum(axis=(1, 2, 3))
        reading.replace_input_with(0, levels)
        weights = self.insert_node(reading, "DequantizeLinear", quantized.astype(np.int8), scales, axis=0)
        reading.replace_input_with(1, weights)

    def replace_layer(
        self, layer: ir.Node, levels: ir.Value, grid: QuantizationParameters, input_mean: NDArray[Any]
    ) -> None:
        """Replace a Conv or MatMul by one that reads `levels`, its input on `grid`, with int8 weights."""
        quantized, scales, bias = quantize_weights(get_weights(layer), grid, input_mean)
        if layer.op_type == "Conv":
            kernel = quantized.reshape(np.shape(get_constant_input(layer, 1)))  # type: ignore[arg-type]
            if (original_bias := get_constant_input(layer, 2)) is not None:
                bias = bias + original_bias
            attributes = {name: attribute.value for name, attribute in layer.attributes.items()}
            weights = self.insert_node(layer, "DequantizeLinear", kernel, scales, axis=0)
            output = self.insert_node(layer, "Conv", levels, weights, bias, **attributes)
        else:
            matrix = np.ascontiguousarray(quantized[..., 0].T)
            weights = self.insert_node(layer, "DequantizeLinear", matrix, scales, axis=1)
            output = self.insert_node(layer, "Add", self.insert_node(layer, "MatMul", levels, weights), bias)
        (original,) = layer.outputs
        ir.convenience.replace_all_uses_with(original, output, replace_graph_outputs=True)
        self._graph.remove(layer, safe=True)
        output.name, output.type, output.shape = original.name, original.type, original.shape


def _concatenates_readings(concat: ir.Node) -> bool:
    """Return whether every input of `concat` comes from a grouped convolution, all with the same group count."""
    producers = [value.producer() if value else None for value in concat.inputs]
    group_counts = {node.attributes.get_int("group", 1) if node and node.op_type == "Conv" else 1 for node in producers}
    return len(group_counts) == 1 and group_counts != {1}


def _quantize_shortcut(editor: _GraphEditor, shortcut: ir.Value, statistics: ChannelStatistics) -> None:
    """Pass a projection shortcut through symmetric int8."""
    scale = (np.maximum(statistics.max, -statistics.min) * HEADROOM / 127 + 1e-6).astype(np.float32)
    zero_point = np.zeros(len(scale), np.int8)
    for consumer, index in list(shortcut.uses()):
        quantized = editor.insert_node(consumer, "QuantizeLinear", shortcut, scale, zero_point, axis=1)
        dequantized = editor.insert_node(consumer, "DequantizeLinear", quantized, scale, zero_point, axis=1)
        consumer.replace_input_with(index, dequantized)


def _quantize_readings(
    editor: _GraphEditor, blurred: ir.Value, readings: list[ir.Node], statistics: ChannelStatistics
) -> None:
    """Quantize the depthwise convolutions that read `blurred`, if it is never negative, as after a ReLU."""
    if statistics.min.min() >= 0:
        scale = (np.maximum(statistics.max, 0.1 * statistics.max.mean()) * HEADROOM / 255).astype(np.float32)
        quantized = editor.quantize_input(readings[0], blurred, scale, np.zeros_like(scale))
        levels = editor.insert_node(readings[0], "DequantizeLinear", quantized, *_IDENTITY_QUANTIZATION)
        for reading in readings:
            editor.replace_reading(reading, levels, scale)


def _quantize_layers(editor: _GraphEditor, layers: list[ir.Node], statistics: dict[str, ChannelStatistics]) -> None:
    """Quantize `layers`, which share their input, unless that would be too noisy or would change their padding."""
    first_layer, value = layers[0], layers[0].inputs[0]
    assert value is not None
    input_statistics = statistics[str(value.name)]
    grid = select_quantization_parameters(np.concatenate([get_weights(layer) for layer in layers]), input_statistics)
    is_padded = any(any(layer.attributes.get_ints("pads", ())) for layer in layers)
    # Padding is level 0, which must mean zero.
    if grid.relative_noise > _MAX_RELATIVE_NOISE or (is_padded and grid.zero_point.any()):
        return
    quantized = editor.quantize_input(first_layer, value, grid.scale, grid.zero_point)
    levels = editor.insert_node(first_layer, "DequantizeLinear", quantized, *_IDENTITY_QUANTIZATION)
    if first_layer.op_type == "Conv":
        for consumer, index in list(value.uses()):
            # An identity shortcut reads the levels too. With one consumer, `value` never exists in floating point.
            if consumer.op_type == "Add":
                dequantized = editor.insert_node(
                    first_layer, "DequantizeLinear", quantized, grid.scale, grid.zero_point, axis=1
                )
                consumer.replace_input_with(index, dequantized)
    for layer in layers:
        editor.replace_layer(layer, levels, grid, input_statistics.mean)


def quantize_model(model: ir.Model, statistics: dict[str, ChannelStatistics]) -> None:
    """Quantize `model` in place. A layer whose input has no entry in `statistics` stays in floating point."""
    editor = _GraphEditor(model.graph)
    layer_groups = [
        layers for value, layers in find_quantizable_layers(model.graph).items() if value.name in statistics
    ]
    for shortcut in find_projection_shortcuts(model.graph):
        _quantize_shortcut(editor, shortcut, statistics[str(shortcut.name)])
    for blurred, readings in find_gaussian_readings(model.graph).items():
        _quantize_readings(editor, blurred, readings, statistics[str(blurred.name)])
    for layers in layer_groups:
        _quantize_layers(editor, layers, statistics)
    RemoveUnusedNodesPass()(model)
