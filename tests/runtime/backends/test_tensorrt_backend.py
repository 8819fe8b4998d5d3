"""The TensorRT back end and its engine cache, on the fake driver. Nothing here is evidence about a GPU."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tallyrt
from tallyrt.core.bundle import Bundle
from tallyrt.errors import BackendError, OutOfMemoryError
from tallyrt.gpu import kernel_module
from tallyrt.gpu.graph_cache import RUNS_TO_REPLAY
from tallyrt.loading import open_counter
from tallyrt.samples import COINS, render_crowd_scene
from tests.support.fake_gpu import link_bundle

SCENE = render_crowd_scene((150, 120), 20)


def test_geco_keeps_tensors_on_the_device_and_matches_the_cpu(
    fake_tensorrt, gpu, bundle, counter, coins, coin_prompt, tmp_path, monkeypatch
):
    monkeypatch.setattr("tallyrt.loading.verify_against_cpu", lambda *_: None)
    gpu_counter = tallyrt.load(link_bundle(bundle, tmp_path), precision="fp32")
    assert gpu_counter.backend == "tensorrt"
    encoded = gpu_counter.encode(gpu.create_array(coins.pixels))
    copy_count, graph_launch_counts = gpu.calls.count("cuMemcpy3DAsync"), []
    expected = counter.count(coins, COINS.exemplars, masks=True)
    for _ in range(RUNS_TO_REPLAY):
        call_count = len(gpu.calls)
        actual = gpu_counter.count(encoded, COINS.exemplars, masks=True)
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1.5)
        np.testing.assert_allclose(*([mask.area for mask in result.masks] for result in (actual, expected)), rtol=0.02)
        graph_launch_counts.append(gpu.calls[call_count:].count("cuGraphLaunch"))
    # The prototypes and the decoder, then at least one batch of the box encoder and the refiner.
    assert graph_launch_counts[0] == 0 and graph_launch_counts[-1] >= 4
    assert gpu.calls.count("cuMemcpy3DAsync") == copy_count + 1  # the image is read once, by the encoder

    prompt = gpu_counter.prompt(encoded, COINS.exemplars)
    np.testing.assert_array_equal(prompt.sheet, coin_prompt.sheet)
    np.testing.assert_allclose(prompt.prototypes, coin_prompt.prototypes, atol=1e-2)
    np.testing.assert_array_equal(tallyrt.draw_overlay(encoded, actual), tallyrt.draw_overlay(coins, actual))


def test_count_from_eight_threads_matches_serial_counts(fake_tensorrt, gpu, uncached_bundle):
    counter, images = (
        tallyrt.load(uncached_bundle, precision="fp32"),
        [SCENE[: 40 + index % 3 * 32] for index in range(24)],
    )
    with ThreadPoolExecutor(8) as pool:
        counts = [result.count for result in pool.map(counter.count, images)]
    assert counts == [counter.count(gpu.create_array(image)).count for image in images[:3]] * 8


def test_load_rebuilds_outdated_or_corrupt_engines(fake_tensorrt, uncached_bundle):
    load = partial(tallyrt.load, uncached_bundle, "tensorrt", precision="fp32")
    count = load().count(SCENE).count
    fake_tensorrt.install("tensorrt", "11.1.0")
    assert load().count(SCENE).count == count and len(fake_tensorrt.build_configs) == 4
    os.truncate(fake_tensorrt.build_configs[-1].plan, 3)
    assert load().count(SCENE).count == count and len(fake_tensorrt.build_configs) == 5


def test_lean_runtime_loads_cached_engines_and_reports_a_version_mismatch(fake_tensorrt, uncached_bundle, monkeypatch):
    fake_tensorrt.install("tensorrt_lean", "10.16.1")
    tallyrt.load(uncached_bundle, "tensorrt-lean", precision="fp32")
    assert [(config.module, config.lean) for config in fake_tensorrt.build_configs] == [("tensorrt", True)] * 2
    monkeypatch.delitem(sys.modules, "tensorrt")
    assert tallyrt.load(uncached_bundle, precision="fp32").backend == "tensorrt-lean"
    fake_tensorrt.install("tensorrt_lean", "11.1.0")
    with pytest.raises(BackendError, match=r"for tensorrt_lean-11\.1\.0-No-GPU; .* tensorrt_lean-10\.16\.1-No-GPU"):
        tallyrt.load(uncached_bundle, "tensorrt-lean", precision="fp32")


@pytest.mark.parametrize("version", ["8.6.1", "10.12.0", "12.0.0"])
def test_load_refuses_an_unsupported_tensorrt_version(fake_tensorrt, uncached_bundle, version):
    fake_tensorrt.install("tensorrt", version)
    with pytest.raises(BackendError, match=f"needs TensorRT 10.13 to 11.x, and this is {version}"):
        tallyrt.load(uncached_bundle, "tensorrt")


def test_load_builds_engines_without_plugins_when_nvrtc_fails(fake_tensorrt, uncached_bundle, caplog, monkeypatch):
    def raise_missing(architecture):
        raise BackendError("NVRTC is missing")

    monkeypatch.setattr(kernel_module, "get_compiled_kernels", raise_missing)
    assert tallyrt.load(uncached_bundle).backend == "tensorrt" and [
        config.plugins for config in fake_tensorrt.build_configs
    ] == [False, False]
    warning = "TensorRT runs standard operators in place of tallyrt's plugins: NVRTC is missing"
    assert caplog.messages.count(warning) == 1


def test_load_keeps_engines_with_and_without_plugins_apart(fake_tensorrt, uncached_bundle, monkeypatch):
    for value in "0101":
        monkeypatch.setenv("TALLYRT_PLUGINS", value)
        tallyrt.load(uncached_bundle, precision="fp32")
    assert [config.plugins for config in fake_tensorrt.build_configs] == [False, False, True, True]


def test_load_raises_out_of_memory_instead_of_falling_back(fake_tensorrt, gpu, uncached_bundle):
    fake_tensorrt.load_error = "Error Code 2: OutOfMemory (Requested size was 100 bytes.)"
    with pytest.raises(OutOfMemoryError, match="Requested size"):
        tallyrt.load(uncached_bundle)
    fake_tensorrt.load_error, gpu.free_bytes = None, 10_000
    with pytest.raises(OutOfMemoryError, match=r"out of memory: \d+ MB more"):
        tallyrt.load(uncached_bundle)
    gpu.free_bytes = 1 << 30
    assert tallyrt.load(uncached_bundle).precision == "fp16"


def test_load_uses_the_user_cache_for_a_read_only_bundle(fake_tensorrt, uncached_bundle, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(os, "access", lambda *_: False)
    tallyrt.load(uncached_bundle, precision="fp32")
    assert len(list(cache.rglob("*.plan"))) == 2 and not (uncached_bundle / "engine-cache").exists()


def test_load_selects_fp32_for_a_bundle_without_fp16_graphs(fake_tensorrt, uncached_bundle):
    bundle = Bundle.open(uncached_bundle)
    for graphs_by_variant in bundle.stages.values():
        graphs_by_variant.pop("fp16", None)
    assert open_counter(bundle, "tensorrt", "auto").precision == "fp32"
    with pytest.raises(BackendError, match="export it again"):
        open_counter(bundle, "tensorrt", "fp16")
