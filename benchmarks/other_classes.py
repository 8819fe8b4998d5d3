"""Measures how often GeCo detects objects of a class other than the exemplars', on pairs of FSC147 val images.

python benchmarks/other_classes.py bundles/geco FSC147 [PAIRS]
"""

from __future__ import annotations

import sys

import numpy as np

import tallyrt
from tallyrt.core.boxes import shift_boxes
from tallyrt.datasets import read_dataset


def main(bundle_path: str, dataset_path: str, pair_count: str = "150") -> None:
    counter, samples, rng = tallyrt.load(bundle_path), read_dataset(dataset_path, "val"), np.random.default_rng(0)
    false_counts, total_counts, prompt_counts = list[int](), list[int](), list[float]()
    while len(total_counts) < int(pair_count):
        sample, distractor = (samples[index] for index in rng.choice(len(samples), 2))
        if sample.category == distractor.category:
            continue
        pixels, distractor_pixels, exemplars = sample.read_pixels(), distractor.read_pixels(), sample.exemplars[:3]
        is_on_left = len(total_counts) % 2 == 0
        # FSC147's images share one height.
        scene = np.hstack([pixels, distractor_pixels] if is_on_left else [distractor_pixels, pixels])
        left = 0 if is_on_left else distractor_pixels.shape[1]
        x = counter.count(scene, shift_boxes(exemplars, (left, 0)), refine="none").points[:, 0]
        false_counts.append(int(((x < left) | (x >= left + pixels.shape[1])).sum()))
        total_counts.append(len(x))
        prompt = counter.prompt(pixels, exemplars)
        prompt_counts.append(counter.count(distractor_pixels, prompt=prompt, refine="none").count)
    false_rates, total = np.divide(false_counts, np.maximum(total_counts, 1)), sum(total_counts)
    print(f"side by side: {sum(false_counts) / total:.1%} of {total} detections are in the other image")
    print(f"  of a pair's: mean {false_rates.mean():.1%}, under 10% in {np.mean(false_rates < 0.1):.0%} of pairs")
    print(
        f"a prompt on the other image: median count {np.median(prompt_counts):g}, mean {np.mean(prompt_counts):.1f}, "
        f"0 in {np.mean(np.equal(prompt_counts, 0)):.0%} of pairs"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
