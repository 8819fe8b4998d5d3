"""The kernels as torch operators, over their CPU build."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tallyrt.errors import BackendError
from tallyrt_export import torch_kernels
from tallyrt_export.ops.local_max_nms import local_max_nms
from tallyrt_training.gaunet import GaussianConv2d
from tests.support.cpu_kernels import get_layer_geometry, make_quantized_scores
from tests.support.gaussian_oracle import compute_direct_convolution


@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_readings_operator_matches_the_layer(operators, order):
    torch.manual_seed(0)
    layer = GaussianConv2d(3, 2, (3, 1), stride=(2, 1), padding=(1, 0), kernels=2).requires_grad_(False)
    x = torch.randn(2, 3, 5, 7).contiguous(memory_format=order)[..., 1:5]
    inputs = (x, layer.compute_blur_kernel(), layer.compute_offsets(), *get_layer_geometry(layer))
    readings = operators.gaussian_readings(*inputs)
    assert readings.is_contiguous(memory_format=order)
    y = F.conv2d(readings, layer.weight.flatten(1)[..., None, None], layer.bias)
    np.testing.assert_allclose(y, compute_direct_convolution(layer, x), atol=1e-6)
    torch.library.opcheck(operators.gaussian_readings, inputs)
    assert operators.gaussian_readings(x[:0], *inputs[1:]).shape == (0, *readings.shape[1:])


def test_peaks_operator_matches_the_reference(operators):
    maps, options = (
        torch.tensor(make_quantized_scores(2, 9, 13, special=[np.nan])).float().mT,
        (torch.zeros(1), torch.tensor([2]), 5),
    )
    peaks, counts = operators.local_max_nms(maps, *options)
    for scores, *batched in zip(maps, peaks, counts[:, None], strict=True):
        torch.testing.assert_close(batched, local_max_nms(scores, *options))
        torch.testing.assert_close(batched, operators.local_max_nms(scores, *options))
    torch.library.opcheck(operators.local_max_nms, (maps[0].nan_to_num(), *options))


def test_operators_compile_into_one_graph(operators):
    def run_both_operators(x, blur, offsets):
        readings = operators.gaussian_readings(x, blur, offsets, (3, 3), (2, 2, 2, 2), (2, 2))
        return readings, operators.local_max_nms(readings[0, 0], torch.zeros(1), torch.zeros(1).int(), 4)

    torch.manual_seed(0)
    inputs = (
        torch.rand(1, 2, 7, 9).contiguous(memory_format=torch.channels_last),
        torch.rand(3, 3),
        torch.rand(2, 4, 2),
    )
    compiled = torch.compile(run_both_operators, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*inputs), run_both_operators(*inputs), check_stride=True)


def test_operators_reject_invalid_tensors():
    x, blur, offsets, scalar = torch.zeros(1, 2, 9, 9), torch.zeros(3, 3), torch.zeros(2, 4, 2), torch.zeros(1)
    for message, *inputs in (
        ("one CUDA device", x, blur, offsets),
        ("float32 or float16", x.bfloat16(), blur, offsets),
        ("x must be", x, blur, offsets[:1]),
        ("x must be", x, blur[:, :2], offsets),
        ("smaller than", x[..., :2], blur, offsets),
    ):
        with pytest.raises(BackendError, match=message):
            torch_kernels.gaussian_readings(*inputs, (3, 3), (0, 0, 0, 0), (1, 1))
    with pytest.raises(BackendError, match="one value"):
        torch_kernels.local_max_nms(x, scalar[:0], scalar, 4)
