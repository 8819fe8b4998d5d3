"""The cache of compiled OpenVINO models."""

import gc
import shutil

import numpy as np
import pytest

import tallyrt
from tallyrt.backends.cpu_features import import_openvino
from tallyrt.core.bundle import ENGINE_CACHE_NAME
from tallyrt.samples import render_crowd_scene

SCENE = render_crowd_scene((160, 128), 10)


@pytest.fixture
def bundle_copy(crowd_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return shutil.copytree(crowd_bundle, tmp_path / "bundle", ignore=shutil.ignore_patterns(ENGINE_CACHE_NAME))


@pytest.fixture
def graphs_read(monkeypatch):
    core, stage_names = import_openvino().Core, []

    def record_read_model(self, path, original=core.read_model):
        stage_names.append(path.name.split(".")[0])
        return original(self, path)

    monkeypatch.setattr(core, "read_model", record_read_model)
    return stage_names


def compute_density(bundle, pixels=SCENE, **options):
    counter = tallyrt.load(bundle, "openvino", **options)
    gc.collect()  # the cached file must stay mapped
    return counter.count(pixels).density


def test_compiled_cache_serves_later_loads_at_any_image_size(bundle_copy, graphs_read):
    expected = compute_density(bundle_copy)
    moved = bundle_copy.rename(bundle_copy.with_name("moved"))
    np.testing.assert_array_equal(compute_density(moved), expected)
    assert compute_density(moved, SCENE[:64, :96], threads=1).shape == (16, 24)
    assert graphs_read == ["density", "peaks"]


def test_compiled_cache_recompiles_a_corrupt_model(bundle_copy, graphs_read):
    expected = compute_density(bundle_copy)
    (blob,) = bundle_copy.rglob("density*.blob")
    content = bytearray(blob.read_bytes())
    content[len(content) // 2] ^= 0x40
    blob.write_bytes(content)
    for _ in range(2):
        np.testing.assert_array_equal(compute_density(bundle_copy), expected)
    assert graphs_read == ["density", "peaks", "density"]


def test_load_succeeds_when_the_cache_is_not_writable(bundle_copy):
    (bundle_copy / ENGINE_CACHE_NAME).write_text("a file where the directory should be")
    assert compute_density(bundle_copy).sum() > 1
