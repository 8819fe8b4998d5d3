"""Reading all of a map's peaks from a graph that has a fixed capacity and reports the true count."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyrt.backends.base import Backend
from tallyrt.core.encoded import Tensors


def read_all_peaks(backend: Backend, run_page: Callable[[int], Tensors], *output_names: str) -> list[NDArray[Any]]:
    """Return the peaks' flat indices, then each of `output_names`. `run_page(skip)` omits the first `skip` peaks."""
    pages, skip = [], 0
    while True:
        (peak_count,), *page = backend.read_outputs(run_page(skip), "count", "peaks", *output_names)
        pages.append([array[: peak_count - skip] for array in page])
        if (skip := skip + len(page[0])) >= peak_count:
            return [np.concatenate(parts) for parts in zip(*pages, strict=True)]
