"""The authors' selection and second pass, which no reference file covers, on fixed peaks."""

from unittest.mock import Mock

import numpy as np
import pytest

from tallyrt import load
from tallyrt.core.bundle import Bundle
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.pipeline import Pipeline
from tallyrt.errors import PromptError
from tallyrt_training.geco.config import PRESETS

IMAGE = np.zeros((512, 1024, 3), np.uint8)
EXEMPLAR = [(0, 0, 50, 50)]


def create_stub_counter(boxes, scores, refined=None, stages=("prototypes", "zero_shot")):
    """Return a counter that detects `boxes`, and a list of the (scale, floor, ratio) of each `find_peaks` call."""
    boxes, scores, calls = np.array(boxes, float), np.array(scores), []

    class StubPipeline(Pipeline):
        compute_prototypes = compute_zero_shot_prototype = staticmethod(lambda _: np.zeros((2, 1, 256)))

        def find_peaks(self, tile, prototypes, threshold):
            calls.append((self.image.scale, threshold.floor, threshold.ratio))
            return [boxes[:, :2] + 1, boxes, scores]

        def refine_boxes(self, tile, proposals, full, masks):
            return proposals if refined is None else np.array(refined, float), [None] * len(proposals)

    bundle = Bundle(None, "geco-h", "", PRESETS["geco-h"].settings, dict.fromkeys(stages), {})
    return GeCoCounter(bundle, Mock(prepare_image=np.asarray), StubPipeline), calls


def test_nms_ranks_refined_boxes_by_objectness():
    counter, _ = create_stub_counter(
        [(0, 0, 20, 20), (30, 30, 50, 50)], [0.4, 0.9], refined=[(0, 0, 50, 50), (1, 1, 50, 50)]
    )
    assert counter.count(IMAGE, EXEMPLAR).xyxy.tolist() == [[1, 1, 50, 50]]


def test_merge_drops_boxes_that_reach_the_padding():
    counter, _ = create_stub_counter([(0, 470, 40, 511), (100, 470, 140, 520), (990, 0, 1023, 40)], [0.9, 0.8, 0.7])
    assert counter.count(IMAGE, EXEMPLAR).confidence.tolist() == pytest.approx([0.9, 0.7])


@pytest.mark.parametrize(("side", "scale"), [(120, 0.5), (30, 1.0)])
def test_zero_shot_second_pass_limits_mean_side_to_60(side, scale):
    counter, calls = create_stub_counter([(0, 0, side, side)], [0.9])
    counter.count(IMAGE)
    assert calls == [(1.0, 0.05, 1 / 12), (scale, 0.05, 1 / 12)]


def test_count_rejects_mode_that_weights_lack():
    with pytest.raises(PromptError, match="few-shot only"):
        create_stub_counter([], [], stages=["prototypes"])[0].count(IMAGE)
    with pytest.raises(PromptError, match="zero-shot only"):
        create_stub_counter([], [], stages=["zero_shot"])[0].count(IMAGE, EXEMPLAR)


def test_masks_of_1536_input_are_not_clipped_at_1024(release_bundle):
    counter = load(release_bundle, precision="fp32")
    image, boxes = np.random.default_rng(0).random((1536, 1536, 3)), np.array([[1400.0, 1400, 1500, 1500]])
    pipeline = counter.create_pipeline(counter.encode(image), scale=1)
    _, (mask,) = pipeline.refine_boxes(pipeline.image.tiles[0], boxes, full=False, masks=True)
    assert min(mask.x, mask.y) > 1024 and mask.pixels.size > 0


def test_adopt_converts_prompt_between_protocols(release_bundle, coin_prompt):
    counter = load(release_bundle, precision="fp32")
    adopted = counter.adopt(coin_prompt, (384, 303))
    assert (adopted.weights_hash, adopted.scale) == (counter.bundle.weights_hash, pytest.approx(80 / 49))
