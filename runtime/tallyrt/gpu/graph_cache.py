"""Decides which input shapes of a stage get a CUDA graph, and stores the graphs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Hashable

from tallyrt.errors import OutOfMemoryError, format_exception_message

RUNS_TO_REPLAY = 3
"""A shape runs directly, is captured on its second run, and replays from its third."""

_MAX_GRAPHS = 32
_MAX_SEEN_SHAPES = 256


class CudaGraphCache[Graph]:
    """One stage's graphs by input shapes. A capture is costly, so shapes must recur, and nothing is evicted."""

    def __init__(self, stage: str) -> None:
        self.graphs: dict[Hashable, Graph] = {}
        self._stage, self._seen_shapes = stage, set[Hashable]()
        self._enabled = os.environ.get("TALLYRT_CUDA_GRAPHS") != "0"

    def should_capture(self, shapes: Hashable) -> bool:
        """Record a run with `shapes`, which have no graph, and return whether to capture it."""
        recurs = shapes in self._seen_shapes
        if len(self._seen_shapes) >= _MAX_SEEN_SHAPES:
            self._seen_shapes.clear()
        self._seen_shapes.add(shapes)
        return self._enabled and recurs and len(self.graphs) < _MAX_GRAPHS

    def capture(self, shapes: Hashable, create_graph: Callable[[], Graph], error_type: type[Exception]) -> None:
        """Store `create_graph()` for `shapes`. If it raises `error_type`, log a warning and stop capturing.

        The run has already succeeded, so a failed capture costs only speed.
        """
        try:
            self.graphs[shapes] = create_graph()
        except OutOfMemoryError:
            raise
        except error_type as error:
            self._enabled = False
            logging.getLogger("tallyrt").warning(
                "the %s stage gets no CUDA graph: %s", self._stage, format_exception_message(error)
            )
