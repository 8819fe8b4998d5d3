"""Pickling, copying and replicating a counter."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import tallyrt
from tallyrt.counters.replicas import route_to_replica
from tallyrt.errors import BundleError
from tests.support.server import COINS_CROP, COINS_CROP_BOXES, record_encoder_runs


def test_process_pool_counts_with_a_pickled_counter_and_encoded_image(counter):
    expected = counter.count(image := counter.encode(COINS_CROP), COINS_CROP_BOXES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(counter.count, image, COINS_CROP_BOXES).result()
    assert expected.count >= 3 and np.array_equal(actual.xyxy, expected.xyxy)


def test_unpickling_loads_once_with_the_same_options_and_rejects_changed_weights(counter, tmp_path, monkeypatch):
    bundle = replace(counter.bundle, path=tmp_path, files={})
    bundle.write_manifest()
    monkeypatch.setattr("tallyrt.loading.open_backend", Mock(return_value=Mock(precision="bf16", on_gpu=False)))
    content = pickle.dumps(tallyrt.load(tmp_path, "openvino", threads=3))
    monkeypatch.setattr("tallyrt.loading.load", load := Mock())
    assert pickle.loads(content) is pickle.loads(content)
    load.assert_called_once_with(str(tmp_path), backend="openvino", precision="bf16", threads=3, device=None)
    replace(bundle, weights_hash="other").write_manifest()
    with pytest.raises(BundleError, match="different weights"):
        pickle.loads(content)


def test_derived_counter_cannot_be_pickled_but_can_be_copied(counter):
    derived_counter = counter.derive_counter(settings=replace(counter.settings, floor=0.9))
    with pytest.raises(tallyrt.Error, match=r"tallyrt\.load"):
        pickle.dumps(derived_counter)
    assert vars(copy.copy(derived_counter)) == vars(derived_counter)


@pytest.mark.parametrize("uses_replica", [False, True])
def test_routed_counter_runs_on_the_selected_backend(counter, uses_replica):
    replica = SimpleNamespace(_backend=Mock(run=Mock(wraps=counter._backend.run)))
    with record_encoder_runs(counter) as primary_runs:
        result = route_to_replica(counter, replica, lambda: uses_replica).count(COINS_CROP, COINS_CROP_BOXES)
    assert result.count >= 3 and (bool(primary_runs), replica._backend.run.called) == (not uses_replica, uses_replica)
