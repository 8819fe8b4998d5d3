"""Counting image files as a Ray Data job, with one model in each actor."""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tallyrt.backends.system_info import describe_machine
from tallyrt.core.count_options import CountOptions
from tallyrt.counters.base import Counter
from tallyrt.errors import Error, format_exception_message
from tallyrt.outputs.frame import Frame

from .frames import FrameCounter, FrameGenerator, Prompts, read_frames
from .ray_cluster import connect_to_ray
from .sources import Sources, is_video, list_sources, redact_url

_MAX_IMAGES_PER_BLOCK = 16  # a block is one task, and is counted again if its worker dies
_MIN_BLOCKS_PER_WORKER = 4
_DEFAULT_THREADS_PER_WORKER = 4


def stream_on_ray(
    counter: Counter,
    sources: Sources,
    *,
    prompt: Prompts = None,
    workers: int | None = None,
    threads: int | None = None,
    **options: Any,
) -> FrameGenerator:
    """Count image files on Ray, and yield the frames that `stream` would, in the same order but without their pixels.

    Each of `workers` actors, by default as many as fit, has `threads` CPUs, and a GPU if `counter` runs on one. It
    loads `counter`'s bundle with its back end and precision. Every node must see the bundle and the files at one path.
    """
    frame_counter = FrameCounter(counter, prompt, CountOptions(**options))
    return count_on_ray(frame_counter, list_sources(sources), workers, threads)


def count_on_ray(
    frame_counter: FrameCounter, files: list[str], workers: int | None, threads: int | None
) -> FrameGenerator:
    """Count `files` as `stream_on_ray` does. Invalid arguments raise `Error` at the call, before Ray starts."""
    if video := next(filter(is_video, files), None):
        raise Error(f"a Ray job counts image files, and {redact_url(video)} is a video: count it without Ray")
    for name, value in (("workers", workers), ("threads", threads)):
        if value is not None and value < 1:
            raise Error(f"{name} must be at least 1 for a Ray job, got {value}")
    return _run_ray_job(frame_counter, files, workers, threads)


def _run_ray_job(
    frame_counter: FrameCounter, files: list[str], workers: int | None, threads: int | None
) -> FrameGenerator:
    if not files:
        return
    local_cpu_count = max(describe_machine()["cores"], (workers or 1) * (threads or 1))
    with connect_to_ray(local_cpu_count) as ray:
        workers, threads = _select_pool_size(ray, frame_counter.counter.on_gpu, workers, threads)
        dataset = _build_dataset(ray, frame_counter, files, min(len(files), workers), threads)
        try:
            for batch in dataset.iter_batches(batch_size=None):
                for outcome in map(pickle.loads, batch["outcome"]):
                    if isinstance(outcome, Error):
                        raise outcome
                    yield outcome
        except Error:
            raise
        except Exception as error:  # Ray's errors share no base class
            raise Error(f"the Ray job failed: {format_exception_message(error)}") from error


def _select_pool_size(ray: Any, on_gpu: bool, workers: int | None, threads: int | None) -> tuple[int, int]:
    """Return `workers` and `threads`, with each None replaced by what fits the cluster."""
    cpu_count, gpu_count = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
    max_node_cpu_count = max(int(node["Resources"].get("CPU", 1)) for node in ray.nodes())
    min_worker_count = workers or (max(1, gpu_count) if on_gpu else 1)
    threads = threads or max(1, min(_DEFAULT_THREADS_PER_WORKER, max_node_cpu_count, cpu_count // min_worker_count))
    return workers or max(1, gpu_count if on_gpu else cpu_count // threads), threads


def _build_dataset(ray: Any, frame_counter: FrameCounter, files: list[str], workers: int, threads: int) -> Any:
    """Return a lazy, ordered Ray dataset whose `outcome` column has a pickled `Frame` or `Error` for each file."""
    counter = frame_counter.counter
    load_counter = partial(counter.get_loader(), threads=threads, device=None)  # an actor sees only its own GPU
    # The paths are bytes, because Arrow rejects a string that is not UTF-8.
    items = [{"path": os.fsencode(Path(file).absolute()), "name": os.fsencode(file)} for file in files]
    block_count = max(math.ceil(len(files) / _MAX_IMAGES_PER_BLOCK), min(len(files), _MIN_BLOCKS_PER_WORKER * workers))
    dataset = ray.data.from_items(items, override_num_blocks=block_count).map_batches(
        _CountActor,
        batch_size=len(files) // block_count,  # Ray requires one with num_gpus, and a larger one would merge blocks
        fn_constructor_args=(load_counter, frame_counter.prompts, frame_counter.options),
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=threads,
        num_gpus=int(counter.on_gpu),
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
    return dataset


class _CountActor:
    """Counts batches of files. It returns an `Error` as a value, because Ray would wrap it in a long traceback."""

    def __init__(self, load_counter: Callable[[], Counter], prompts: Prompts, options: CountOptions) -> None:
        self._load_counter, self._prompts, self._options = load_counter, prompts, options
        self._frame_counter: FrameCounter | None = None

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        paths, names = ([os.fsdecode(bytes(item)) for item in batch[column]] for column in ("path", "name"))
        try:
            if self._frame_counter is None:
                self._frame_counter = FrameCounter(self._load_counter(), self._prompts, self._options)
            frames = [
                _restore_source_name(self._frame_counter.count_frame(frame), name)
                for frame, name in zip(read_frames(paths), names, strict=True)
            ]
        except Error as error:
            return {"outcome": [pickle.dumps(error)] * len(paths)}
        return {"outcome": [pickle.dumps(frame) for frame in frames]}


def _restore_source_name(frame: Frame, name: str) -> Frame:
    """Return `frame` without its pixels, and with the caller's `name` for its source.

    An actor reads by the absolute path, because it has another working directory.
    """
    return replace(frame, source=name, image=None, error=frame.error and frame.error.replace(frame.source, name))
