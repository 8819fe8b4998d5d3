"""Augmented training crops."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tallyrt.core.images import Pixels
from tallyrt.datasets import LabeledImage

from .targets import build_density_target

_SCALE_RANGE = (0.7, 1.45)
_BLANK_PROBABILITY = 0.03
_GRAYSCALE_PROBABILITY = 0.12


class CropSampler:
    """Samples augmented square crops of `side` pixels, and their density targets with cells of `cell` pixels."""

    def __init__(self, samples: list[LabeledImage], side: int, cell: int) -> None:
        self.samples, self.side, self.cell = samples, side, cell
        # Most of the error is in crowded images, so they are sampled more often.
        weights = np.sqrt([len(sample.points) + 10 for sample in samples])
        self.probabilities = weights / weights.sum()

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> tuple[Pixels, NDArray[np.float32]]:
        """Return random pixels [batch_size, side, side, 3] and their targets [batch_size, side / cell, side / cell]."""
        crops = [
            self._generate_blank_crop(rng) if rng.random() < _BLANK_PROBABILITY else self._sample_crop(rng)
            for _ in range(batch_size)
        ]
        targets = [build_density_target(points, (self.side, self.side), self.cell) for _, points in crops]
        return np.stack([pixels for pixels, _ in crops]), np.stack(targets)

    def _sample_crop(self, rng: np.random.Generator) -> tuple[Pixels, NDArray[Any]]:
        """Return the pixels and points of a randomly scaled, color-jittered and flipped crop, zero-padded to `side`."""
        sample = self.samples[rng.choice(len(self.samples), p=self.probabilities)]
        image = Image.fromarray(sample.read_pixels())
        scale = np.exp(rng.uniform(*np.log(_SCALE_RANGE)))
        source_size = np.minimum(self.side / scale, image.size)
        # The corner is sampled beyond the borders and then clamped. Otherwise few crops would touch a border.
        top_left = np.clip(rng.uniform(-source_size / 4, image.size - source_size * 3 / 4), 0, image.size - source_size)
        bottom_right = np.minimum(top_left + source_size, image.size)
        width, height = np.maximum(np.round(source_size * scale), 1).astype(int).tolist()
        resized = image.resize((width, height), Image.Resampling.BICUBIC, (*top_left, *bottom_right))
        pixels = _jitter_color(resized, rng)
        points = np.clip(sample.points, 0, np.array(image.size) - 1e-3)
        is_inside = ((points >= top_left) & (points < bottom_right)).all(axis=1)
        points = (points[is_inside] - top_left) * (width, height) / source_size
        if rng.random() < 0.5:
            pixels, points = pixels[:, ::-1], points * (-1, 1) + (width, 0)
        return np.pad(pixels, ((0, self.side - height), (0, self.side - width), (0, 0))), points

    def _generate_blank_crop(self, rng: np.random.Generator) -> tuple[Pixels, NDArray[Any]]:
        """Return a crop with no points, like a covered lens, a wall or the sky: smooth, with optional sensor noise."""
        grid_side = rng.choice([1, 1, 2, 4])
        colors = np.clip(rng.uniform(-60, 315, (grid_side, grid_side, rng.choice([1, 3]))), 0, 255).astype(np.uint8)
        color_grid = Image.fromarray(colors * np.ones(3, np.uint8))
        background = color_grid.resize((self.side, self.side), Image.Resampling.BICUBIC)
        noise = rng.normal(0, rng.choice([0, 0, 3, 10, 40]), (self.side, self.side, rng.choice([1, 3])))
        return np.clip(np.asarray(background) + noise, 0, 255).astype(np.uint8), np.empty((0, 2))


def _jitter_color(image: Image.Image, rng: np.random.Generator) -> Pixels:
    """Apply a random gamma and gain, and sometimes convert to grayscale."""
    if rng.random() < _GRAYSCALE_PROBABILITY:
        image = image.convert("L").convert("RGB")
    gamma, gain = np.exp(rng.uniform(-0.25, 0.25)), rng.uniform(0.85, 1.15)
    levels = np.linspace(0, 1, 256) ** gamma * gain
    lookup_table = np.clip(255 * levels, 0, 255).round().astype(int).tolist()
    return np.asarray(image.point(lookup_table * 3))
