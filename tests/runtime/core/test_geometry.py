"""Scales, tiles, boxes and masks, each compared with a naive implementation."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from tallyrt.core.boxes import compute_iou, compute_pooling_weights, normalize_exemplars, suppress_overlaps
from tallyrt.core.protocols import get_protocol
from tallyrt.core.result import Mask
from tallyrt.core.settings import GauNetSettings
from tallyrt.core.tiling import compute_scaled_size, measure_density_tiles, plan_density_tiles
from tallyrt.counters.geco import refinement
from tallyrt.counters.geco.scaled_image import ScaledImage
from tallyrt.errors import ImageError, PromptError
from tallyrt.outputs.formats import encode_mask_rle
from tallyrt_training.geco.config import PRESETS
from tallyrt_training.geco.model import prepare_network_input

TILED, RELEASE = (get_protocol(PRESETS[name].settings) for name in ("geco-tiny", "geco-h"))
RANDOM_GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


def generate_random_boxes(rng, count, side, max_box_side):
    corners = rng.uniform(0, side - max_box_side, (count, 2))
    return np.concatenate([corners, corners + rng.uniform(1, max_box_side, (count, 2))], axis=1)


@pytest.mark.parametrize(
    ("size", "exemplars", "scale", "side"),
    [
        ((512, 384), None, 2, 1024),
        ((512, 384), [(30, 30)], 2, 1024),
        ((512, 384), [(80, 60), (100, 80)], 1, 1024),
        ((512, 384), [(10, 30), (30, 12)], 3, 1536),
        ((512, 384), [(10, 30), (30, 13)], 2, 1024),
        ((512, 384), [(8, 8), (64, 64)], 80 / 36, 1536),
        ((512, 384), [(8, 8), (92, 92)], 1.6, 1024),
    ],
)
def test_release_protocol_selects_scale_and_tile_side(size, exemplars, scale, side):
    selected_scale = RELEASE.select_scale(size, exemplars and np.array(exemplars))
    assert selected_scale == pytest.approx(scale)
    assert [tile.size for tile in RELEASE.plan_tiles(compute_scaled_size(size, selected_scale))] == [(side, side)]


@given(st.integers(1, 4000), st.integers(1, 4000), RANDOM_GENERATORS)
def test_tile_cores_partition_the_image_with_halo(width, height, rng):
    tiles, points = TILED.plan_tiles((width, height)), rng.uniform(0, 1, (300, 2)) * (width, height)
    assert (sum(tile.contains_in_core(points).astype(int) for tile in tiles) == 1).all()
    for tile in tiles:
        assert set(tile.size) <= set(TILED.tile_sides)
        core_points = points[tile.contains_in_core(points)]
        assert (np.maximum(core_points - 39, 0) >= tile.origin).all()
        assert (np.minimum(core_points + 39, (width, height)) <= np.add(tile.origin, tile.size)).all()


@given(st.floats(0.51, 4), RANDOM_GENERATORS)
def test_scaled_image_matches_padded_bilinear_resize(scale, rng):
    pixels = rng.integers(256, size=(*rng.integers(20, 260, 2), 3), dtype=np.uint8)
    image = ScaledImage(TILED, pixels, scale)
    resized = F.interpolate(torch.tensor(pixels).permute(2, 0, 1)[None].double(), scale_factor=scale, mode="bilinear")
    if resized.shape[:1:-1] != image.size or resized.shape[2] == len(pixels) or resized.shape[3] == pixels.shape[1]:
        return  # PyTorch copies an axis whose length is unchanged, and rounds a product such as 99.9999999 down
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = (F.pad(resized.float(), (0, 640, 0, 640)) / 255 - mean) / std
    for tile in image.tiles:
        (x, y), (width, height) = tile.origin, tile.size
        inputs = {name: torch.tensor(array) for name, array in image.build_encoder_inputs(tile).items()}
        actual = prepare_network_input(**inputs)
        torch.testing.assert_close(actual, expected[..., y : y + height, x : x + width], atol=1e-4, rtol=0)


@given(st.integers(0, 120), RANDOM_GENERATORS)
def test_suppress_overlaps_matches_quadratic_nms(count, rng):
    boxes, scores = generate_random_boxes(rng, count, 150, 60), rng.random(count).round(1)
    kept = []
    for index in np.argsort(-scores, kind="stable"):
        if all(compute_iou(boxes[index], boxes[other]) <= 0.3 for other in kept):
            kept.append(index)
    assert suppress_overlaps(boxes, scores, 0.3).tolist() == kept


@given(RANDOM_GENERATORS)
def test_pooling_weights_match_roi_align(rng):
    features = torch.tensor(rng.normal(size=(1, 4, 8, 12)))
    (box,) = generate_random_boxes(rng, 1, 128, 100)
    samples = []
    for low, high, side in ((box[0], box[2], 192), (box[1], box[3], 128)):
        count = math.ceil((high - low) / 16)
        samples.append((low + (torch.arange(count) + 0.5) * (high - low) / count) / side * 2 - 1)
    grid = torch.stack(torch.meshgrid(*samples, indexing="xy"), dim=-1)[None].double()
    expected = F.grid_sample(features, grid, padding_mode="border", align_corners=False).mean(dim=(0, 2, 3))
    weights = compute_pooling_weights(box[None], (192, 128))[0]
    np.testing.assert_allclose(features.reshape(4, -1).numpy() @ weights, expected, atol=1e-4)


@given(st.floats(0, 4), RANDOM_GENERATORS)
def test_logits_to_boxes_matches_bounds_of_upsampled_masks(logit_offset, rng):
    logits = (rng.normal(size=(3, 12, 20)) - logit_offset).astype(np.float32)
    upsampled = (F.interpolate(torch.tensor(logits)[None], scale_factor=4, mode="bilinear")[0] > 0).numpy()
    expected = [Image.fromarray(mask).getbbox() or (0, 0, 0, 0) for mask in upsampled]
    np.testing.assert_array_equal(refinement.logits_to_boxes(logits), expected)


@given(st.integers(0, 150), st.booleans(), RANDOM_GENERATORS)
def test_plan_windows_gives_each_box_one_enclosing_window(count, full, rng):
    boxes, planned_indices = generate_random_boxes(rng, count, 384, 200), []
    for batch, cells, corners in refinement.plan_windows(boxes, (640, 384), full):
        planned_indices += batch.tolist()
        assert (cells[:, 0, 0] == corners[:, 1] // 16 * 40 + corners[:, 0] // 16).all()
        assert (boxes[batch, :2] >= corners).all()
        assert (boxes[batch, 2:] <= corners + np.multiply(cells.shape[:0:-1], 16)).all()
        assert not full or cells.shape[1:] == (24, 40)
    assert sorted(planned_indices) == list(range(count))


@pytest.mark.filterwarnings("ignore:__array__ implementation")
@given(RANDOM_GENERATORS)
def test_encode_mask_rle_matches_pycocotools(rng):
    (x, y), shape = rng.integers(2, size=2).tolist(), rng.integers(1, 5, size=2)
    mask = Mask(x, y, rng.random(shape) < 0.7)
    size = (x + int(shape[1]) + int(rng.integers(2)), y + int(shape[0]))
    encoded = coco_mask.frPyObjects(encode_mask_rle(mask, size), *size[::-1])
    assert encoded == coco_mask.encode(np.asfortranarray(mask.full(size), dtype=np.uint8))


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([(10, 10, 10, 30)], "empty"),
        ([(30, 30, 10, 10)], "empty"),
        ([(120, 10, 150, 30)], "outside the 100 x 80 image"),
        ([(-40, -40, -5, -5)], "outside"),
        ([(0.1, 0.1, 0.3, 0.3)], "pixels, not fractions"),
        ([(1, 2, 3)], "four"),
        ([(1, 2, float("nan"), 4)], "finite"),
        ([], "1 to 32"),
        ([(1, 1, 9, 9)] * 33, "not 33"),
        ("boxes", "numbers"),
    ],
)
def test_normalize_exemplars_rejects_invalid_boxes(boxes, message):
    with pytest.raises(PromptError, match=message):
        normalize_exemplars(boxes, (100, 80))


def test_scaled_image_rejects_image_over_pixel_limit():
    with pytest.raises(ImageError, match=r"2123\.37 megapixels of tiles.* limit is 700"):
        ScaledImage(TILED, np.broadcast_to(np.uint8(0), (10_000, 10_000, 3)), 4.0)


@given(st.tuples(st.integers(1, 9000), st.integers(1, 9000)))
def test_measure_tiles_matches_the_planned_tiles(size):
    settings, release_size = GauNetSettings(4, 2048, 128, 0.01), (size[0] % 1536 + 1, size[1] % 1536 + 1)
    for (tile_count, tile_area), tiles in (
        (TILED.measure_tiles(size), TILED.plan_tiles(size)),
        (RELEASE.measure_tiles(release_size), RELEASE.plan_tiles(release_size)),
        (measure_density_tiles(settings, size), plan_density_tiles(settings, size)),
    ):
        assert [math.prod(tile.size) for tile in tiles] == [tile_area] * tile_count


def test_normalize_exemplars_clips_boxes_to_image():
    assert normalize_exemplars((-3, 60, 20, 84), (100, 80)).tolist() == [[0, 60, 20, 80]]
