"""The scenes that GeCo is timed on."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tallyrt.core.boxes import Boxes, get_box_sizes
from tallyrt.core.images import Pixels
from tallyrt.core.tiling import Size
from tallyrt.samples import COINS

_PUBLISHED_BOXES_PATH = Path(__file__).parents[1] / "samples" / "profile_boxes.json"
SCENE_SIDE = 640
_EXEMPLAR_SIDE = 40


def render_coin_scene(boxes: Boxes, size: Size) -> tuple[Pixels, Boxes]:
    """Return an image of `size` with a photographed coin pasted into each of `boxes`, and three exemplars."""
    scene, integer_boxes = Image.new("L", size, 60), boxes.astype(int)
    with Image.open(COINS.path) as photograph:
        for index, (box, sides) in enumerate(
            zip(integer_boxes.tolist(), get_box_sizes(integer_boxes).tolist(), strict=True)
        ):
            coin_mask = Image.new("L", sides)
            ImageDraw.Draw(coin_mask).ellipse((0, 0, sides[0] - 1, sides[1] - 1), fill=255)
            scene.paste(photograph.resize(sides, box=COINS.exemplars[index % 3]), box[:2], coin_mask)
    exemplars = integer_boxes[
        np.argsort(np.abs(get_box_sizes(integer_boxes)[:, 0] - _EXEMPLAR_SIDE), kind="stable")[:3]
    ]
    return np.asarray(scene.convert("RGB")), exemplars.astype(float)


def render_profile_scene() -> tuple[Pixels, Boxes, Boxes]:
    """Return the image and exemplars of the coin scene for the 100 published boxes, and those boxes."""
    boxes = np.array(json.loads(_PUBLISHED_BOXES_PATH.read_bytes()), dtype=float)
    return *render_coin_scene(boxes, (SCENE_SIDE, SCENE_SIDE)), boxes
