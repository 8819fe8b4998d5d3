"""A counter without a model, and images and videos for it.

`python fake_counter.py N ARGUMENTS...` runs `tallyrt ARGUMENTS...` with it, and gets SIGKILL at its Nth count.
"""

import os
import signal
import sys
from types import SimpleNamespace
from unittest.mock import patch

import av
import numpy as np
from PIL import Image

from tallyrt import Mask, Result
from tallyrt.cli import main
from tallyrt.core.tiling import Tile

_GRAY_LEVELS_PER_OBJECT = 10


class FakeCounter:
    """Finds one object per 10 gray levels of the top left pixel. `before_count` gets each count's 1-based number."""

    backend, precision = "fake", "fp32"
    bundle = SimpleNamespace(weights_hash="0", settings=Tile((0, 0), (1, 1), (0, 0, 1, 1)))  # any dataclass will do

    def __init__(self, before_count=lambda call_count: None):
        self.before_count, self.call_count = before_count, 0

    def validate_options(self, options, has_exemplars):
        pass

    def adopt(self, prompt, size):
        return prompt

    def count_with_options(self, image, options, boxes=None, prompt=None):
        self.call_count += 1
        self.before_count(self.call_count)
        columns = range(round(image.pixels[0, 0, 0] / _GRAY_LEVELS_PER_OBJECT))
        xyxy = np.float32([(x, 0, x + 1, 2) for x in columns]).reshape(-1, 4)
        masks = [Mask(x, 0, np.ones((2, 1), bool)) for x in columns] if options.masks else None
        return Result(xyxy, np.ones(len(xyxy), np.float32), masks, image.size, {})


def make_test_image(object_count, size=(32, 24)):
    """Return RGB pixels in which `FakeCounter` finds `object_count` objects."""
    return np.full((size[1], size[0], 3), _GRAY_LEVELS_PER_OBJECT * object_count, np.uint8)


def write_image(path, object_count):
    """Write a test image as a PNG, whatever the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_test_image(object_count)).save(path, "PNG")


def write_video(path, frames, codec="libx264", rotation=0):
    """Write RGB `frames` at 10 per second, with a display rotation in degrees, and return `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 10, {"qp": "0", "preset": "ultrafast"} if codec == "libx264" else {})
        codec_context = stream.codec_context
        codec_context.height, codec_context.width = frames[0].shape[:2]
        codec_context.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def _kill_at_requested_count(call_count):
    if call_count == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with patch("tallyrt.cli.count.load_counter", return_value=FakeCounter(_kill_at_requested_count)):
        main(sys.argv[2:])
