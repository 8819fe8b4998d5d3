"""An fp32 graph in mixed precision, for strongly typed TensorRT and ONNX Runtime, by the rules of PyTorch's autocast.

Matrix products run in fp16. Norms, sums and whatever can overflow run in fp32. The rest is in fp16 only if all that it
reads is, so a residual stream stays in fp32. The graph's inputs and outputs keep their types.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

_FP32, _FP16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_MATRIX_PRODUCT_OPS = {"Conv", "ConvTranspose", "Einsum", "GaussianConv", "Gemm", "MatMul"}
_PASS_THROUGH_OPS = {
    *("Add", "AveragePool", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Gelu", "Identity"),
    *("LeakyRelu", "MaxPool", "Mul", "Pad", "Relu", "Reshape", "Resize", "Slice", "Softmax", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
}
_FIRST_INPUT_ONLY_OPS = {"GaussianConv", "Resize"}  # their other inputs are fp32 by definition
_SHAPE_OPS = {"Shape", "Size"}
_MIN_FP16_WEIGHT_COUNT = 512  # a smaller layer costs nothing, and gives final scores, which must not tie


class _Fp16Converter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._constants = set(graph.initializers.values())
        self._cast_values: dict[ir.Value, ir.Value] = {}  # each value's copy in the other precision

    def _should_run_in_fp16(self, node: ir.Node, float_inputs: list[ir.Value]) -> bool:
        constants = [value for value in float_inputs if value in self._constants]
        if len(constants) == len(float_inputs) or not all(map(_fits_in_fp16, constants)):
            return False
        if node.op_type not in _MATRIX_PRODUCT_OPS:
            activations = (value for value in float_inputs if value not in constants)
            return node.op_type in _PASS_THROUGH_OPS and all(value.dtype == _FP16 for value in activations)
        weights = float_inputs[1].const_value if len(float_inputs) > 1 else None
        return weights is None or weights.size >= _MIN_FP16_WEIGHT_COUNT

    def _cast_value(self, value: ir.Value, dtype: ir.DataType, consumer: ir.Node | None) -> ir.Value:
        """Return `value` in `dtype`. A new Cast is inserted before `consumer` or, without one, at the graph's end."""
        if value.dtype == dtype:
            return value
        if value not in self._cast_values:
            name = f"{value.name}_{dtype.short_name()}"
            converted = self._cast_values[value] = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
            if value.const_value is not None:
                converted.const_value = ir.tensor(value.const_value.numpy().astype(dtype.numpy()), name=name)
                self._graph.register_initializer(converted)
            else:
                cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[converted], name=name)
                if consumer is None:
                    self._graph.append(cast)
                else:
                    self._graph.insert_before(consumer, cast)
        return self._cast_values[value]

    def _convert_node(self, node: ir.Node) -> None:
        if all(value is None or value in self._constants for value in node.inputs):
            self._constants.update(node.outputs)
        convertible = node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY_OPS else node.inputs
        float_inputs = {
            index: value
            for index, value in enumerate(convertible)
            if value is not None and value.dtype in (_FP32, _FP16)
        }
        dtype = _FP16 if self._should_run_in_fp16(node, list(float_inputs.values())) else _FP32
        if node.op_type not in _SHAPE_OPS:
            for index, value in float_inputs.items():
                node.replace_input_with(index, self._cast_value(value, dtype, node))
        for output in node.outputs:
            if output.dtype == _FP32:
                output.type = ir.TensorType(dtype)

    def convert_graph(self) -> None:
        """Choose each node's precision, and cast the graph's outputs back to fp32 under their original names."""
        for node in list(self._graph):
            self._convert_node(node)
        for index, output in enumerate(self._graph.outputs):
            if output.dtype == _FP16:
                fp32_output = self._graph.outputs[index] = self._cast_value(output, _FP32, None)
                fp32_output.name, output.name = output.name, fp32_output.name


def _fits_in_fp16(constant: ir.Value) -> bool:
    return constant.const_value is None or np.abs(constant.const_value.numpy()).max(initial=0) <= np.finfo("f2").max


def convert_to_fp16(model: ir.Model) -> None:
    """Convert an fp32 `model` to mixed precision, in place."""
    _Fp16Converter(model.graph).convert_graph()
    RemoveUnusedNodesPass()(model)
