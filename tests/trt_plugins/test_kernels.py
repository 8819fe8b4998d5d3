"""The CUDA kernels' results against NumPy. Their source runs on CPU threads, under sanitizers."""

import contextlib
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tallyrt.gpu.kernels import FP16, FP32, NCHW, NHWC, NHWC8, Gaussian, Nms
from tests.support.cpu_kernels import (
    KernelServer,
    compute_naive_readings,
    convert_layout,
    find_naive_peaks,
    make_quantized_scores,
)

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
KERNEL_TYPES = {np.float32: FP32, np.float16: FP16}
SANITIZERS = {
    "address": ["-g1", "-fsanitize=address,alignment,signed-integer-overflow", "-fno-sanitize-recover"],
    "thread": ["-g1", "-fsanitize=thread"],
}


@pytest.fixture(scope="module", params=SANITIZERS)
def server(request, tmp_path_factory):
    with contextlib.closing(KernelServer(tmp_path_factory.mktemp(request.param), SANITIZERS[request.param])) as server:
        yield server


def assert_readings_match_numpy(
    server, layout, dtype, shape, kernel_count, blur_side, *geometry, misaligned=False, invalid_offsets=None
):
    rng = np.random.default_rng(0)
    x, blur = rng.normal(size=shape).astype(dtype), rng.random((blur_side, blur_side), np.float32) / blur_side**2
    max_offset = np.subtract(geometry[0], 1) / 2
    offsets = np.float32(rng.uniform(-max_offset, max_offset, (shape[1], kernel_count, 2)))
    offsets[0, 0], offsets[-1, -1] = -max_offset, max_offset
    if invalid_offsets:
        offsets.flat[: len(invalid_offsets)] = invalid_offsets
    expected = convert_layout(compute_naive_readings(x, blur, offsets, *geometry), layout, 0)
    problem = Gaussian(KERNEL_TYPES[dtype], layout, *shape, kernel_count, blur_side, *geometry)
    arrays = (convert_layout(x, layout, np.nan), blur, offsets, np.full(expected.shape, 99, dtype))
    actual = server.call(problem, *arrays, misaligned=misaligned)[-1]
    np.testing.assert_allclose(actual, expected, rtol=np.finfo(dtype).eps, atol=2e-6)


LAYERS = {
    "odd batch": ((2, 3, 7, 9), 3, 5, (3, 5), (3, 4, 2, 1), (1, 1)),
    "one pixel": ((1, 1, 1, 1), 1, 3, (2, 2), (2, 2, 1, 1), (1, 1)),
    "channel tiles": ((1, 36, 3, 4), 2, 3, (3, 3), (2, 2, 2, 2), (1, 1)),
    "row and column tiles": ((1, 2, 21, 67), 4, 3, (3, 3), (2, 2, 2, 2), (1, 1)),
    "strides": ((1, 4, 22, 13), 2, 5, (5, 3), (0, 3, 4, 0), (2, 3)),
    "largest window": ((1, 2, 35, 37), 9, 5, (16, 16), (1, 0, 0, 0), (16, 16)),
}


@pytest.mark.parametrize("layout", [NCHW, NHWC, NHWC8])
@pytest.mark.parametrize("name", LAYERS)
def test_readings_match_numpy(server, name, layout):
    for dtype in KERNEL_TYPES:
        assert_readings_match_numpy(server, layout, dtype, *LAYERS[name])


@settings(max_examples=12)
@given(st.data())
def test_readings_match_numpy_for_any_geometry(server, data):
    def draw_integers(minimum, maximum, count):
        return data.draw(st.tuples(*[st.integers(minimum, maximum)] * count))

    shape = (data.draw(st.integers(1, 2)), data.draw(st.integers(1, 18)), *draw_integers(20, 30, 2))
    kernel_count = data.draw(st.integers(1, 5))
    layout, blur_side = data.draw(st.sampled_from([NCHW, NHWC, NHWC8])), data.draw(st.sampled_from([3, 5]))
    geometry = draw_integers(2, 16, 2), draw_integers(0, 3, 4), draw_integers(1, 16, 2)
    assert_readings_match_numpy(server, layout, np.float32, shape, kernel_count, blur_side, *geometry)


@pytest.mark.parametrize("layout", [NCHW, NHWC, NHWC8])
def test_readings_need_no_more_alignment_than_their_type(server, layout):
    assert_readings_match_numpy(server, layout, np.float16, (1, 4, 4, 4), *LAYERS["channel tiles"][1:], misaligned=True)


@pytest.mark.parametrize("layout", [NCHW, NHWC8])
def test_readings_stay_in_bounds_for_invalid_offsets(server, layout):
    assert_readings_match_numpy(
        server, layout, np.float32, *LAYERS["odd batch"], invalid_offsets=[np.nan, 0, 1e30, -np.inf, 1.5, -2.25]
    )


MAPS = {
    "one cell": (np.ones((1, 1, 1)), 0, 0, 3),
    "one column": (make_quantized_scores(1, 41, 1), -2, 0, 40),
    "ties in a batch": (make_quantized_scores(2, 29, 37), 0.75, 0, 300),
    "below zero": (make_quantized_scores(1, 5, 7) - 2, -np.inf, 0, 9),
    "nan and inf": (make_quantized_scores(1, 19, 23, special=[np.nan, np.inf, -np.inf]), 0, 0, 99),
    "overflow of a plateau": (np.ones((1, 33, 33)), 0.9999, 0, 1030),
    "a later page": (make_quantized_scores(1, 45, 47), 0.5, 120, 100),
    "past the last page": (make_quantized_scores(1, 5, 7), 0, 2**31 - 1, 600),
    "negative skip": (make_quantized_scores(1, 5, 7), 0, -3, 9),
    "none": (make_quantized_scores(1, 5, 7), 1, 0, 4),
}


@pytest.mark.parametrize("name", MAPS)
def test_peaks_match_numpy(server, cpu_kernels, name):
    maps, threshold, skip, capacity = MAPS[name]
    for dtype, threshold_type in ((np.float32, np.float16), (np.float16, np.float32)):
        problem, threshold_array = (
            Nms(KERNEL_TYPES[dtype], KERNEL_TYPES[threshold_type], *maps.shape, capacity),
            threshold_type([threshold]),
        )
        output_buffers = [
            np.full(shape, -1, np.int32)
            for shape in ((len(maps), capacity), len(maps), cpu_kernels.nms_workspace(problem) // 4)
        ]
        peaks, counts = server.call(problem, maps.astype(dtype), threshold_array, np.int32([skip]), *output_buffers)[
            3:5
        ]
        for scores, page, count in zip(maps, peaks, counts, strict=True):
            expected = find_naive_peaks(scores, threshold_array).tolist()
            assert count == len(expected)
            assert page.tolist() == (expected[max(skip, 0) :] + [0] * capacity)[:capacity]
