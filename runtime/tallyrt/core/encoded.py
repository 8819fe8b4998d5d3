"""An image with the features that have been computed for it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from .images import HostOrDevicePixels
from .settings import MAX_TILE_PIXELS
from .tiling import Size, Tile, validate_tile_pixels

Tensors = Mapping[str, Any]
"""NumPy arrays, or a back end's own tensors, by name."""

_MAX_CACHED_PIXELS = 16_000_000  # network pixels, at 42 bytes each for geco-tiny


class FeatureCache:
    """The features of an image's most recently used tiles. It is safe to call from several threads."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Hashable, Tile], Tensors] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        """The size of the cached features, on the host or the GPU."""
        with self._lock:
            return sum(_get_tensor_bytes(tensor) for entry in self._entries.values() for tensor in entry.values())

    def get_or_compute(self, key: Hashable, tile: Tile, compute: Callable[[], Tensors]) -> Tensors:
        """Return the features of `tile` under `key`, and call `compute` if they are not cached."""
        with self._lock:
            if (key, tile) not in self._entries:
                self._entries[key, tile] = compute()
            self._entries.move_to_end((key, tile))
            while sum(math.prod(cached_tile.size) for _, cached_tile in self._entries) > _MAX_CACHED_PIXELS:
                self._entries.popitem(last=False)
            return self._entries[key, tile]

    def remove(self, key: Hashable, tile: Tile) -> None:
        """Drop the features of `tile` under `key`, if they are cached."""
        self._entries.pop((key, tile), None)


@dataclass(frozen=True, eq=False, repr=False)
class Encoded:
    """Made by `Counter.encode`. The exemplars set the scale, so features are computed on first use and cached by scale.

    Without `retains_features`, a count drops each tile's features when it is done with them, so that a large image
    holds few tiles at a time. A pass of more than `max_tile_pixels` is refused. `on_work` is called before a pass or a
    tile's refinement, with its cost in tile pixels. `check_cancelled` is called before each tile and each batch of
    boxes. Both may block, or end the count by raising. `dataclasses.replace` gives a view with other values of these
    four and the same cache.

    It pickles as its pixels, without features or callbacks.
    """

    pixels: HostOrDevicePixels
    _: KW_ONLY
    retains_features: bool = True
    max_tile_pixels: float = MAX_TILE_PIXELS
    on_work: Callable[[int], None] | None = None
    check_cancelled: Callable[[], None] | None = None
    cache: FeatureCache = field(default_factory=FeatureCache)

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoded, (np.asarray(self.pixels),), {"retains_features": self.retains_features}

    @property
    def size(self) -> Size:
        """The image's (width, height)."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @property
    def nbytes(self) -> int:
        """The size of the pixels and the cached features, on the host or the GPU."""
        return self.pixels.nbytes + self.cache.nbytes

    def begin_pass(self, tile_pixels: int, scale: float) -> None:
        """Report a pass over `tile_pixels` at `scale`. Raises `WorkLimitError` if they exceed `max_tile_pixels`."""
        validate_tile_pixels(tile_pixels, self.size, scale, self.max_tile_pixels)
        self.report_work(tile_pixels)

    def report_work(self, tile_pixels: int) -> None:
        """Call `on_work`, if it is set."""
        if self.on_work:
            self.on_work(tile_pixels)

    def poll_cancellation(self) -> None:
        """Call `check_cancelled`, if it is set."""
        if self.check_cancelled:
            self.check_cancelled()

    def get_features(self, key: Hashable, tile: Tile, compute: Callable[[], Tensors]) -> Tensors:
        """Return the features of `tile` under `key`, and call `compute` if they are not cached."""
        self.poll_cancellation()
        return self.cache.get_or_compute(key, tile, compute)

    def release_features(self, key: Hashable, tile: Tile) -> None:
        """Note that a count is done with `tile`."""
        if not self.retains_features:
            self.cache.remove(key, tile)


def _get_tensor_bytes(tensor: Any) -> int:
    """ONNX Runtime's tensors give only their shape, and have at most four bytes a value."""
    return tensor.nbytes if hasattr(tensor, "nbytes") else 4 * math.prod(tensor.shape())
