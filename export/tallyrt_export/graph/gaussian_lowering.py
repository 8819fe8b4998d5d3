"""GaussianConv as plain convolutions, in the form that each CPU back end runs fastest.

Which that is depends on the channels, the window and the back end's kernels, so every shape of layer is timed.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from tallyrt.backends.registry import list_automatic_backends, open_backend
from tallyrt.core.bundle import Bundle
from tallyrt_export.ops.gaussian_conv import NAME
from tallyrt_export.ops.local_max_nms import OPSET
from tallyrt_training.gaunet.gaussian_conv import compute_bilinear_taps, fold_kernel, translate_gaussians

_TIMED_ELEMENT_COUNT = 600_000  # in the larger of a timed layer's input and output
_TIMED_RUN_COUNT = 4
_MAX_NARROW_CHANNELS = 64  # input channels
_MIN_WIDE_CHANNEL_PRODUCT = 128 * 128  # input channels times output channels
_MAX_FLOP_RATIO = 4  # in a wide layer, relative to the multiply-adds of a plain 3 x 3 convolution


@dataclass(frozen=True)
class GaussianLayer:
    """The constants and attributes of a GaussianConv node, and of the Conv that mixes its readings."""

    input_name: str
    blur: Tensor
    offsets: Tensor
    weight: Tensor
    bias: Tensor
    window: list[int]
    pads: list[int]
    strides: list[int]

    @classmethod
    def from_nodes(cls, node: NodeProto, mixing: NodeProto, constants: dict[str, TensorProto]) -> GaussianLayer:
        """Read a GaussianConv `node` and the 1 x 1 Conv after it. `constants` are the graph's initializers."""
        names = [*node.input[1:], *mixing.input[1:]]
        blur, offsets, weight, *bias = (torch.tensor(numpy_helper.to_array(constants[name])) for name in names)
        attributes: Any = (helper.get_node_attr_value(node, name) for name in ("window", "pads", "strides"))
        weight = weight.reshape(-1, *offsets.shape[:2])
        return cls(node.input[0], blur, offsets, weight, bias[0] if bias else torch.zeros(len(weight)), *attributes)

    @property
    def shape_key(self) -> str:
        """The key of the layer's timings in the manifest. Layers of one shape get the same form."""
        (out_channels, in_channels, kernel_count), (rows, columns) = self.weight.shape, self.window
        return (
            f"{in_channels} to {out_channels} channels, K {kernel_count}, "
            f"window {rows} x {columns}, stride {self.strides[0]}"
        )

    @property
    def bilinear_taps(self) -> Tensor:
        """The weights that sample each offset from the window: [in, K, rows, columns]."""
        return compute_bilinear_taps(self.offsets, self.window)


def find_gaussian_layers(model: onnx.ModelProto) -> dict[str, GaussianLayer]:
    """Return the Gaussian layers in `model`, by the name of each one's output."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    custom_nodes = {node.output[0]: node for node in model.graph.node if node.op_type == NAME}
    return {
        mixing.output[0]: GaussianLayer.from_nodes(custom_nodes[mixing.input[0]], mixing, constants)
        for mixing in model.graph.node
        if custom_nodes.keys() & mixing.input
    }


class _GraphBuilder:
    """Collects nodes and their constants."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, op_type: str, input_names: list[str], *constants: Tensor, **attributes: Any) -> str:
        """Append a node that reads `input_names` and then `constants`, and return its output's name."""
        output_name = f"gaussian_{len(self.nodes)}"
        initializers = [
            numpy_helper.from_array(constant.contiguous().numpy(), f"{output_name}_{index}")
            for index, constant in enumerate(constants)
        ]
        input_names = input_names + [initializer.name for initializer in initializers]
        self.nodes.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        self.constants += initializers
        return output_name

    def add_blur(self, layer: GaussianLayer, input_name: str) -> str:
        """Append the layer's depthwise blur, and return its output's name."""
        channels = len(layer.offsets)
        kernel = layer.blur.expand(channels, 1, -1, -1)
        return self.add_node("Conv", [input_name], kernel, group=channels, pads=layer.pads)

    def add_layer(self, layer: GaussianLayer, form: str, input_name: str, output_name: str) -> None:
        """Append the nodes of `layer` in `form`."""
        _FORM_BUILDERS[form](self, layer, input_name)
        self.nodes[-1].output[0] = output_name


def _add_factored_layer(builder: _GraphBuilder, layer: GaussianLayer, input_name: str) -> None:
    """Append the blur, a depthwise convolution for each of the K offsets, and the 1 x 1 mixing."""
    blurred = builder.add_blur(layer, input_name)
    readings = [
        builder.add_node("Conv", [blurred], taps, group=len(layer.offsets), strides=layer.strides)
        for taps in layer.bilinear_taps.split(1, dim=1)
    ]
    mixing = layer.weight.transpose(1, 2).flatten(1)[..., None, None]
    builder.add_node("Conv", [builder.add_node("Concat", readings, axis=1)], mixing, layer.bias)


def _add_half_folded_layer(builder: _GraphBuilder, layer: GaussianLayer, input_name: str) -> None:
    """Append the blur, and one convolution that samples and mixes."""
    blurred, kernel = builder.add_blur(layer, input_name), fold_kernel(layer.weight, layer.bilinear_taps)
    builder.add_node("Conv", [blurred], kernel, layer.bias, strides=layer.strides)


def _add_folded_layer(builder: _GraphBuilder, layer: GaussianLayer, input_name: str) -> None:
    """Append one convolution that blurs, samples and mixes."""
    kernel = fold_kernel(layer.weight, translate_gaussians(layer.blur, layer.bilinear_taps))
    builder.add_node("Conv", [input_name], kernel, layer.bias, strides=layer.strides, pads=layer.pads)


_FORM_BUILDERS: dict[str, Callable[[_GraphBuilder, GaussianLayer, str], None]] = {
    "factored": _add_factored_layer,
    "half-folded": _add_half_folded_layer,
    "folded": _add_folded_layer,
}


def _list_candidate_forms(layer: GaussianLayer) -> list[str]:
    """Return the forms worth timing. A wide layer with a dilated window would fold into hundreds of megabytes."""
    (rows, columns), margin = layer.window, len(layer.blur) - 1
    kernel_areas = {"half-folded": rows * columns, "folded": (rows + margin) * (columns + margin)}
    is_wide = layer.weight[..., 0].numel() >= _MIN_WIDE_CHANNEL_PRODUCT
    return [form for form in _FORM_BUILDERS if not (is_wide and kernel_areas.get(form, 0) > _MAX_FLOP_RATIO * 9)]


def build_layer_graph(layer: GaussianLayer, form: str) -> onnx.ModelProto:
    """Return a model of `layer` alone in `form`, with the input "x" and the output "y"."""
    builder = _GraphBuilder()
    builder.add_layer(layer, form, "x", "y")
    input_info, output_info = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, channels, None, None])
        for name, channels in (("x", len(layer.offsets)), ("y", len(layer.weight)))
    )
    graph = helper.make_graph(builder.nodes, form, [input_info], [output_info], builder.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


def _time_forms(layer: GaussianLayer, bundle: Bundle, precisions: dict[str, str]) -> dict[str, dict[str, float]]:
    """Return milliseconds by back end and form: the minimum of a few interleaved runs. `precisions` is by back end."""
    side = round((_TIMED_ELEMENT_COUNT / max(layer.weight.shape[:2])) ** 0.5)
    inputs = {"x": np.random.default_rng(0).random((1, len(layer.offsets), side, side), np.float32)}
    forms = _list_candidate_forms(layer)
    times = {backend_name: dict.fromkeys(forms, float("inf")) for backend_name in precisions}
    with TemporaryDirectory() as directory:
        layer_bundle = replace(bundle, path=Path(directory), stages={form: {"fp32": f"{form}.onnx"} for form in forms})
        for form in forms:
            onnx.save(build_layer_graph(layer, form), Path(directory, f"{form}.onnx"))
        for backend_name, precision in precisions.items():
            backend = open_backend(layer_bundle, backend_name, precision, None)
            for form in forms * _TIMED_RUN_COUNT:
                start = time.perf_counter()
                backend.run(form, inputs)
                elapsed_ms = round(1000 * (time.perf_counter() - start), 3)
                times[backend_name][form] = min(times[backend_name][form], elapsed_ms)
    return times


def _lower_model(
    model: onnx.ModelProto, layers: dict[str, GaussianLayer], form_by_shape: dict[str, str]
) -> onnx.ModelProto:
    """Return a copy of `model` in which plain convolutions replace `layers`."""
    builder, graph = _GraphBuilder(), model.graph
    for node in graph.node:
        if layer := layers.get(node.output[0]):
            builder.add_layer(layer, form_by_shape[layer.shape_key], layer.input_name, node.output[0])
        elif node.op_type != NAME:
            builder.nodes.append(node)
    used_names = {name for node in builder.nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in used_names] + builder.constants
    lowered = helper.make_graph(builder.nodes, graph.name, graph.input, graph.output, constants)
    return helper.make_model(lowered, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=model.ir_version)


def lower_for_int8(source_path: Path, output_path: Path) -> None:
    """Write a graph in fixed forms, so that its quantization is the same on every machine.

    A narrow layer is as fast half-folded, and then its count is less biased.
    """
    model = onnx.load(source_path)
    layers = find_gaussian_layers(model)
    form_by_shape = {
        layer.shape_key: "half-folded" if len(layer.offsets) <= _MAX_NARROW_CHANNELS else "factored"
        for layer in layers.values()
    }
    onnx.save(_lower_model(model, layers, form_by_shape), output_path)


def write_lowered_variants(bundle: Bundle, stage: str, openvino_precision: str) -> None:
    """Add to `bundle` a file of `stage` for each installed CPU back end, and the timings that chose its forms."""
    model = onnx.load(bundle.get_graph_path(stage))
    if not (layers := find_gaussian_layers(model)):
        return
    backend_names = list_automatic_backends(on_gpu=False)
    precisions = {name: openvino_precision if name == "openvino" else "fp32" for name in backend_names}
    layer_by_shape = {layer.shape_key: layer for layer in layers.values()}
    times = {shape: _time_forms(layer, bundle, precisions) for shape, layer in layer_by_shape.items()}
    file_by_forms: dict[tuple[str, ...], str] = {}
    for name in backend_names:
        bundle.forms[name] = {shape: times[shape][name] for shape in layer_by_shape}
        fastest = {shape: min(by_form, key=by_form.__getitem__) for shape, by_form in bundle.forms[name].items()}
        if (forms := tuple(fastest.values())) not in file_by_forms:  # back ends with the same forms share a file
            file_by_forms[forms] = f"{stage}.{name}.fp32.onnx"
            onnx.save(_lower_model(model, layers, fastest), bundle.path / file_by_forms[forms])
        bundle.stages[stage][f"fp32-{name}"] = file_by_forms[forms]
