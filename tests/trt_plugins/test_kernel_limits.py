"""The limits on the kernels' problems, in the C interface and in Python."""

import contextlib
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tallyrt.errors import BackendError
from tallyrt.gpu.kernel_limits import compute_gaussian_output_sides, compute_nms_workspace_bytes
from tallyrt.gpu.kernels import FP16, FP32, NCHW, NHWC8, Gaussian, Nms
from tallyrt_training.gaunet import GaussianConv2d
from tallyrt_training.gaunet.config import PRESETS
from tallyrt_training.gaunet.model import GauNet
from tests.support.cpu_kernels import (
    get_layer_geometry,
)


def apply_changes(problem, changes):
    for name, value in changes.items():
        setattr(problem, name, value)
    return problem


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": 2}, "fp32 or fp16"),
        ({"layout": 3}, "layout"),
        ({"blur_side": 7}, "3 x 3 or 5 x 5"),
        ({"kernels": 257}, "256 offsets"),
        ({"window": (3, 17)}, "window must"),
        ({"strides": (0, 1)}, "strides 1 to 16"),
        ({"pads": (0, 0, 0, -1)}, "pads 0 to 256"),
        ({"height": 4}, "smaller than"),
        ({"width": 2**62}, "sides of 1 to 32768"),
        ({"batch": 65536}, "65535 images"),
        ({"height": 2**14, "width": 2**14}, "fewer than 2^31"),
        ({}, "null"),
    ],
)
def test_gaussian_readings_rejects_invalid_problems(cpu_kernels, changes, message):
    problem = apply_changes(Gaussian(FP32, NCHW, 1, 4, 9, 9, 4, 3, (3, 3), (0, 0, 0, 0), (1, 1)), changes)
    with pytest.raises(BackendError, match=re.escape(message)):
        cpu_kernels.gaussian_readings(problem, 0, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threshold_type": 2}, "fp32 or fp16"),
        ({"capacity": 0}, "capacity"),
        ({"height": 0}, "cells"),
        ({"height": 4096, "width": 4097}, "cells"),
        ({}, "null"),
    ],
)
def test_local_max_nms_rejects_invalid_problems(cpu_kernels, changes, message):
    with pytest.raises(BackendError, match=message):
        cpu_kernels.local_max_nms(apply_changes(Nms(FP32, FP32, 1, 9, 9, 4), changes), 0, 0, 0, 0, 0, 0, 0)


def call_or_none(function, problem):
    with contextlib.suppress(BackendError):
        return function(problem)


def sample_near_limits(*limits):
    return st.sampled_from([limit + step for limit in limits for step in (-1, 0, 1)])


GAUSSIAN_CHANGES = {
    **dict.fromkeys(("type", "layout"), sample_near_limits(0, 2)),
    **dict.fromkeys(("batch", "channels"), sample_near_limits(0, 65535, 65536)),
    **dict.fromkeys(("height", "width"), sample_near_limits(1, 4, 11585, 32768)),
    "kernels": sample_near_limits(1, 256),
    "blur_side": sample_near_limits(3, 5),
    **dict.fromkeys(("window", "strides"), st.tuples(*[sample_near_limits(1, 2, 16)] * 2)),
    "pads": st.tuples(*[sample_near_limits(0, 256)] * 4),
}
NMS_CHANGES = {
    **dict.fromkeys(("type", "threshold_type"), sample_near_limits(0, 1)),
    **dict.fromkeys(("batch", "height", "width", "capacity"), sample_near_limits(0, 4096, 65535, 2**24)),
}


def sample_changes(strategies):
    names = st.sets(st.sampled_from(sorted(strategies)), max_size=3)
    return names.flatmap(lambda chosen: st.fixed_dictionaries({name: strategies[name] for name in sorted(chosen)}))


@settings(max_examples=600)
@given(sample_changes(GAUSSIAN_CHANGES), sample_changes(NMS_CHANGES))
def test_python_and_c_accept_the_same_problems_with_the_same_sizes(cpu_kernels, gaussian_changes, nms_changes):
    layer = apply_changes(
        Gaussian(FP32, NHWC8, 1, 3, 11584, 11584, 4, 3, (3, 3), (0, 0, 0, 0), (1, 1)), gaussian_changes
    )
    assert call_or_none(compute_gaussian_output_sides, layer) == call_or_none(cpu_kernels.gaussian_sides, layer)
    peaks = apply_changes(Nms(FP32, FP32, 2, 4096, 9, 4), nms_changes)
    assert call_or_none(compute_nms_workspace_bytes, peaks) == call_or_none(cpu_kernels.nms_workspace, peaks)


@pytest.mark.parametrize(
    "config", [config for config in PRESETS.values() if config.gaussian], ids=lambda config: config.name
)
def test_gaussian_sides_accepts_every_layer_of_a_preset(cpu_kernels, config):
    sides = []

    def record_sides(layer, inputs, output):
        sizes = (*inputs[0].shape, layer.kernels, len(layer.compute_blur_kernel()), *get_layer_geometry(layer))
        sides.append((cpu_kernels.gaussian_sides(Gaussian(FP16, NHWC8, *sizes)), output.shape[2:]))

    with torch.device("meta"):
        network = GauNet(config).network.eval()
        for layer in network.modules():
            if isinstance(layer, GaussianConv2d):
                layer.register_forward_hook(record_sides)
        for side in (32, config.settings.tile):
            network(torch.empty(1, 3, side, side))
    assert sides and all(actual == expected for actual, expected in sides)
