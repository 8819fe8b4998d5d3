"""Times GeCo with masks on mosaics of the coins photograph, up to 5,000 objects in 24 MP.

python benchmarks/mosaic.py bundles/geco
"""

from __future__ import annotations

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tallyrt
from tallyrt.core.images import read_image
from tallyrt.samples import COINS
from tallyrt_export.profiling.measure import get_peak_memory_mb

GRIDS = ((3, 7), (14, 15))  # rows and columns: the second has ten times the area


def count_mosaic(bundle_path: str, rows: int, columns: int) -> str:
    """Count a grid of randomly flipped copies of the photograph, and return a line of figures."""
    counter, coins, rng = tallyrt.load(bundle_path), read_image(COINS.path), np.random.default_rng(0)
    prompt = counter.prompt(coins, COINS.exemplars)
    flips = [coins, coins[::-1], coins[:, ::-1], coins[::-1, ::-1]]
    flip_indices = rng.integers(len(flips), size=(rows, columns))
    expected = np.array([counter.count(flip, prompt=prompt).count for flip in flips])[flip_indices].sum()
    mosaic = np.vstack([np.hstack([flips[index] for index in row]) for row in flip_indices])
    result = counter.count(mosaic, prompt=prompt, masks=True)
    return (
        f"{mosaic.size / 3e6:5.1f} MP: {result.count} objects, {expected} in its parts, "
        f"{result.timings['total'] / 1000:.1f} s, {get_peak_memory_mb():.0f} MB at most, "
        f"{sum(mask.pixels.nbytes for mask in result.masks or []) / 1e6:.0f} MB of masks"
    )


if __name__ == "__main__":
    for grid in GRIDS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # for its own peak memory
            print(pool.submit(count_mosaic, sys.argv[1], *grid).result())
