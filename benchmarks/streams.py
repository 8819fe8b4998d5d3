"""Measures the overhead of streaming a directory or a video, from listing the files to writing JSON Lines.

python benchmarks/streams.py BUNDLE [SECONDS]
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import tallyrt
from tallyrt.backends.system_info import describe_machine
from tallyrt.core.images import read_image
from tallyrt.outputs.formats import FORMATS
from tallyrt.outputs.resumable_file import open_resumable_file
from tallyrt.samples import COINS, render_crowd_scene
from tallyrt.streaming.frames import read_frames
from tallyrt.streaming.sources import list_sources
from tallyrt.streaming.video import open_video_writer

CASES = (("JPEG", (384, 304)), ("JPEG", (1920, 1080)), ("H.264", (1280, 720)))
ROUND_COUNT, MAX_FRAME_COUNT = 3, 200


def measure_stream_overhead(
    counter: tallyrt.Counter, codec: str, size: tuple[int, int], seconds: float, directory: Path
) -> str:
    """Return a table row. Rounds alternate between `count` in memory and the stream, so that drift affects both."""
    if counter.produces_density:
        pixels, prompt = render_crowd_scene(size), None
    else:
        coins = Image.fromarray(read_image(COINS.path))
        pixels = np.asarray(coins.resize(size))
        prompt = counter.prompt(pixels, np.multiply(COINS.exemplars, np.tile(np.divide(size, coins.size), 2)))
    counter.count(pixels, prompt=prompt)
    frame_seconds = counter.count(pixels, prompt=prompt).timings["total"] / 1000
    frame_count = int(np.clip(seconds / (2 * ROUND_COUNT * frame_seconds), 2, MAX_FRAME_COUNT))
    images = (np.roll(pixels, 2 * index, axis=1) for index in range(frame_count))
    if codec == "JPEG":
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / f"{index}.jpg", quality=90)
    else:
        with open_video_writer(directory / "video.mp4", size) as write_frame:
            for index, image in enumerate(images):
                write_frame(image, index / 25)
    decoded = [np.asarray(frame.image.pixels) for frame in read_frames(list_sources(directory)) if frame.image]
    output_format, model_ms, stream_ms = FORMATS["jsonl"]([""], {}), [], []
    for round_index in range(ROUND_COUNT):
        start = time.perf_counter()
        for image in decoded:
            counter.count(image, prompt=prompt)
        stream_start = time.perf_counter()
        with open_resumable_file(
            directory / f"{round_index}.jsonl", output_format.format_header(), {}, resume=False
        ) as output_file:
            for frame in tallyrt.stream(counter, directory, prompt=prompt):
                output_file.write(output_format.format_frame(frame), frame.source, frame.index)
        model_ms.append(1000 * (stream_start - start) / frame_count)
        stream_ms.append(1000 * (time.perf_counter() - stream_start) / frame_count)
    overheads = np.divide(stream_ms, model_ms) - 1
    overhead_text = f"{np.median(overheads):+.1%} ({overheads.min():+.1%} to {overheads.max():+.1%})"
    label = f"{codec}, {size[0]} x {size[1]}"
    return f"| {label} | {frame_count} | {median(model_ms):.1f} | {median(stream_ms):.1f} | {overhead_text} |"


def main(bundle_path: str, seconds: str = "45") -> None:
    counter, machine = tallyrt.load(bundle_path), describe_machine()
    print(f"{counter.bundle.model}, {counter.backend} in {counter.precision}, {machine['cores']} x {machine['cpu']}\n")
    print("| Source | Frames | Model, ms a frame | Stream, ms a frame | Added (range) |\n|---|---|---|---|---|")
    for codec, size in CASES:
        with tempfile.TemporaryDirectory() as directory:
            print(
                measure_stream_overhead(counter, codec, size, float(seconds) / len(CASES), Path(directory)), flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
