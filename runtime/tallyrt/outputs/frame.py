"""The item type of a stream: one image or video frame, with its results."""

from __future__ import annotations

from dataclasses import dataclass, field

from tallyrt.core.encoded import Encoded
from tallyrt.core.result import Result
from tallyrt.errors import Error, ImageError


@dataclass(frozen=True, eq=False)
class Frame:
    """An image file, or frame `index` of a video, `time` seconds after its first. It has `results` or an `error`.

    `results` are keyed by prompt name, which is "" for an unnamed prompt or none. `live` is set for a source without a
    duration, such as a camera, whose frames are dropped if counting is slower than decoding.
    """

    source: str
    image: Encoded | None = field(default=None, repr=False)
    index: int | None = None
    time: float | None = None
    results: dict[str, Result] = field(default_factory=dict)
    error: str | None = None
    live: bool = False

    @property
    def result(self) -> Result:
        """The only result. Raises `ImageError` if the frame has an `error`, and `Error` if it has several results."""
        if self.error is not None:
            raise ImageError(self.error)
        if len(self.results) != 1:
            raise Error(f"there are several prompts: choose one of {list(self.results)} from `results`")
        return next(iter(self.results.values()))
