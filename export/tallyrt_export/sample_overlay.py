"""Counting a sample image with a new bundle, and saving the overlay."""

from __future__ import annotations

from pathlib import Path

import tallyrt
from tallyrt.core.images import ImageSource
from tallyrt.outputs.overlay_png import is_overlay_png, save_overlay_png
from tallyrt.outputs.paths import generate_numbered_paths, select_output_path
from tallyrt.samples import COINS, render_crowd_scene


def write_sample_overlay(counter: tallyrt.Counter, output_directory: Path) -> tuple[tallyrt.Result, Path]:
    """Count a sample image and save its overlay. Return the result and the overlay's path.

    GeCo counts a photograph of coins, and GauNet a collage of 400 portraits. The name is numbered if a file other
    than an earlier overlay has it.
    """
    is_density = counter.produces_density
    image: ImageSource = render_crowd_scene() if is_density else COINS.path
    boxes = COINS.exemplars if counter.supports_exemplars else None  # zero-shot weights take none
    result = counter.count(image, boxes, masks=not is_density)
    preferred_path = output_directory / f"{'crowd' if is_density else 'coins'}-overlay.png"
    path = select_output_path(generate_numbered_paths(preferred_path), is_overlay_png)
    save_overlay_png(tallyrt.draw_overlay(image, result, boxes), path)
    return result, path
