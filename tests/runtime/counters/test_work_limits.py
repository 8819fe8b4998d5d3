"""The limit on tile pixels, the reporting of work, and prompts from extreme exemplars."""

import io
from dataclasses import replace

import numpy as np
import pytest

from tallyrt import Encoded, Prompt
from tallyrt.core.boxes import get_box_sizes
from tallyrt.core.prompt import build_crop_atlas
from tallyrt.errors import WorkLimitError
from tests.support.server import COINS_CROP, COINS_CROP_BOXES, record_encoder_runs


def make_black_image(width, height):
    """Return pixels that take no memory."""
    return np.broadcast_to(np.uint8(0), (height, width, 3))


@pytest.mark.parametrize("size", [(1, 100_000_000), (100_000_000, 1)])
def test_count_rejects_a_strip_for_its_padding(counter, crowd_counter, coin_prompt, size):
    image = Encoded(make_black_image(*size))
    for model, prompt in ((counter, replace(coin_prompt, scale=1.0)), (crowd_counter, None)):
        with pytest.raises(WorkLimitError, match=f"the {size[0]} x {size[1]} image .* limit is 700: count it in parts"):
            model.count(image, prompt=prompt)
    with pytest.raises(WorkLimitError, match="side above 999999 pixels: count it in parts"):
        counter.count(image)


def test_count_rejects_a_tiny_exemplar_on_a_large_image(counter):
    with pytest.raises(WorkLimitError, match=r"scale of 4 .* use larger exemplars"):
        counter.count(Encoded(make_black_image(8000, 6000)), [(10, 10, 12, 12)])


def test_count_checks_the_image_before_it_adopts_a_prompt(counter, coin_prompt):
    image = Encoded(make_black_image(4000, 3000), max_tile_pixels=1e6)
    with record_encoder_runs(counter) as runs, pytest.raises(WorkLimitError, match="4000 x 3000"):
        counter.count(image, prompt=replace(coin_prompt, weights_hash="other"))
    assert not runs


def test_count_applies_the_limit_to_an_adopted_sheet(counter, coin_prompt):
    prompt = replace(coin_prompt, weights_hash="other", sheet_scale=coin_prompt.sheet_scale / 20)
    with record_encoder_runs(counter) as runs, pytest.raises(WorkLimitError, match=r"limit is 0\.1"):
        counter.count(Encoded(np.asarray(COINS_CROP), max_tile_pixels=1e5), prompt=prompt)
    assert not runs


def test_count_applies_the_limit_to_the_second_zero_shot_pass(counter, monkeypatch):
    monkeypatch.setattr(counter, "_run_zero_shot_pass", lambda *_: (4.0, np.array([[0.0, 0, 2, 2]])))
    with record_encoder_runs(counter) as runs, pytest.raises(WorkLimitError, match="scale of 4"):
        counter.count(Encoded(make_black_image(1000, 1000), max_tile_pixels=1e6))
    assert not runs


def test_count_reports_the_pass_and_then_the_refinement(counter):
    work_by_refinement = {"none": [], "window": [], "full": []}
    for refine, work in work_by_refinement.items():
        counter.count(Encoded(np.asarray(COINS_CROP), on_work=work.append), COINS_CROP_BOXES, refine=refine)
    (pass_work,), (_, window_work), (_, full_work) = work_by_refinement.values()
    assert pass_work == 128 * 128 and 0 < window_work <= full_work


def test_prompt_is_charged_only_for_the_tiles_of_its_exemplars(counter):
    class WorkReportedError(Exception):
        pass

    def raise_work(tile_pixels):
        raise WorkReportedError(tile_pixels)

    with pytest.raises(WorkReportedError, match=f"^{2 * 640 * 640}$"):
        counter.prompt(Encoded(make_black_image(11_280, 11_280), on_work=raise_work), [(0, 0, 32, 32)] * 2)


@pytest.mark.parametrize(("size", "box"), [((4700, 4700), (50, 50, 4650, 4650)), ((9000, 2), (0, 0, 9000, 1))])
def test_prompt_from_a_huge_or_elongated_exemplar_can_be_saved(counter, size, box):
    prompt = counter.prompt(make_black_image(*size), [box])
    restored = Prompt.read(io.BytesIO(prompt.to_bytes()), "prompt")
    assert restored.exemplar_sizes.tolist() == [[box[2] - box[0], box[3] - box[1]]]


@pytest.mark.parametrize("seed", range(8))
def test_crop_atlas_from_a_reduced_image_matches_the_exact_one(monkeypatch, seed):
    generator = np.random.default_rng(seed)
    pixels = np.asarray(COINS_CROP.resize((900, 900)))
    corners = generator.uniform(0, 300, (2, 2))
    boxes = np.hstack([corners, corners + generator.uniform(300, 600, (2, 2))])
    expected, expected_boxes, scale = build_crop_atlas(pixels, boxes)
    monkeypatch.setattr("tallyrt.core.prompt._MAX_CROP_PIXELS", 500_000)
    actual, actual_boxes, _ = build_crop_atlas(pixels, boxes)
    assert np.array_equal(actual_boxes, expected_boxes) and np.allclose(
        get_box_sizes(actual_boxes), get_box_sizes(boxes) * scale
    )
    assert 0 < np.abs(actual.astype(int) - expected).mean() < 1.5
