"""GeCo against the segment-anything package's ViT-B in eager fp32, whose random weights run as fast as trained ones."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tallyrt.core.boxes import Boxes
from tallyrt.core.images import Pixels, read_image
from tallyrt.samples import COINS
from tallyrt_export.profiling.config import BenchmarkTarget
from tallyrt_export.profiling.measure import Workload, detect_unrefined_boxes, measure_latency
from tallyrt_export.profiling.process import start_target_process
from tallyrt_export.profiling.scenes import render_profile_scene

_ROUND_COUNT = 3


def _build_sam_vit_b() -> Any:
    """Return SAM. It skips the package's `__init__`, which imports torchvision for helpers that are not timed."""
    if (spec := find_spec("segment_anything")) is None:
        raise SystemExit("this benchmark needs tallyrt's `bench` extra")
    sys.modules[spec.name] = module_from_spec(spec)
    return import_module("segment_anything.build_sam").build_sam_vit_b()


@torch.inference_mode()
def _segment_boxes(sam: Any, pixels: Pixels, boxes: Boxes, embedding: Any = None) -> Any:
    """Segment as `SamPredictor` does, one box at a time, which is its fastest on a CPU. Return the embedding."""
    scale = sam.image_encoder.img_size / max(pixels.shape)
    size = [round(side * scale) for side in pixels.shape[:2]]
    if embedding is None:
        image = F.interpolate(torch.tensor(pixels).permute(2, 0, 1)[None].float(), size, mode="bilinear")
        embedding = sam.image_encoder(sam.preprocess(image))
    for box in torch.tensor(boxes * scale).float().split(1):
        sparse, dense = sam.prompt_encoder(None, box, None)
        logits, _ = sam.mask_decoder(embedding, sam.prompt_encoder.get_dense_pe(), sparse, dense, False)
        sam.postprocess_masks(logits, size, pixels.shape[:2]).gt(sam.mask_threshold)
    return embedding


def _measure_ms(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start)


def compare_with_segment_anything(target: BenchmarkTarget) -> dict[str, dict[str, float]]:
    """Return the median milliseconds of `target` and of SAM: for a whole image, and for the refinement of one box."""
    torch.set_num_threads(target.threads)
    sam, coins = _build_sam_vit_b(), read_image(COINS.path)
    scene, scene_exemplars, scene_boxes = render_profile_scene()
    coins_workload = Workload(coins, np.array(COINS.exemplars, float), runs=10)
    scene_workload = Workload(scene, scene_exemplars, scene_boxes, runs=5)
    rounds = []
    with start_target_process(target) as call:
        call(measure_latency, coins_workload)  # a warm-up
        coin_boxes = call(detect_unrefined_boxes, coins_workload)
        embedding = _segment_boxes(sam, coins, coin_boxes)
        for _ in range(_ROUND_COUNT):
            image_ms = call(measure_latency, coins_workload)[0]["ms"]["total"]["p50"]
            sam_image_ms = _measure_ms(lambda: _segment_boxes(sam, coins, coin_boxes))
            box_ms = call(measure_latency, scene_workload)[0]["ms"]["refiner"]["p50"] / len(scene_boxes)
            sam_box_ms = _measure_ms(lambda: _segment_boxes(sam, scene, scene_boxes, embedding)) / len(scene_boxes)
            rounds.append((image_ms, sam_image_ms, box_ms, sam_box_ms))
    image_ms, sam_image_ms, box_ms, sam_box_ms = map(median, zip(*rounds, strict=True))
    return {
        f"coins.png, with masks for its {len(coin_boxes)} objects": {"ms": image_ms, "their_ms": sam_image_ms},
        "Refinement, for each of the 100 boxes": {"ms": box_ms, "their_ms": sam_box_ms},
    }
