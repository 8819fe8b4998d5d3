"""GauNet's counter: from pixels to a density map and its peaks."""

import math
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tallyrt.backends.base import Backend
from tallyrt.core.bundle import Bundle
from tallyrt.core.count_options import CountOptions
from tallyrt.core.density_maps import allocate_density_map, compute_peak_centroids, copy_tile_core
from tallyrt.core.encoded import Encoded, Tensors
from tallyrt.core.images import HostOrDevicePixels, ImageSource
from tallyrt.core.prompt import Prompt
from tallyrt.core.result import Result
from tallyrt.core.settings import GauNetSettings
from tallyrt.core.tiling import Tile, compute_scaled_size, crop_tile, measure_density_tiles, plan_density_tiles
from tallyrt.errors import PromptError
from tallyrt.utils.timing import Timings, record_time

from .base import Counter, wrap_for_single_use
from .pagination import read_all_peaks

_MIN_SCALE, _MAX_SCALE = 1 / 32, 8


class GauNetCounter(Counter):
    """Counts the kind of object that a GauNet was trained on."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        super().__init__(bundle, backend)
        assert isinstance(bundle.settings, GauNetSettings)
        self.settings = bundle.settings

    def prompt(self, image: ImageSource | Encoded, boxes: ArrayLike) -> Prompt:
        self._reject_exemplars()

    def adopt(self, prompt: Prompt, size: tuple[int, int]) -> Prompt:
        self._reject_exemplars()

    def validate_options(self, options: CountOptions, has_exemplars: bool) -> None:
        if has_exemplars:
            self._reject_exemplars()
        if options.masks:
            raise PromptError(f"{self.bundle.model} gives a density map and points, and no masks")
        if options.scale is not None and not _MIN_SCALE <= options.scale <= _MAX_SCALE:
            raise PromptError(f"scale must be from {_MIN_SCALE} to {_MAX_SCALE}, got {options.scale}")

    def compute_rates(self, pixels: HostOrDevicePixels) -> NDArray[Any]:
        """Return the density map before faint values become zero, for an image that fits one tile."""
        (tile,) = plan_density_tiles(self.settings, (pixels.shape[1], pixels.shape[0]))
        return self._backend.read_outputs(self._run_density_stage(pixels, tile), "rates")[0]

    def _reject_exemplars(self) -> NoReturn:
        raise PromptError(f"{self.bundle.model} counts what it was trained on: give no boxes or prompt")

    def _count_objects(
        self, image: ImageSource | Encoded, options: CountOptions, boxes: ArrayLike | None, prompt: Prompt | None
    ) -> Result:
        timings = Timings()
        with record_time(timings, "total"):
            with record_time(timings, "read"):
                encoded = wrap_for_single_use(image)
                scale = options.scale or 1.0
                size = compute_scaled_size(encoded.size, scale)
                encoded.begin_pass(math.prod(measure_density_tiles(self.settings, size)), scale)
                pixels = self._backend.prepare_image(encoded.pixels)
                if size != encoded.size:
                    pixels = np.asarray(Image.fromarray(np.asarray(pixels)).resize(size, Image.Resampling.BICUBIC))
            density, peaks = self._scan_tiles(encoded, pixels, options.threshold or self.settings.floor, timings)
            with record_time(timings, "peaks"):
                cell = (self.settings.cell * encoded.size[0] / size[0], self.settings.cell * encoded.size[1] / size[1])
                centroids, heights = compute_peak_centroids(density, peaks)
                points = np.minimum(centroids * cell, np.subtract(encoded.size, 0.5)).astype(np.float32)
        return Result(np.empty((0, 4), np.float32), heights, None, encoded.size, timings, density, cell, points)

    def _scan_tiles(
        self, encoded: Encoded, pixels: HostOrDevicePixels, floor: float, timings: Timings
    ) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """Return the whole map, joined from the tiles' cores, and the cells (x, y) of its peaks."""
        cell, size = self.settings.cell, (pixels.shape[1], pixels.shape[0])
        density, peaks = allocate_density_map(size, cell), []
        cache_key = (self._backend, math.prod(size) / math.prod(encoded.size))
        for tile in plan_density_tiles(self.settings, size):
            with record_time(timings, "density"):
                outputs = encoded.get_features(cache_key, tile, partial(self._run_density_stage, pixels, tile))
                encoded.release_features(cache_key, tile)
                (tile_density,) = self._backend.read_outputs(outputs, "density")
                copy_tile_core(density, tile_density, tile, cell)
            with record_time(timings, "peaks"):
                rows, columns = np.divmod(self._find_peaks(outputs, floor), tile_density.shape[1])
                corners = cell * np.stack([columns, rows], axis=1) + tile.origin
                peaks.append(corners[tile.contains_in_core(corners) & (corners < size).all(axis=1)] // cell)
        return density, np.concatenate(peaks)

    def _run_density_stage(self, pixels: HostOrDevicePixels, tile: Tile) -> Tensors:
        return self._backend.run("density", {"pixels": crop_tile(pixels, tile)})

    def _find_peaks(self, density_outputs: Tensors, floor: float) -> NDArray[Any]:
        def run_page(skip: int) -> Tensors:
            selection = {"floor": np.array([floor], np.float32), "skip": np.array([skip], np.int32)}
            return self._backend.run("peaks", {**density_outputs, **selection})

        return read_all_peaks(self._backend, run_page)[0]
