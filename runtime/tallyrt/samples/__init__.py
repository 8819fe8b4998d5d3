"""Sample photographs for verifying exports and engines, and a synthetic crowd scene."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from tallyrt.core.images import Pixels

_SAMPLE_DIRECTORY = Path(__file__).parent


@dataclass(frozen=True)
class SampleImage:
    """A packaged image, with exemplar boxes (x1, y1, x2, y2)."""

    path: Path
    exemplars: tuple[tuple[int, int, int, int], ...]

    @property
    def objects(self) -> list[list[int]]:
        """The boxes of 24 of its objects, model-labeled by geco-tiny."""
        return json.loads((_SAMPLE_DIRECTORY / "objects.json").read_bytes())[self.path.name]


COINS = SampleImage(_SAMPLE_DIRECTORY / "coins.png", ((305, 16, 365, 72), (317, 106, 356, 145), (276, 239, 326, 289)))
GALAXIES = SampleImage(_SAMPLE_DIRECTORY / "galaxies.jpg", ((74, 95, 98, 118), (69, 292, 92, 314), (7, 140, 35, 166)))


def render_crowd_scene(size: tuple[int, int] = (1024, 768), people: int = 400) -> Pixels:
    """Return an image of `size` (width, height) with `people` copies of one portrait, smaller toward the top."""
    rng, (width, height) = np.random.default_rng(0), size
    scene = Image.new("RGB", size, (70, 66, 62))
    depths = np.sort(rng.random(people)) ** 1.6
    with Image.open(_SAMPLE_DIRECTORY / "portrait.png") as portrait:
        for depth in depths.tolist():
            side = round((1.1 + 2.2 * depth) * (width * height / people) ** 0.5 / 2)
            person = ImageOps.contain(portrait, (side, 2 * side))
            person = ImageOps.mirror(person) if rng.random() < 0.5 else person
            person = ImageEnhance.Color(person).enhance(rng.uniform(0.1, 1))
            person = ImageEnhance.Brightness(person).enhance(rng.uniform(0.6, 1.1))
            corner = round(rng.random() * (width - side)), round(depth * (height - side))
            scene.paste(person, corner, person)
    return np.asarray(scene)
