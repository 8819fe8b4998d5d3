"""Interactive latencies: a command in a new process, and a second prompt on the same image."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from PIL import Image

from tallyrt.core.bundle import ENGINE_CACHE_NAME, Bundle
from tallyrt.counters.base import Counter
from tallyrt.samples import COINS, render_crowd_scene
from tallyrt_export.profiling.config import BenchmarkTarget
from tallyrt_export.profiling.process import start_target_process

_RUN_COUNT = 5
_PROMPT_PAIR_COUNT = 30


def _time_command(*arguments: object) -> float:
    """Return the seconds that `tallyrt` takes with `arguments`, in a new process."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tallyrt", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def measure_cold_starts(bundle: Bundle) -> dict[str, float]:
    """Return the seconds of the first `tallyrt count` on an empty cache, of later ones, and of `--help`."""
    with TemporaryDirectory() as directory:
        bundle_copy = shutil.copytree(
            bundle.path, Path(directory, "bundle"), ignore=shutil.ignore_patterns(ENGINE_CACHE_NAME)
        )
        arguments: list[object] = [COINS.path, "--masks", "--box", ",".join(map(str, COINS.exemplars[0]))]
        if bundle.produces_density:
            Image.fromarray(render_crowd_scene()).save(image_path := Path(directory, "crowd.jpg"))
            arguments = [image_path]
        first, *later = (_time_command("count", *arguments, "--model", bundle_copy) for _ in range(_RUN_COUNT + 1))
    return {
        "first_count": first,
        "count": median(later),
        "help": median(_time_command("--help") for _ in range(_RUN_COUNT)),
    }


def _time_two_prompts(counter: Counter, refine: str) -> dict[str, float]:
    """Return the median milliseconds of a first and a second prompt on one encoded image."""
    times, masks = [], refine != "none"
    for _ in range(_PROMPT_PAIR_COUNT + 1):
        encoded = counter.encode(COINS.path)
        prompts = (COINS.exemplars, COINS.exemplars[:2])  # at the same scale
        times.append([counter.count(encoded, boxes, masks=masks, refine=refine).timings for boxes in prompts])
    first, second = (median(run["total"] for run in runs) for runs in zip(*times[1:], strict=True))
    return {"first_ms": first, "second_ms": second}


def measure_second_prompt(target: BenchmarkTarget) -> dict[str, dict[str, float]]:
    """Time two prompts on one image with `target`, with and without masks."""
    with start_target_process(target) as call:
        return {"masks": call(_time_two_prompts, "window"), "boxes only": call(_time_two_prompts, "none")}
