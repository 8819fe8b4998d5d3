"""Tracing a stage, and writing it as ONNX files.

No graph may contain NonZero, NonMaxSuppression, RoiAlign or TopK, which TensorRT-RTX refuses or limits.
"""

from __future__ import annotations

import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import onnx.parser
import onnx_ir
import torch
from onnx_ir.passes.common import InlinePass
from onnxscript import opset20 as op
from onnxscript.optimizer import fold_constants, remove_unused_nodes

from tallyrt.core.input_shapes import DynamicAxis, get_input_specs, resolve_shape
from tallyrt.core.settings import FP32_STAGES
from tallyrt_export.ops import gaussian_conv, local_max_nms
from tallyrt_export.stages import Model, Stage, StageModule, get_stages
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.hiera import Hiera

from .fp16 import convert_to_fp16

_MAX_EMBEDDED_WEIGHT_BYTES = 1 << 28  # protobuf stops at 2 GB, and a file of weights is mapped, not copied
# Folded when they read only constants, so that each matrix product's weights are one constant.
_FOLDED_OPS = ("Concat", "Gemm", "Mul", "Slice", "Transpose")
_CUSTOM_OP_BODIES = {"LocalMaxNMS": local_max_nms.BODY, gaussian_conv.NAME: gaussian_conv.BODY}


def write_graph(model: Model, stage_name: str, output_directory: Path) -> dict[str, str]:
    """Write a stage's ONNX files, and return their names by variant.

    OpenVINO reads no ONNX functions, so a stage with LocalMaxNMS gets a second file with the node's body inlined.
    `gaussian_lowering` does the same job for GaussianConv. GPUs take the files with the custom nodes, in fp16 or fp32.
    """
    if isinstance(model, GauNet):
        model = gaussian_conv.replace_gaussian_layers(model)
    translations = {torch.ops.aten.scaled_dot_product_attention.default: _translate_attention}
    graph = _trace_stage(model, get_stages(model)[stage_name], translations)
    fold_constants(graph, output_size_limit=sys.maxsize, should_fold=lambda node: node.op_type in _FOLDED_OPS)
    _move_shape_nodes_after_casts(graph.graph)
    remove_unused_nodes(graph)
    _clear_node_metadata(graph)
    custom_ops = _add_custom_op_bodies(graph)
    files = {"fp32": f"{stage_name}.fp32.onnx"}
    save_graph(graph, output_directory / files["fp32"])
    if "LocalMaxNMS" in custom_ops:
        files["fp32-inlined"] = f"{stage_name}.inlined.fp32.onnx"
        save_graph(InlinePass()(graph.clone()).model, output_directory / files["fp32-inlined"])
    if stage_name not in FP32_STAGES:
        files["fp16"] = f"{stage_name}.fp16.onnx"
        convert_to_fp16(graph)
        save_graph(graph, output_directory / files["fp16"])
    return files


def write_baseline_graph(model: Model, stage_name: str, output_directory: Path) -> dict[str, str]:
    """Write a stage as PyTorch's exporter gives it, with no rewrites, and return its file's name by variant."""
    graph = _trace_stage(model, get_stages(model)[stage_name], translations={})
    _clear_node_metadata(graph)
    _add_custom_op_bodies(graph)
    save_graph(graph, output_directory / f"{stage_name}.onnx")
    return {"fp32": f"{stage_name}.onnx"}


def _move_shape_nodes_after_casts(graph: onnx_ir.Graph) -> None:
    """Make each Shape of a uint8 input read the input's Cast instead, since TensorRT's Shape takes no uint8."""
    for value in (value for value in graph.inputs if value.dtype == onnx_ir.DataType.UINT8):
        consumers = value.consumers()
        (cast,) = (node for node in consumers if node.op_type == "Cast")
        graph.remove(cast)
        graph.insert_before(graph[0], cast)
        for node in (node for node in consumers if node.op_type == "Shape"):
            node.replace_input_with(0, cast.outputs[0])


def _clear_node_metadata(model: onnx_ir.Model) -> None:
    """Remove the stack traces, which hold the exporting machine's paths."""
    for node in model.graph:
        node.metadata_props.clear()


def _add_custom_op_bodies(model: onnx_ir.Model) -> set[str]:
    """Add an ONNX function for each custom operator in `model`, and return those operators' names."""
    custom_ops = {node.op_type for node in model.graph if node.domain == local_max_nms.DOMAIN}
    for op_type in sorted(custom_ops):
        function = onnx_ir.serde.deserialize_function(onnx.parser.parse_function(_CUSTOM_OP_BODIES[op_type]))
        model.functions[function.identifier()] = function
    return custom_ops


def save_graph(model: onnx_ir.Model, path: Path) -> None:
    """Write `model` to `path`. Large weights go to a second file, whose name ends in `.data`."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    weight_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    onnx_ir.save(model, path, external_data=f"{path.name}.data" if weight_bytes > _MAX_EMBEDDED_WEIGHT_BYTES else None)


def _translate_attention(query: Any, key: Any, value: Any, attn_mask: Any = None, scale: float | None = None) -> Any:
    """Emit the pattern that back ends fuse. The exporter's own reshapes and scales the keys outside the kernel."""
    scores: Any = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    if scale != 1:
        factor: Any = op.Constant(value_float=scale or query.shape[-1] ** -0.5)
        scores = op.Mul(scores, factor)
    return op.MatMul(op.Softmax(scores if attn_mask is None else op.Add(scores, attn_mask), axis=-1), value)


def _trace_stage(model: Model, stage: Stage, translations: dict[Any, Any]) -> onnx_ir.Model:
    if not isinstance(model, GauNet) and isinstance(model.backbone, Hiera):
        model.backbone.get_position_table()  # cached now, so that the graph holds it as a constant
    specs = [get_input_specs(model.config.settings)[name] for name in stage.inputs]
    example_inputs = tuple(
        torch.ones(resolve_shape(shape, "opt"), dtype=getattr(torch, dtype)) for dtype, shape in specs
    )
    dynamic_axes = tuple(
        {index: torch.export.Dim.DYNAMIC for index, axis in enumerate(shape) if isinstance(axis, DynamicAxis)} or None
        for _, shape in specs
    )
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they concern the exporter's internals
        program = torch.onnx.export(
            StageModule(model, stage).eval(),
            example_inputs,
            input_names=stage.inputs,
            dynamic_shapes=(dynamic_axes,),
            opset_version=local_max_nms.OPSET,
            custom_translation_table=translations,
            dynamo=True,
            verbose=False,
        )
    assert program is not None and program.exported_program is not None
    graph = program.model.graph
    for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
        value.name = f"_{value.name}"  # the exporter names values after operators, such as "embedding"
    for value, name in zip(graph.outputs, program.exported_program.call_spec.out_spec.context, strict=True):
        value.name = name
    return program.model
