"""Streams, buffers and CUDA graphs. Tests that use `kernels` or `executors` also run on a real GPU, if there is one."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tallyrt.errors import OutOfMemoryError
from tallyrt.gpu.driver import get_current_device
from tallyrt.gpu.memory import get_memory_pool
from tallyrt_export.gpu_check.executor import check_peaks, create_executor_pool

IMAGE = np.random.default_rng(0).integers(0, 256, (70, 93, 3), np.uint8)
reuse_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)


@reuse_fixtures
@given(st.lists(st.sampled_from([(1, 1), (9, 40), (40, 9), (60, 70), (130, 130)]), max_size=14))
def test_executor_is_correct_for_any_order_of_shapes(kernels, order):
    executors = create_executor_pool(get_current_device(), kernels)
    assert all(check_peaks(executors, seed, sides) for seed, sides in enumerate(order))


def test_executor_replays_a_recurring_shape_without_allocating(gpu, fake_kernels, fake_executors):
    assert all(check_peaks(fake_executors, seed, (30, 30)) for seed in range(4))
    launch_count, call_count = fake_kernels.launch_count, len(gpu.calls)
    assert check_peaks(fake_executors, 9, (30, 30)) and fake_kernels.launch_count == launch_count
    assert gpu.calls[call_count:].count("cuGraphLaunch") == 2 and not any(
        "Alloc" in name for name in gpu.calls[call_count:]
    )
    assert gpu.contexts == []


def test_executor_outputs_stay_valid_after_later_runs(executors):
    outputs = [executors.run("image", {"x": IMAGE + seed})["y"] for seed in range(5)]
    assert all(np.array_equal(executors.download(output), IMAGE + seed) for seed, output in enumerate(outputs))


def test_graph_cache_is_bounded_and_can_be_disabled(kernels, executors, monkeypatch):
    assert (
        all(check_peaks(executors, 0, (side, 5)) for side in [*range(50, 0, -1)] * 3)
        and executors.graph_count == 2 * 32
    )
    monkeypatch.setenv("TALLYRT_CUDA_GRAPHS", "0")
    executors_without_graphs = create_executor_pool(get_current_device(), kernels)
    assert (
        all(check_peaks(executors_without_graphs, seed, (9, 9)) for seed in range(4))
        and executors_without_graphs.graph_count == 0
    )


def test_executor_runs_without_a_graph_after_a_failed_capture(gpu, fake_kernels, fake_executors, caplog):
    fake_kernels.is_capturable = False
    assert all(check_peaks(fake_executors, seed, (9, 9)) for seed in range(5)) and not gpu.capturing
    assert caplog.text.count("the peaks stage gets no CUDA graph: it cannot be captured") == 1


def test_executor_pool_is_correct_from_eight_threads(executors):
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda seed: check_peaks(executors, seed, (20 + seed % 3 * 40, 50)), range(200)))


def test_executor_recovers_from_out_of_memory_during_a_run(gpu, fake_executors):
    assert all(check_peaks(fake_executors, seed, (20, 20)) for seed in range(3))
    gpu.free_bytes = 1 << 20
    with pytest.raises(OutOfMemoryError, match="the GPU is out of memory: 8 MB more"):
        check_peaks(fake_executors, 0, (1000, 1000))
    assert all(check_peaks(fake_executors, seed, (20, 20)) for seed in range(3))


def test_memory_pool_frees_idle_blocks_on_out_of_memory(gpu):
    gpu.free_bytes, pool = 1 << 20, get_memory_pool(get_current_device())
    assert all(pool.allocate(size).size >= size for size in (600_000, 900_000, 700_000))


def test_executor_pool_releases_all_resources_when_collected(gpu, fake_kernels):
    executors = create_executor_pool(get_current_device(), fake_kernels)
    assert all(check_peaks(executors, seed, (20, 20)) for seed in range(3)) and gpu.graphs
    del executors
    gc.collect()
    assert (gpu.memory, gpu.pinned, gpu.graphs, list(gpu.streams)) == ({}, {}, {}, [2])


def test_executor_runs_after_an_oversized_allocation_fails(executors):
    assert all(check_peaks(executors, seed, (20, 20)) for seed in range(3))
    with pytest.raises(OutOfMemoryError, match="the GPU is out of memory"):
        get_memory_pool(get_current_device()).allocate(1 << 42)
    assert all(check_peaks(executors, seed, (20, 20)) for seed in range(3))
