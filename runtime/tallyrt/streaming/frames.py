"""Reading and counting the frames of images, videos and cameras, one at a time."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tallyrt.core.count_options import CountOptions
from tallyrt.core.encoded import Encoded
from tallyrt.core.images import read_image
from tallyrt.core.prompt import Prompt
from tallyrt.counters.base import Counter
from tallyrt.errors import ImageError, PromptError
from tallyrt.outputs.frame import Frame
from tallyrt.utils.optional_imports import import_extra
from tallyrt.utils.prefetch import prefetch_items

from .sources import Sources, is_video, list_sources
from .video import read_video

Prompts = Prompt | Mapping[str, Prompt] | None
FrameGenerator = Generator[Frame, None, None]


def stream(counter: Counter, sources: Sources, *, prompt: Prompts = None, **options: Any) -> FrameGenerator:
    """Count image and video files, directories, globs and cameras in order, in constant memory.

    `prompt` is one prompt, or several by name. `options` are `Counter.count`'s masks, threshold, refine and scale.
    An unreadable source yields a frame with an `error`, and the stream continues. Only a live source drops frames.
    """
    frame_counter = FrameCounter(counter, prompt, CountOptions(**options))
    frames = read_frames(list_sources(sources))

    def generate_counted_frames() -> FrameGenerator:  # nested, so that bad arguments raise before the iteration
        with closing(frames):
            yield from map(frame_counter.count_frame, frames)

    return generate_counted_frames()


def read_frames(files: list[str]) -> FrameGenerator:
    """Yield the frames of `files`, which come from `list_sources`. A thread decodes them while the caller counts."""
    if any(map(is_video, files)):
        import_extra("av", "video")  # fail now, and not after hours of counting the images before the first video
    return prefetch_items(_decode_files(files), lambda frame: frame.live)


def _decode_files(files: Iterable[str]) -> FrameGenerator:
    for file in files:
        if is_video(file):
            yield from read_video(file)
            continue
        try:
            yield Frame(file, Encoded(read_image(file), retains_features=False))
        except ImageError as error:
            yield Frame(file, error=str(error))


class FrameCounter:
    """Counts frames with fixed prompts and options. Prompts of the same scale share a frame's features."""

    def __init__(self, counter: Counter, prompt: Prompts, options: CountOptions) -> None:
        self.counter, self.options = counter, options
        self.prompts: dict[str, Prompt | None] = {**prompt} if isinstance(prompt, Mapping) else {"": prompt}
        if not self.prompts:
            raise PromptError("prompt is an empty mapping, so no prompts were given: pass None to count without one")
        counter.validate_options(options, has_exemplars=any(self.prompts.values()))
        self._get_adopted_prompts = lru_cache(maxsize=8)(self._adopt_prompts)

    def _adopt_prompts(self, image_size: tuple[int, int]) -> dict[str, Prompt | None]:
        return {
            name: None if prompt is None else self.counter.adopt(prompt, image_size)
            for name, prompt in self.prompts.items()
        }

    def count_frame(self, frame: Frame) -> Frame:
        """Return `frame` with a result for each prompt, or with an `error`. A frame without an image is unchanged."""
        if frame.image is None:
            return frame
        image = replace(frame.image, retains_features=True) if len(self.prompts) > 1 else frame.image
        # The returned frame gets an empty cache, so that a caller who keeps it does not keep the features alive.
        frame = replace(frame, image=Encoded(image.pixels, retains_features=False))
        try:
            results = {
                name: self.counter.count_with_options(image, self.options, prompt=prompt)
                for name, prompt in self._get_adopted_prompts(image.size).items()
            }
        except ImageError as error:
            return replace(frame, error=f"cannot count {frame.source}: {error}")
        return replace(frame, results=results)
