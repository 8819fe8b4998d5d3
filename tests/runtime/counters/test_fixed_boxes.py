"""`create_fixed_box_counter` on an image of several tiles, with a pipeline that runs no network."""

from unittest.mock import Mock

import numpy as np
import pytest

from tallyrt.core.boxes import get_box_centers
from tallyrt.core.bundle import Bundle
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.fixed_boxes import create_fixed_box_counter
from tallyrt.counters.geco.pipeline import Pipeline
from tallyrt_training.geco.config import PRESETS

IMAGE = np.zeros((200, 1000, 3), np.uint8)
EXEMPLARS = [(0, 0, 14, 14)]  # gives a scale of 2
# Not in tile order. The last two overlap, so that NMS would drop one, and the middle tiles have no box.
BOXES = np.array(
    [(950, 20, 970, 40), (10, 10, 30, 30), (960, 100, 990, 130), (50, 50, 80, 80), (51, 50, 81, 80)], float
)
REFINEMENT_SHIFT = 2  # network pixels


def create_stub_counter():
    """Return a counter that detects one object in each tile, its searched tiles, and its refined boxes by tile."""
    searched_tiles, proposals_by_tile = [], {}

    class StubPipeline(Pipeline):
        def compute_prototypes(self, exemplars):
            return np.zeros((2, 1, 256))

        def find_peaks(self, tile, prototypes, threshold):
            searched_tiles.append(tile)
            return [np.array([[100.0, 100]]), np.array([[90.0, 90, 110, 110]]), np.array([0.9])]

        def refine_boxes(self, tile, boxes, full, masks):
            proposals_by_tile[tile] = boxes
            return boxes + REFINEMENT_SHIFT, [None] * len(boxes)

    bundle = Bundle(None, "geco-tiny", "", PRESETS["geco-tiny"].settings, {"prototypes": None}, {})
    return GeCoCounter(bundle, Mock(prepare_image=np.asarray), StubPipeline), searched_tiles, proposals_by_tile


@pytest.mark.parametrize(("refine", "shift"), [("window", REFINEMENT_SHIFT / 2), ("none", 0)])
def test_fixed_box_counter_returns_every_box_in_its_order(refine, shift):
    counter, _, _ = create_stub_counter()
    result = create_fixed_box_counter(counter, BOXES).count(IMAGE, EXEMPLARS, refine=refine)
    np.testing.assert_array_equal(result.xyxy, BOXES + shift)


def test_fixed_box_counter_searches_every_tile_and_refines_each_box_in_its_own():
    counter, searched_tiles, proposals_by_tile = create_stub_counter()
    create_fixed_box_counter(counter, BOXES).count(IMAGE, EXEMPLARS)
    assert searched_tiles == counter.protocol.plan_tiles((2000, 400))
    assert [len(proposals_by_tile[tile]) for tile in searched_tiles] == [3, 0, 0, 2]
    assert all(tile.contains_in_core(get_box_centers(boxes)).all() for tile, boxes in proposals_by_tile.items())


def test_fixed_box_counter_leaves_original_counter_unchanged():
    counter, _, _ = create_stub_counter()
    expected = counter.count(IMAGE, EXEMPLARS).xyxy
    create_fixed_box_counter(counter, BOXES).count(IMAGE, EXEMPLARS)
    np.testing.assert_array_equal(counter.count(IMAGE, EXEMPLARS).xyxy, expected)
