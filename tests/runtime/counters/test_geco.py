"""The default bundle through the Python interface."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import tallyrt
from tallyrt.core.boxes import compute_iou
from tallyrt.counters.geco.pipeline import PeakThreshold
from tallyrt.errors import PromptError
from tallyrt.samples import COINS
from tallyrt_export import stages
from tallyrt_export.profiling.agreement import compute_mask_iou


def record_stages(counter, monkeypatch):
    """Return a list to which the back end of `counter` appends the name of each stage that it runs."""
    stage_names, run = [], counter._backend.run

    def record_and_run(stage, inputs):
        stage_names.append(stage)
        return run(stage, inputs)

    monkeypatch.setattr(counter._backend, "run", record_and_run)
    return stage_names


@pytest.mark.parametrize("boxes", [*([box] for box in COINS.exemplars), COINS.exemplars])
def test_count_finds_coins_from_one_or_three_exemplars(counter, coins, boxes):
    assert counter.count(coins, boxes).count == pytest.approx(24, abs=1)


def test_count_finds_coins_zero_shot(counter):
    assert counter.count(COINS.path).count == pytest.approx(24, abs=2)


@pytest.mark.parametrize("exemplar_count", [2, 8, 32])
def test_count_accepts_up_to_32_exemplars(counter, coins, exemplar_count):
    boxes = np.resize(counter.count(coins, COINS.exemplars).xyxy, (exemplar_count, 4))
    assert counter.count(coins, boxes).count == pytest.approx(24, abs=1)


def test_boxes_and_masks_fit_the_coins(counter, coins):
    result = counter.count(coins, COINS.exemplars, masks=True)
    assert compute_iou(np.array(COINS.exemplars)[:, None], result.xyxy).max(axis=1).min() > 0.85
    assert (np.diff(result.confidence) <= 0).all()
    for box, mask in zip(result.xyxy, result.masks, strict=True):
        height, width = mask.pixels.shape
        np.testing.assert_allclose([mask.x, mask.y, mask.x + width, mask.y + height], box, atol=1)
        assert mask.area / mask.pixels.size == pytest.approx(np.pi / 4, abs=0.1)
    np.testing.assert_array_equal(counter.count(coins, COINS.exemplars).xyxy, result.xyxy)


def test_window_refinement_matches_full_refinement(counter, coins):
    window, full = (counter.count(coins, COINS.exemplars, masks=True, refine=refine) for refine in ("window", "full"))
    assert np.mean(list(map(compute_mask_iou, window.masks, full.masks))) > 0.95
    assert counter.count(coins, COINS.exemplars, refine="none").count == window.count == full.count


@pytest.mark.parametrize("level", [0, 60, 128, 255])
@pytest.mark.parametrize("noise", [0, 3])
def test_count_is_zero_on_blank_frame(counter, coin_prompt, level, noise):
    frame = np.clip(np.random.default_rng(0).normal(level, noise, (480, 640, 3)), 0, 255).astype(np.uint8)
    result = counter.count(frame, prompt=coin_prompt, masks=True)
    assert (result.count, result.xyxy.shape, result.masks) == (0, (0, 4), [])
    assert counter.count(frame[:300, :400], [(50, 50, 90, 90)]).count == 0


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (240, 320)])
def test_count_is_zero_on_blank_frame_of_any_shape(counter, coin_prompt, shape):
    frame = np.full(shape, 200, np.uint8)
    assert (counter.count(frame, prompt=coin_prompt).count, counter.count(frame).count) == (0, 0)


def test_threshold_change_reuses_encoding(counter, monkeypatch):
    encoded, stage_names = counter.encode(COINS.path), record_stages(counter, monkeypatch)
    unfiltered = counter.count(encoded, COINS.exemplars, threshold=0.05)
    threshold = float(unfiltered.confidence[9:11].mean())
    filtered = counter.count(encoded, COINS.exemplars, threshold=threshold)
    np.testing.assert_array_equal(filtered.confidence, unfiltered.confidence[:10])
    assert stage_names.count("encoder") == 1


def test_peak_threshold_combines_floor_and_ratio(counter, coins, coin_prompt):
    pipeline = counter.create_pipeline(coins, scale=coin_prompt.scale)
    (tile,), prototypes = pipeline.image.tiles, coin_prompt.prototypes
    scores = pipeline.find_peaks(tile, prototypes, PeakThreshold(0, 0))[2]
    for floor, ratio in ((0.01, 0.9), (0.7, 0.01), (1, 0.125)):
        expected = scores[scores > max(floor, ratio * scores.max())]
        np.testing.assert_array_equal(pipeline.find_peaks(tile, prototypes, PeakThreshold(floor, ratio))[2], expected)


def test_find_peaks_paginates_beyond_graph_capacity(bundle, coins, coin_prompt, monkeypatch):
    pipeline = tallyrt.load(bundle, "torch").create_pipeline(coins, scale=coin_prompt.scale)
    arguments = pipeline.image.tiles[0], coin_prompt.prototypes, PeakThreshold(0.1, 0)
    expected = pipeline.find_peaks(*arguments)
    monkeypatch.setitem(stages._PEAK_CAPACITY, "tiled", 7)
    assert len(expected[0]) > 21
    for paged, unpaged in zip(pipeline.find_peaks(*arguments), expected, strict=True):
        np.testing.assert_allclose(paged, unpaged, atol=1e-3)


def test_encode_copies_the_pixels(counter, coins):
    frame = coins.pixels.copy()
    encoded = counter.encode(frame)
    frame[:] = 0
    gc.collect()
    assert counter.count(encoded, COINS.exemplars).count == counter.count(coins, COINS.exemplars).count


def test_count_merges_objects_on_tile_seams(counter, coins, coin_prompt):
    mosaic = np.tile(coins.pixels, (3, 3, 1))
    assert len(counter.create_pipeline(counter.encode(mosaic), scale=coin_prompt.scale).image.tiles) > 1
    result = counter.count(mosaic, prompt=coin_prompt)
    assert result.count == pytest.approx(9 * 24, abs=3)
    assert np.triu(compute_iou(result.xyxy[:, None], result.xyxy), 1).max() < 0.3


def test_count_scales_to_5000_objects_in_24_megapixels(bundle, coins):
    coin = Image.fromarray(coins.pixels).resize((69, 69), box=(303, 12, 367, 76))
    counter, mosaic = tallyrt.load(bundle), np.tile(coin, (50, 100, 1))
    result = counter.count(mosaic, [(2, 4, 67, 65)], masks=True)
    assert result.count == pytest.approx(5000, rel=0.03) and mosaic.size / 3 > 23e6
    assert len(np.unique(result.points // 69, axis=0)) > 0.995 * result.count  # none is counted twice at a seam
    assert sum(mask.pixels.nbytes for mask in result.masks) < 30e6


def test_prompts_for_two_classes_share_encoding_and_stay_separate(counter, coins, monkeypatch):
    corners = [(400 + 90 * column, 15 + 95 * row) for row in range(3) for column in range(4)]
    scene = Image.fromarray(np.pad(coins.pixels, ((0, 0), (0, 384), (0, 0)), constant_values=90))
    with Image.open(COINS.path.with_name("portrait.png")) as portrait:
        person = portrait.resize((44, 54))
    for corner in corners:
        scene.paste(person, corner, person)
    encoded, stage_names = counter.encode(scene), record_stages(counter, monkeypatch)
    coin_result = counter.count(encoded, COINS.exemplars)
    encoder_run_count = stage_names.count("encoder")
    people_result = counter.count(encoded, [(x, y, x + 44, y + 54) for x, y in corners[:3]])
    assert coin_result.count == pytest.approx(24, abs=1) and coin_result.points[:, 0].max() < 384
    assert people_result.count >= 12
    assert people_result.points[:, 0].min() > 384
    assert stage_names.count("encoder") == encoder_run_count


def test_masks_of_large_image_are_in_image_pixels(counter, coins):
    large = Image.fromarray(coins.pixels).resize((3840, 3030))
    result = counter.count(large, np.multiply(COINS.exemplars, 10), masks=True)
    assert result.count == pytest.approx(24, abs=1)
    assert compute_iou(np.multiply(COINS.exemplars, 10)[:, None], result.xyxy).max(axis=1).min() > 0.85
    assert sum(mask.pixels.nbytes for mask in result.masks) < 3840 * 3030


def test_concurrent_counts_match_serial_counts(counter, coins):
    jobs = [(np.roll(coins.pixels, 7 * index, axis=0)[: 200 + 10 * index], [(150, 60, 200, 110)]) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        concurrent_results = list(pool.map(lambda job: counter.count(*job), jobs))
    for job, result in zip(jobs, concurrent_results, strict=True):
        np.testing.assert_array_equal(result.xyxy, counter.count(*job).xyxy)


def test_adopt_rebuilds_prompt_of_other_weights(counter, coins, coin_prompt):
    foreign = replace(coin_prompt, weights_hash="other", prototypes=np.zeros_like(coin_prompt.prototypes), scale=3.0)
    rebuilt = counter.adopt(foreign, coins.size)
    assert np.corrcoef(rebuilt.prototypes[0].ravel(), coin_prompt.prototypes[0].ravel())[0, 1] > 0.7
    assert counter.count(coins, prompt=foreign).count == pytest.approx(24, abs=1)


def test_prompt_load_rejects_corrupt_files(coin_prompt, tmp_path):
    coin_prompt.save(tmp_path / "valid")
    content = (tmp_path / "valid").read_bytes()
    (tmp_path / "truncated").write_bytes(content[: len(content) // 2])
    (tmp_path / "corrupt").write_bytes(content[:900] + bytes(50) + content[950:])
    replace(coin_prompt, scale=0.0).save(tmp_path / "unscaled")
    np.savez(tmp_path / "pickled.npz", format_version=np.array([{}], dtype=object))
    for name in ("truncated", "corrupt", "unscaled", "pickled.npz", "absent"):
        with pytest.raises(PromptError, match=name):
            tallyrt.Prompt.load(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0}, "threshold"),
        ({"threshold": float("nan")}, "threshold"),
        ({"refine": "fast"}, "window, full, none"),
        ({"refine": "none", "masks": True}, "masks"),
    ],
)
def test_count_rejects_invalid_options(counter, coins, options, message):
    with pytest.raises(PromptError, match=message):
        counter.count(coins, COINS.exemplars, **options)
