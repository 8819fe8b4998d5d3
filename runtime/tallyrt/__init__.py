"""Count objects from a few examples, and people in crowds."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error

if TYPE_CHECKING:
    from .core.encoded import Encoded
    from .core.images import DeviceImage
    from .core.prompt import Prompt
    from .core.regions import Region, load_regions
    from .core.result import Mask, Result
    from .counters.base import Counter
    from .loading import load
    from .outputs.frame import Frame
    from .outputs.overlay import draw_overlay
    from .streaming.frames import stream
    from .streaming.ray_job import stream_on_ray

__all__ = [
    "Counter",
    "DeviceImage",
    "Encoded",
    "Error",
    "Frame",
    "Mask",
    "Prompt",
    "Region",
    "Result",
    "draw_overlay",
    "load",
    "load_regions",
    "stream",
    "stream_on_ray",
]

_MODULES = {
    "Counter": "counters.base",
    "DeviceImage": "core.images",
    "load": "loading",
    "Encoded": "core.encoded",
    "draw_overlay": "outputs.overlay",
    "Prompt": "core.prompt",
    "Mask": "core.result",
    "Result": "core.result",
    "Frame": "outputs.frame",
    "Region": "core.regions",
    "load_regions": "core.regions",
    "stream": "streaming.frames",
    "stream_on_ray": "streaming.ray_job",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `tallyrt --help` does not load NumPy."""
    if name not in _MODULES:
        raise AttributeError(f"module 'tallyrt' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
