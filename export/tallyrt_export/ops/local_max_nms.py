"""The LocalMaxNMS node: a custom operator with a body of standard ones, so that one file serves every back end.

Inputs are `scores` [height, width], `threshold` [1] and `skip` [1]. A peak is a cell that equals its 3 x 3 maximum and
exceeds the threshold. `peaks` [capacity] holds their flat indices in raster order, after the first `skip`, then zeros.
`count` [1] is the true number of all peaks, so that the caller can detect an overflow.
"""

from __future__ import annotations

import torch
from torch import Tensor

from tallyrt_training.geco.peaks import is_peak

DOMAIN = "tallyrt"
OPSET = 20
PLUGIN_ATTRIBUTES = {"plugin_namespace": DOMAIN, "plugin_version": "1"}
"""TensorRT prefers a plugin to a node's body only if the node has these attributes."""

# TensorRT builds neither NonZero nor a TopK this large, so peaks are ranked by a running sum and scattered.
# Other cells go to slot 0, which is sliced off. TensorRT's CumSum takes only floats; fp32 is exact for 2^24 cells.
BODY = f"""
<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>
LocalMaxNMS <capacity, plugin_namespace, plugin_version> (scores, threshold, skip) => (peaks, count) {{
    axes = Constant <value = int64[2] {{0, 1}}> ()
    minus_one = Constant <value = int64[1] {{-1}}> ()
    one_vector = Constant <value = int64[1] {{1}}> ()
    zero = Constant <value = int32 {{0}}> ()
    one = Constant <value = int32 {{1}}> ()
    page_size = Constant <value_int: int = @capacity> ()
    image = Unsqueeze (scores, axes)
    pooled = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (image)
    is_maximum = GreaterOrEqual (image, pooled)
    is_above = Greater (image, threshold)
    is_peak_map = And (is_maximum, is_above)
    flags_map = Cast <to = 1> (is_peak_map)
    flags = Reshape (flags_map, minus_one)
    float_rank = CumSum (flags, zero)
    rank = Cast <to = 6> (float_rank)
    count = Gather (rank, minus_one)
    page_rank = Sub (rank, skip)
    page_size_int32 = Cast <to = 6> (page_size)
    is_peak = Cast <to = 9> (flags)
    is_after_skip = Greater (page_rank, zero)
    is_within_capacity = LessOrEqual (page_rank, page_size_int32)
    is_unskipped_peak = And (is_peak, is_after_skip)
    is_kept = And (is_unskipped_peak, is_within_capacity)
    slots = Where (is_kept, page_rank, zero)
    cell_count = Size (flags)
    cell_count_int32 = Cast <to = 6> (cell_count)
    indices = Range (zero, cell_count_int32, one)
    length = Add (page_size, one_vector)
    zero_page = ConstantOfShape <value = int32[1] {{0}}> (length)
    slot_indices = Unsqueeze (slots, one_vector)
    slot_indices_int64 = Cast <to = 7> (slot_indices)
    scattered = ScatterND (zero_page, slot_indices_int64, indices)
    peaks = Slice (scattered, one_vector, length)
}}
"""


def local_max_nms(scores: Tensor, threshold: Tensor, skip: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """Return `peaks` and `count` as the module's docstring defines them. In an ONNX export, emit the node instead."""
    if torch.onnx.is_in_onnx_export():
        peaks, count = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::LocalMaxNMS",
            (scores, threshold, skip),
            {"capacity": capacity, **PLUGIN_ATTRIBUTES},
            dtypes=(torch.int32, torch.int32),
            shapes=([capacity], [1]),
            version=1,
        )
        return peaks, count
    # No shape depends on the scores, so this can be compiled and captured too.
    ranks = is_peak(scores, threshold).flatten().cumsum(dim=0)
    page_ranks = skip + torch.arange(1, capacity + 1, device=scores.device)
    indices = torch.where(page_ranks <= ranks[-1], torch.searchsorted(ranks, page_ranks), 0)
    return indices.int(), ranks[-1:].int()
