"""Calibration images, and the statistics of a graph's activations on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tallyrt.backends.cpu_features import import_openvino
from tallyrt.core.encoded import Tensors
from tallyrt.core.images import Pixels, read_image
from tallyrt.core.protocols import SAM_INPUT_SIDE, get_protocol
from tallyrt.core.settings import GauNetSettings, GeCoSettings
from tallyrt.core.tiling import crop_tile, plan_density_tiles
from tallyrt.counters.geco.scaled_image import ScaledImage
from tallyrt.errors import ExportError
from tallyrt.samples import render_crowd_scene
from tallyrt.streaming.sources import Sources, is_video, list_sources

_SAMPLE_DIRECTORY = Path(__file__).parents[2] / "samples"
_MAX_USER_IMAGES = 16


@dataclass(frozen=True)
class ChannelStatistics:
    """The statistics of one activation over the calibration images. Each array has an element for each channel."""

    min: NDArray[Any]
    max: NDArray[Any]
    mean: NDArray[Any]
    variance: NDArray[Any]


def _build_collage(side: int, repeats: int) -> Pixels:
    """Return the six sample photographs as squares of `side` in a 3 x 2 grid, tiled `repeats` times each way."""
    photographs = (Image.fromarray(read_image(path)) for path in sorted(_SAMPLE_DIRECTORY.glob("*.jpg")))
    squares = [np.asarray(ImageOps.fit(photograph, (side, side))) for photograph in photographs]
    return np.tile(np.vstack([np.hstack(squares[:3]), np.hstack(squares[3:])]), (repeats, repeats, 1))


def load_calibration_images(settings: GeCoSettings | GauNetSettings, user_sources: Sources | None) -> list[Pixels]:
    """Return the built-in samples, followed by up to 16 evenly spaced images of `user_sources`.

    The samples are always included, so that a uniform set of user images cannot narrow the ranges. They vary in scale
    and tone, and none is among the images that an export is verified on.
    """
    collage = _build_collage(320, 1)
    enlarged = Image.fromarray(collage).resize((500, 500), Image.Resampling.BICUBIC, (240, 200, 440, 400))
    inverted = 255 - collage[::-1][100:560, 200:700]
    on_black = 255 * (_build_collage(40, 4).mean(axis=2) / 255) ** 5
    on_white = 255 - 255 * (_build_collage(90, 2) / 255) ** 3
    variants = [read_image(np.asarray(image, np.uint8)) for image in (enlarged, inverted, on_black, on_white)]
    people_counts = (60, 300, 1200) if isinstance(settings, GauNetSettings) else (100,)
    crowds = [render_crowd_scene((512, 384), people) for people in people_counts]
    images = [collage, _build_collage(64, 3), *variants, *crowds]
    if user_sources is not None:
        if not (paths := [source for source in list_sources(user_sources) if not is_video(source)]):
            raise ExportError(f"calibration needs still images, but {user_sources} has none")
        images += [read_image(path) for path in paths[:: math.ceil(len(paths) / _MAX_USER_IMAGES)]]
    return images


def generate_stage_inputs(settings: GeCoSettings | GauNetSettings, images: Sequence[Pixels]) -> Iterator[Tensors]:
    """Yield the first stage's inputs for at most two tiles from the middle of each image."""
    for pixels in images:
        if isinstance(settings, GauNetSettings):
            tiles = plan_density_tiles(settings, (pixels.shape[1], pixels.shape[0]))
            yield {"pixels": crop_tile(pixels, tiles[len(tiles) // 2])}
        else:
            scaled = ScaledImage(get_protocol(settings), pixels, min(1.0, SAM_INPUT_SIDE / max(pixels.shape)))
            middle = (len(scaled.tiles) - 1) // 2
            yield from map(scaled.build_encoder_inputs, scaled.tiles[middle : middle + 2])


def collect_statistics(
    graph_path: Path, channel_axes: dict[str, int], inputs: Iterable[Tensors]
) -> dict[str, ChannelStatistics]:
    """Run a graph on `inputs`, and return the statistics of each activation that `channel_axes` names.

    The reductions are added to the graph, so that no large activation outlives its layer.
    """
    openvino = import_openvino()
    core, op = openvino.Core(), openvino.opset13
    graph, reductions = core.read_model(graph_path), []
    ports = {name: port for node in graph.get_ops() for port in node.outputs() for name in port.get_names()}
    for name, channel_axis in channel_axes.items():
        port = ports[name]
        other_axes = np.delete(np.arange(len(port.get_partial_shape())), channel_axis)
        reductions += [reduce(port, other_axes) for reduce in (op.reduce_min, op.reduce_max, op.reduce_mean)]
        reductions.append(op.reduce_mean(op.multiply(port, port), other_axes))
    input_names = [port.any_name for port in graph.inputs]
    probe = openvino.Model(reductions, graph.get_parameters())
    compiled = core.compile_model(probe, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    runs = [list(compiled([tensors[name] for name in input_names]).values()) for tensors in inputs]
    statistics = {}
    for index, name in enumerate(channel_axes):
        by_run = np.array([run[4 * index : 4 * index + 4] for run in runs], float)
        minima, maxima, means, mean_squares = by_run.swapaxes(0, 1)
        mean = means.mean(axis=0)
        variance = np.maximum(mean_squares.mean(axis=0) - mean**2, 0)
        statistics[name] = ChannelStatistics(minima.min(axis=0), maxima.max(axis=0), mean, variance)
    return statistics
