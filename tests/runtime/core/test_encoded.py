"""`Encoded`, the views that `dataclasses.replace` makes of it, and their shared cache."""

import pickle
from concurrent.futures import CancelledError
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from tallyrt import Encoded
from tallyrt.core.tiling import Tile

LEFT_TILE, RIGHT_TILE = (Tile((x, 0), (16, 16), (x, 0, x + 16, 16)) for x in (0, 16))
FEATURE_BYTES = 40


@pytest.fixture
def encoded():
    return Encoded(np.zeros((16, 32, 3), np.uint8))


@pytest.fixture
def compute():
    return Mock(side_effect=lambda: {"features": np.zeros(FEATURE_BYTES, np.uint8)})


def test_encoded_computes_features_once_for_each_key_and_tile(encoded, compute):
    for _ in range(2):
        for key, tile in (("small", LEFT_TILE), ("small", RIGHT_TILE), ("large", LEFT_TILE)):
            encoded.get_features(key, tile, compute)
            encoded.release_features(key, tile)
    assert compute.call_count == 3
    assert encoded.nbytes == encoded.pixels.nbytes + 3 * FEATURE_BYTES


def test_encoded_view_shares_the_cache(encoded, compute):
    features = replace(encoded, retains_features=False).get_features("key", LEFT_TILE, compute)
    assert encoded.get_features("key", LEFT_TILE, compute) is features
    assert Encoded(encoded.pixels).get_features("key", LEFT_TILE, compute) is not features


def test_encoded_view_without_retention_drops_only_the_released_tile(encoded, compute):
    view = replace(encoded, retains_features=False)
    left, right = (view.get_features("key", tile, compute) for tile in (LEFT_TILE, RIGHT_TILE))
    view.release_features("key", LEFT_TILE)
    view.release_features("key", LEFT_TILE)  # two counts may release one tile
    assert encoded.retains_features and encoded.cache.nbytes == FEATURE_BYTES
    assert encoded.get_features("key", RIGHT_TILE, compute) is right
    assert encoded.get_features("key", LEFT_TILE, compute) is not left


def test_encoded_view_checks_cancellation_before_cached_and_uncached_tiles(encoded, compute):
    view = replace(encoded, check_cancelled=Mock(side_effect=[None, CancelledError, CancelledError]))
    features = view.get_features("key", LEFT_TILE, compute)
    for tile in (LEFT_TILE, RIGHT_TILE):
        with pytest.raises(CancelledError):
            view.get_features("key", tile, compute)
    assert encoded.get_features("key", LEFT_TILE, compute) is features and compute.call_count == 1


@pytest.mark.parametrize("retains_features", [True, False])
def test_encoded_pickles_as_its_pixels(compute, retains_features):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    encoded = Encoded(pixels, retains_features=retains_features, check_cancelled=lambda: None)
    encoded.get_features(lambda: "an unpicklable key", LEFT_TILE, compute)
    restored = pickle.loads(pickle.dumps(encoded))
    assert np.array_equal(restored.pixels, pixels) and restored.nbytes == pixels.nbytes
    assert (restored.retains_features, restored.check_cancelled) == (retains_features, None)


def test_feature_cache_evicts_least_recently_used_tile(encoded, compute, monkeypatch):
    monkeypatch.setattr("tallyrt.core.encoded._MAX_CACHED_PIXELS", 2 * 16 * 16)
    features = {key: encoded.get_features(key, LEFT_TILE, compute) for key in ("first", "second", "first", "third")}
    assert encoded.get_features("first", LEFT_TILE, compute) is features["first"]
    assert encoded.get_features("second", LEFT_TILE, compute) is not features["second"]
