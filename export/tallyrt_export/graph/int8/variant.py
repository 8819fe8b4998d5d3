"""The stages that hold most of the arithmetic, in int8: calibrated on photographs, and written as Q/DQ graphs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tallyrt.core.bundle import Bundle
from tallyrt.core.images import Pixels
from tallyrt_export.graph.gaussian_lowering import lower_for_int8
from tallyrt_export.graph.trace import save_graph

from .calibration import collect_statistics, generate_stage_inputs
from .layers import find_quantizable_activations
from .rewrite import quantize_model

_LAYERS_PER_BLOCK = 4


def write_int8_variant(bundle: Bundle, images: Sequence[Pixels]) -> None:
    """Add to `bundle` the "int8-openvino" file of GauNet's density stage or GeCo's encoder, calibrated on `images`.

    GeCo's head decides the count and the refiner gains little, so both stay in floating point.
    """
    stage = "density" if bundle.produces_density else "encoder"
    bundle.stages[stage]["int8-openvino"] = f"{stage}.openvino.int8.onnx"
    source_path, output_path = bundle.get_graph_path(stage), bundle.get_graph_path(stage, "int8-openvino")
    if stage == "density":
        lower_for_int8(source_path, output_path)
        source_path = output_path
    model = ir.load(source_path)
    channel_axes = find_quantizable_activations(model.graph)
    if stage == "encoder":  # SAM's first block and its neck's convolutions would cause most of the error
        channel_axes = {name: axis for name, axis in list(channel_axes.items())[_LAYERS_PER_BLOCK:] if axis == -1}
    statistics = collect_statistics(source_path, channel_axes, generate_stage_inputs(bundle.settings, images))
    quantize_model(model, statistics)
    save_graph(model, output_path)
