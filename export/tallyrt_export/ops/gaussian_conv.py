"""The GaussianConv node: a custom operator with a body of standard ones.

Inputs are `x` [batch, in, height, width] and the fp32 constants `blur` [side, side] and `offsets` [in, K, 2], as (y, x)
from the center of the `window`. `x` is padded with zeros by `pads` (top, left, bottom, right) and blurred, and each
channel is read bilinearly at its offsets in every `strides`-th window. The output is [batch, in * K, rows, columns].

A 1 x 1 Conv follows and mixes the readings, so that a back end uses its own matrix product and fuses the activation.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt.gpu.kernel_limits import compute_reading_sides
from tallyrt_training.gaunet import GaussianConv2d
from tallyrt_training.gaunet.model import GauNet

from .local_max_nms import DOMAIN, OPSET, PLUGIN_ATTRIBUTES

NAME = "GaussianConv"

# The bilinear weights along one axis of the window. All of it is constant, and folded when a graph is loaded.
_AXIS_WEIGHTS_TEMPLATE = """
    {axis}_count = Gather (sides, {index})
    {axis}_indices = Range (zero, {axis}_count, one)
    {axis}_positions = Cast <to = 1> ({axis}_indices)
    {axis}_last = ReduceMax <keepdims = 0> ({axis}_positions)
    {axis}_center = Mul ({axis}_last, half)
    {axis}_centered = Sub ({axis}_positions, {axis}_center)
    {axis}_grid = Reshape ({axis}_centered, {shape})
    {axis}_offsets = Gather <axis = 2> (offsets, {index})
    {axis}_targets = Reshape ({axis}_offsets, offsets_shape)
    {axis}_differences = Sub ({axis}_targets, {axis}_grid)
    {axis}_distances = Abs ({axis}_differences)
    {axis}_unclamped = Sub (float_one, {axis}_distances)
    {axis}_weights = Relu ({axis}_unclamped)
"""

# The stride is a Slice: TensorRT's parser silently ignores a Conv's `strides` that refer to the function's attribute.
BODY = f"""
<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>
{NAME} <channels, window, pads, strides, plugin_namespace, plugin_version> (x, blur, offsets) => (readings) {{
    zero = Constant <value = int64 {{0}}> ()
    one = Constant <value = int64 {{1}}> ()
    float_one = Constant <value = float {{1}}> ()
    half = Constant <value = float {{0.5}}> ()
    column_shape = Constant <value = int64[2] {{-1, 1}}> ()
    row_shape = Constant <value = int64[2] {{1, -1}}> ()
    offsets_shape = Constant <value = int64[4] {{-1, 1, 1, 1}}> ()
    first_axis_mask = Constant <value = int64[4] {{1, 0, 0, 0}}> ()
    other_axes_mask = Constant <value = int64[4] {{0, 1, 1, 1}}> ()
    starts = Constant <value = int64[2] {{0, 0}}> ()
    ends = Constant <value = int64[2] {{2147483647, 2147483647}}> ()
    spatial_axes = Constant <value = int64[2] {{2, 3}}> ()
    steps = Constant <value_ints: ints = @strides> ()
    channel_count = Constant <value_int: int = @channels> ()
    sides = Constant <value_ints: ints = @window> ()

    first_axis_size = Mul (first_axis_mask, channel_count)
    blurs_shape = Add (first_axis_size, other_axes_mask)
    fp32_blurs = Expand (blur, blurs_shape)
    blurs = CastLike (fp32_blurs, x)
    blurred = Conv <group: int = @channels, pads: ints = @pads> (x, blurs)
{_AXIS_WEIGHTS_TEMPLATE.format(axis="row", index="zero", shape="column_shape")}
{_AXIS_WEIGHTS_TEMPLATE.format(axis="column", index="one", shape="row_shape")}
    fp32_taps = Mul (row_weights, column_weights)
    taps = CastLike (fp32_taps, x)
    all_readings = Conv <group: int = @channels> (blurred, taps)
    readings = Slice (all_readings, starts, ends, spatial_axes, steps)
}}
"""


ReadingsFunction = Callable[[Tensor, Tensor, Tensor, list[int], list[int], list[int]], Tensor]
"""Computes the node's output from `x`, `blur`, `offsets`, `window`, `pads` and `strides`."""


def _emit_onnx_node(
    x: Tensor, blur: Tensor, offsets: Tensor, window: list[int], pads: list[int], strides: list[int]
) -> Tensor:
    sides = compute_reading_sides(x.shape[2:], len(blur), window, pads, strides)
    attributes = {"channels": len(offsets), "window": window, "pads": pads, "strides": strides}
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{NAME}",
        (x, blur, offsets),
        {**attributes, **PLUGIN_ATTRIBUTES},  # type: ignore[dict-item]
        dtype=x.dtype,
        shape=(x.shape[0], len(offsets) * offsets.shape[1], *sides),
        version=1,
    )


class _FrozenGaussianLayer(nn.Module):
    """A trained Gaussian layer with its parameters as buffers: `compute_readings`, then a 1 x 1 convolution."""

    blur: Tensor
    offsets: Tensor
    mixing: Tensor
    bias: Tensor | None

    def __init__(self, layer: GaussianConv2d, compute_readings: ReadingsFunction) -> None:
        super().__init__()
        self.compute_readings = compute_readings
        assert layer.groups == 1 and layer.padding_mode == "zeros"
        mixing = layer.weight.flatten(1)[..., None, None]
        buffers = {
            "blur": layer.compute_blur_kernel(),
            "offsets": layer.compute_offsets(),
            "mixing": mixing,
            "bias": layer.bias,
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, None if tensor is None else tensor.detach())
        left, right, top, bottom = layer.pads
        self.window, self.pads, self.strides = list(layer.window), [top, left, bottom, right], list(layer.stride)

    def forward(self, x: Tensor) -> Tensor:
        readings = self.compute_readings(x, self.blur, self.offsets, self.window, self.pads, self.strides)
        return F.conv2d(readings, self.mixing, self.bias)


def replace_gaussian_layers(model: GauNet, compute_readings: ReadingsFunction = _emit_onnx_node) -> GauNet:
    """Return a copy of `model` whose Gaussian layers call `compute_readings`.

    The default emits the ONNX node, so that copy can only be traced.
    """
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, GaussianConv2d):
            model.set_submodule(name, _FrozenGaussianLayer(layer, compute_readings))
    return model
