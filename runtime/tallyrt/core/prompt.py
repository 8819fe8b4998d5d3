"""A prompt: what to count, taken from one image and usable on any other."""

from __future__ import annotations

import io
import math
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tallyrt.errors import PromptError, format_exception_message
from tallyrt.utils.files import write_atomically

from .boxes import Boxes, get_box_centers, get_box_sizes, shift_boxes
from .images import Pixels
from .settings import MAX_EXEMPLARS

FORMAT_VERSION = 1
MAX_PROMPT_BYTES = 200_000_000
"""The limit on a prompt's size, both compressed and uncompressed."""

_CROP_OBJECT_SIDE = 96
_CROP_CONTEXT = 3
_MAX_CROP_PIXELS = 1 << 24  # a larger crop is taken from a box-filtered image


@dataclass(frozen=True, eq=False)
class Prompt:
    """Exemplars that can be counted in any image. `Counter.prompt` creates one.

    `prototypes` [2, exemplars, 256] are valid only for the weights of `weights_hash`, on images at `scale`. Other
    weights rebuild them from `sheet`, an atlas of the exemplars' crops at `sheet_scale`, which has them at
    `sheet_boxes`.
    """

    prototypes: NDArray[np.float32]
    exemplar_sizes: NDArray[np.float64]
    scale: float
    weights_hash: str
    sheet: Pixels
    sheet_boxes: Boxes
    sheet_scale: float

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the prompt to `path` as a NumPy archive, without adding a suffix."""
        with write_atomically(path) as temporary:
            temporary.write_bytes(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes."""
        np.savez_compressed(file := io.BytesIO(), format_version=FORMAT_VERSION, **vars(self))
        return file.getvalue()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Prompt:
        """Read a saved prompt. Raises `PromptError` if the file is unreadable, damaged or from a newer release."""
        try:
            with Path(path).open("rb") as file:
                return cls.read(file, os.fspath(path))
        except OSError as error:
            raise PromptError(f"cannot read the prompt {path}: {format_exception_message(error)}") from error

    @classmethod
    def read(cls, file: IO[bytes], name: str) -> Prompt:
        """Read a prompt as `load` does, from an open, seekable `file`. `name` identifies it in error messages."""
        measure_prompt_file(file, name)
        with _translate_read_errors(name):
            file.seek(0)
            with np.load(file, allow_pickle=False) as arrays:
                if arrays["format_version"] > FORMAT_VERSION:
                    raise PromptError(
                        f"{name} has prompt format {arrays['format_version']}: upgrade tallyrt to read it"
                    )
                stored = {field.name: arrays[field.name] for field in fields(cls)}
            prompt = cls(**{key: array if array.ndim else array.item() for key, array in stored.items()})
            prompt._validate_fields()
        return prompt

    def _validate_fields(self) -> None:
        count = len(self.exemplar_sizes)
        shapes = (self.prototypes.shape, self.exemplar_sizes.shape, self.sheet_boxes.shape, self.sheet.shape[2:])
        if shapes != ((2, count, 256), (count, 2), (count, 4), (3,)) or not 1 <= count <= MAX_EXEMPLARS:
            raise ValueError("its arrays have the wrong shapes")
        float_arrays = (self.prototypes, self.exemplar_sizes, self.sheet_boxes)
        has_image = self.sheet.dtype == np.uint8 and self.sheet.size > 0
        has_floats = all(array.dtype.kind == "f" for array in float_arrays)
        if not (has_image and has_floats and isinstance(self.weights_hash, str)):
            raise ValueError("its arrays have the wrong types")
        if not (
            all(isinstance(scale, int | float) and 1e-4 < scale < 1e4 for scale in (self.scale, self.sheet_scale))
            and self.exemplar_sizes.min() > 0.1
            and all(np.abs(array).max() < 1e6 for array in float_arrays)
        ):
            raise ValueError("its values are out of range")


def measure_prompt_file(file: IO[bytes], name: str) -> int:
    """Return a prompt file's uncompressed size in bytes, without decompressing it. Raises as `Prompt.read` does."""
    too_large = ValueError(f"it takes more than {MAX_PROMPT_BYTES // 10**6} MB, the limit for a prompt")
    with _translate_read_errors(name):
        if file.seek(0, os.SEEK_END) > MAX_PROMPT_BYTES:
            raise too_large
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
        if (byte_count := sum(entry.file_size for entry in entries)) > MAX_PROMPT_BYTES:
            raise too_large
        # zipfile decompresses the other methods without a bound, whatever size the entry declares.
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise ValueError("it is not compressed as NumPy does")
    return byte_count


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except PromptError:
        raise
    except Exception as error:  # zipfile and NumPy raise many exception types for a damaged file
        raise PromptError(f"{name} is not a saved prompt, or is damaged: {format_exception_message(error)}") from error


def build_crop_atlas(pixels: Pixels, boxes: Boxes) -> tuple[Pixels, Boxes, float]:
    """Pack the exemplars and their context into a grid. Return its pixels, the boxes on it, and its scale."""
    max_size = get_box_sizes(boxes).max(axis=0)
    scale = min(1.0, _CROP_OBJECT_SIDE / math.sqrt(max_size.prod()))
    cell = np.ceil((max_size + (_CROP_CONTEXT - 1) * max_size.min()) * scale).astype(int)
    column_count = math.ceil(math.sqrt(len(boxes)))
    cell_origins = np.stack(np.divmod(np.arange(len(boxes)), column_count)[::-1], axis=1) * cell
    crop_origins = np.round(get_box_centers(boxes) - cell / scale / 2)
    factor = math.ceil(math.sqrt((cell / scale).prod() / _MAX_CROP_PIXELS))
    image = Image.fromarray(pixels).reduce(factor) if factor > 1 else Image.fromarray(pixels)
    atlas = Image.new("RGB", tuple((cell_origins.max(axis=0) + cell).tolist()))
    for crop_origin, cell_origin in zip(crop_origins, cell_origins.tolist(), strict=True):
        crop = image.crop((*(crop_origin / factor), *((crop_origin + cell / scale) / factor)))
        atlas.paste(crop.resize(tuple(cell.tolist())), tuple(cell_origin))
    return np.asarray(atlas), shift_boxes(shift_boxes(boxes, -crop_origins) * scale, cell_origins), scale
