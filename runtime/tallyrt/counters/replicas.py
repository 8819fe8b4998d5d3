"""A second instance of a model, so that a short count does not wait for a long count's current stage."""

from collections.abc import Callable
from copy import copy

from tallyrt.backends.base import Backend
from tallyrt.core.encoded import Tensors

from .base import Counter


def load_replica(counter: Counter) -> Counter | None:
    """Load `counter` again if its back end serializes the calls of a stage, which only OpenVINO does."""
    return counter.loader(use_cache=False) if counter.loader and counter.backend == "openvino" else None


def route_to_replica(counter: Counter, replica: Counter, uses_replica: Callable[[], bool]) -> Counter:
    """Return a copy of `counter` that runs a stage on `replica` whenever `uses_replica()` in the calling thread."""
    routed_counter = copy(counter)
    routed_counter._backend = _RoutingBackend(counter._backend, replica._backend, uses_replica)
    return routed_counter


class _RoutingBackend(Backend):
    """Dispatches to one of two equal back ends. Their tensors are NumPy arrays, so a count may switch at any stage."""

    def __init__(self, primary: Backend, replica: Backend, uses_replica: Callable[[], bool]) -> None:
        self.name, self.precision = primary.name, primary.precision
        self._primary, self._replica, self._uses_replica = primary, replica, uses_replica

    def run(self, stage: str, inputs: Tensors) -> Tensors:
        return (self._replica if self._uses_replica() else self._primary).run(stage, inputs)
