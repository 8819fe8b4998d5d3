"""GauNet's training targets, crops, loss and point matching."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from tallyrt.datasets import LabeledImage
from tallyrt_training.tasks.gaunet.calibration import count_point_matches
from tallyrt_training.tasks.gaunet.crops import CropSampler
from tallyrt_training.tasks.gaunet.targets import add_annotation_noise, build_density_target, compute_density_loss

SEEDS = st.integers(0, 9999)


def generate_sizes(max_side):
    return st.tuples(st.integers(1, max_side), st.integers(1, max_side))


@given(generate_sizes(300), st.sampled_from([1, 4, 8]), st.integers(0, 60), SEEDS)
def test_density_target_preserves_mass_of_points_on_and_beyond_borders(size, cell, count, seed):
    rng = np.random.default_rng(seed)
    corners = np.array([(0, 0), size, size, (0, size[1])])[:count]
    points = np.concatenate([corners, rng.uniform(-0.2, 1.2, (count, 2)) * size])
    target = build_density_target(points, size, cell)
    assert target.shape == (-(-size[1] // cell), -(-size[0] // cell)) and target.min() >= 0
    assert target.sum(dtype=float) == pytest.approx(len(points), abs=1e-4)


def test_density_target_is_centered_on_its_point():
    target = build_density_target(np.array([[61.0, 82.5]]), (128, 160), 4)
    y, x = (np.indices(target.shape) * 4 + 2).reshape(2, -1) @ target.ravel()
    assert (x, y) == pytest.approx((61, 82.5), abs=0.01)


def test_annotation_noise_has_fixed_length_and_uniform_direction():
    offsets = add_annotation_noise(np.full((2000, 2), 50.0), 16, np.random.default_rng(0)) - 50
    assert np.allclose(np.hypot(*offsets.T), 16) and np.abs(offsets.mean(axis=0)).max() < 1


@pytest.mark.parametrize("size", [(300, 200), (50, 90)])
def test_augmented_crops_stay_aligned_with_targets(tmp_path, size):
    image, points = Image.new("RGB", size), np.array([(x, y) for x in range(15, size[0] - 9, 40) for y in (20, 70)])
    for point in points.tolist():
        ImageDraw.Draw(image).circle(point, 6, "white")
    image.save(tmp_path / "dots.png")
    pixels, targets = CropSampler([LabeledImage(tmp_path / "dots.png", points)], 96, 1).sample_batch(
        40, np.random.default_rng(0)
    )
    assert targets.sum() > 40
    for crop, target in zip(pixels, torch.tensor(targets), strict=True):
        peaks = (target == torch.max_pool2d(target[None], 9, 1, 4)[0]) & (target > 0)
        assert (crop[peaks.numpy()] > 100).all()


def test_density_loss_is_minimal_at_target():
    target = torch.tensor(build_density_target(np.array([[20.0, 20], [40, 30]]), (64, 64), 4))[None]
    predictions = (target, 0.8 * target, 1.2 * target, target.roll(2, 1))
    target_loss, *other_losses = (compute_density_loss(prediction, prediction, target, 4) for prediction in predictions)
    assert target_loss == pytest.approx(0, abs=1e-4) and min(other_losses) > 0.1


def test_point_matching_is_one_to_one_within_radius():
    assert (
        count_point_matches(np.array([[0, 0], [3, 0], [50, 50], [90, 0]]), np.array([[1, 0], [50, 57], [90, 9]])) == 2
    )
