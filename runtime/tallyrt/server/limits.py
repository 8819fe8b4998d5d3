"""The resource limits and timeouts of a server."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tallyrt.core.settings import MAX_TILE_PIXELS
from tallyrt.errors import Error


@dataclass(frozen=True)
class Limits:
    """The first seven fields are flags of `tallyrt serve`. Raises `Error` for a value that is out of range."""

    workers: int = 1
    queue: int = 16
    cache_mb: float = 1500.0
    max_upload_mb: float = 1000.0
    max_megapixels: float = 178.0  # Pillow's limit
    max_tile_megapixels: float = 250.0
    """The budget of one pass, with overlap and padding. It admits a photograph of `max_megapixels` at a scale of 1."""
    count_timeout_seconds: float = 600.0
    """How long a request may run. The time that it waits for others is excluded."""
    stall_timeout_seconds: float = 15.0
    """How far an upload may fall behind the minimum transfer rate."""
    shutdown_timeout_seconds: int = 25
    """How long in-flight requests may take to finish. Kubernetes sends SIGKILL after 30 seconds."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (0 < value < math.inf or (name == "queue" and value == 0)):
                raise Error(f"{name.replace('_', '-')} cannot be {value:g}: give a positive number")
        if self.max_megapixels > Limits.max_megapixels:
            raise Error(f"max-megapixels can be at most {Limits.max_megapixels:g}, which is Pillow's limit")
        if self.max_tile_megapixels * 1e6 > MAX_TILE_PIXELS:
            raise Error(f"max-tile-megapixels can be at most {MAX_TILE_PIXELS / 1e6:g}, which is the limit of a count")
