"""The workloads that each model is timed on."""

from __future__ import annotations

import numpy as np

from tallyrt.core.boxes import get_box_sizes, shift_boxes
from tallyrt.core.bundle import Bundle
from tallyrt.samples import render_crowd_scene
from tallyrt_export.profiling.measure import Workload
from tallyrt_export.profiling.scenes import SCENE_SIDE, render_coin_scene, render_profile_scene

_FRAME_SIZES = {"VGA": (640, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}


def build_cases(bundle: Bundle) -> dict[str, Workload]:
    """Return the workloads for the model of `bundle`, by title. The first is the headline."""
    if bundle.produces_density:
        crowds = {f"{count:,} people, 1024 x 768": render_crowd_scene(people=count) for count in (100, 10, 1000)}
        frames = {f"400 people, {name}": render_crowd_scene(size) for name, size in _FRAME_SIZES.items()}
        return {name: Workload(pixels) for name, pixels in (crowds | frames).items()}
    pixels, exemplars, boxes = render_profile_scene()
    cases = {"100 boxes, 640 x 640": Workload(pixels, exemplars, boxes)}
    if bundle.settings.protocol == "release":  # its input is one square, whatever the image's size
        return cases
    ten_boxes = np.concatenate([exemplars, [box for box in boxes if box.tolist() not in exemplars.tolist()][:7]])
    cases["10 objects, 640 x 640"] = Workload(*render_coin_scene(ten_boxes, (SCENE_SIDE, SCENE_SIDE)))
    cases["1,000 objects, 3200 x 1280"] = Workload(np.tile(pixels, (2, 5, 1)), exemplars)
    for name, size in _FRAME_SIZES.items():
        spread_boxes = shift_boxes(boxes, np.floor(boxes[:, :2] * np.maximum(np.divide(size, SCENE_SIDE) - 1, 0)))
        spread_boxes = spread_boxes[(spread_boxes[:, :2] + get_box_sizes(spread_boxes) <= size).all(axis=1)]
        cases[f"{len(spread_boxes)} objects, {name}"] = Workload(*render_coin_scene(spread_boxes, size))
    return cases
