"""A grid of the images with the largest count errors."""

import math
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from tallyrt.core.boxes import Boxes
from tallyrt.core.result import Result
from tallyrt.datasets import LabeledImage
from tallyrt.outputs.overlay import draw_overlay
from tallyrt.utils.files import write_atomically

FILE_SIGNATURE = b"tallyrt sheet"  # in the PNG's first bytes, so that a later sheet may replace the file
_MAX_PANELS, _MAX_COLUMNS = 12, 4
_THUMBNAIL_SIZE, _CAPTION_HEIGHT, _PANEL_GAP = (560, 420), 52, 8  # pixels
_PANEL_SIZE = (_THUMBNAIL_SIZE[0], _THUMBNAIL_SIZE[1] + _CAPTION_HEIGHT)


class _Entry(NamedTuple):
    sample: LabeledImage
    result: Result
    exemplars: Boxes | None


class ContactSheet:
    """Keeps the results with the largest absolute count errors. It reads their images only in `save`."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def add_result(self, sample: LabeledImage, result: Result, exemplars: Boxes | None) -> None:
        """Keep `result` if its error is among the largest so far."""
        self.entries.append(_Entry(sample, result, exemplars))
        self.entries.sort(key=lambda entry: -abs(entry.result.count - len(entry.sample.points)))
        del self.entries[_MAX_PANELS:]

    def save(self, path: Path) -> None:
        """Write a PNG file with each kept result's overlay and caption, largest error first."""
        x_step, y_step = (side + _PANEL_GAP for side in _PANEL_SIZE)
        column_count, row_count = min(len(self.entries), _MAX_COLUMNS), math.ceil(len(self.entries) / _MAX_COLUMNS)
        sheet = Image.new("RGB", (column_count * x_step + _PANEL_GAP, row_count * y_step + _PANEL_GAP))
        for index, entry in enumerate(self.entries):
            row, column = divmod(index, _MAX_COLUMNS)
            sheet.paste(_render_panel(*entry), (column * x_step + _PANEL_GAP, row * y_step + _PANEL_GAP))
        metadata = PngInfo()
        metadata.add_text("Software", FILE_SIGNATURE)
        with write_atomically(path) as temporary_path:
            sheet.save(temporary_path, "PNG", pnginfo=metadata)


def _render_panel(sample: LabeledImage, result: Result, exemplars: Boxes | None) -> Image.Image:
    overlay = draw_overlay(sample.read_pixels(), result, exemplars)
    scale = min(limit / side for limit, side in zip(_THUMBNAIL_SIZE, overlay.size, strict=True))
    thumbnail = overlay.resize((math.ceil(overlay.width * scale), math.ceil(overlay.height * scale)))
    panel = Image.new("RGB", _PANEL_SIZE, (32, 32, 32))
    panel.paste(thumbnail, (0, _CAPTION_HEIGHT))
    caption = f"{sample.path.name}\ntruth {len(sample.points)}, count {round(result.count, 1)}   {sample.category}"
    ImageDraw.Draw(panel).text((6, 4), caption, "white", ImageFont.load_default(18))
    return panel
