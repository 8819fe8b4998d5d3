"""Drawing results over their image."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from tallyrt.core.boxes import normalize_exemplars
from tallyrt.core.encoded import Encoded
from tallyrt.core.images import ImageSource, Pixels, read_image
from tallyrt.core.regions import Region
from tallyrt.core.result import Result
from tallyrt.errors import ImageError

_Color = tuple[int, ...]

_HUE_STEP = 0.618034  # the golden ratio, which keeps the hues of consecutive indices far apart
_HEAT_MAP_RGBA_STOPS = {
    0.0: (60, 20, 140, 0),
    0.25: (120, 30, 160, 110),
    0.6: (240, 80, 50, 170),
    1.0: (255, 240, 90, 210),
}
_MIN_FULL_SCALE_DENSITY = 1e-3  # objects per pixel; a nearly empty map must not be normalized to look like a crowd


def draw_overlay(
    image: ImageSource | Encoded,
    result: Result | Mapping[str, Result],
    exemplars: ArrayLike | None = None,
    regions: Mapping[str, Region] | None = None,
) -> Image.Image:
    """Return the upright image with its count, and either boxes and masks or a heat map and its points.

    Args:
        image: The image that was counted.
        result: One result, or several by name, which get one color each.
        exemplars: Boxes (x1, y1, x2, y2) to draw in white.
        regions: Polygons by name, to outline and label with their counts.

    Raises:
        ImageError: The image is unreadable, or a result is for an image of another size.
    """
    pixels = np.asarray(image.pixels) if isinstance(image, Encoded) else read_image(image)
    results = result if isinstance(result, Mapping) else {"": result}
    size = pixels.shape[1::-1]
    line_width, font_size = max(1, round(max(size) / 700)), max(14, max(size) // 28)
    colors = {name: _select_color(index) if len(results) > 1 else None for index, name in enumerate(results)}

    overlay = Image.fromarray(pixels)
    for name, prompt_result in results.items():
        if size != prompt_result.size:
            raise ImageError(f"the result is for an image of {prompt_result.size}, not {size}")
        if prompt_result.density is None:
            overlay = _draw_objects(np.asarray(overlay), prompt_result, line_width, colors[name])
        else:
            overlay = _draw_heat_map(np.asarray(overlay), prompt_result, prompt_result.density)

    draw, font = ImageDraw.Draw(overlay), ImageFont.load_default(font_size)
    draw_text = partial(draw.text, font=font, stroke_width=line_width + 1, stroke_fill="black")
    if exemplars is not None:
        for box in normalize_exemplars(exemplars, size).tolist():
            draw.rectangle(box, outline="white", width=line_width + 1)
    for name, region in (regions or {}).items():
        draw.line([*map(tuple, region.corners.tolist()), tuple(region.corners[0])], "yellow", line_width + 1)
        counts = " / ".join(str(round(region.count(prompt_result))) for prompt_result in results.values())
        draw_text(tuple(region.corners.clip(0, size).mean(axis=0)), f"{name}: {counts}", "yellow", anchor="mm")
    for row_index, (name, prompt_result) in enumerate(results.items()):
        position = (4 * line_width, 2 * line_width + row_index * font_size)
        draw_text(position, f"{name} {round(prompt_result.count)}".strip(), colors[name] or "white")
    return overlay


def _select_color(index: int) -> _Color:
    return tuple(map(int, colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.85, 255)))


def _draw_objects(pixels: Pixels, result: Result, line_width: int, shared_color: _Color | None) -> Image.Image:
    """Return a copy of `pixels` with masks and boxes, in `shared_color` or else in one color per object."""
    pixels = pixels.copy()
    colors = [shared_color or _select_color(index) for index in range(result.count)]
    for mask, color in zip(result.masks or [], colors, strict=False):
        crop = pixels[mask.region]
        crop[mask.pixels] = 0.55 * crop[mask.pixels] + 0.45 * np.array(color)
    overlay = Image.fromarray(pixels)
    draw = ImageDraw.Draw(overlay)
    for box, color in zip(result.xyxy.tolist(), colors, strict=True):
        draw.rectangle(box, outline=color, width=line_width)
    return overlay


def _draw_heat_map(pixels: Pixels, result: Result, density: NDArray[np.float32]) -> Image.Image:
    """Return a copy of `pixels` with the density and the points.

    The scale is the square root of the density, so that near, large heads are visible beside a distant crowd.
    """
    full_scale = max(float(np.quantile(density, 0.999)), _MIN_FULL_SCALE_DENSITY * result.cell[0] * result.cell[1])
    levels = Image.fromarray((255 * np.sqrt(np.minimum(density / full_scale, 1))).astype(np.uint8))
    right, bottom = np.minimum(np.divide(result.size, result.cell), levels.size).tolist()
    heat_map = levels.resize(result.size, Image.Resampling.BILINEAR, (0, 0, right, bottom))
    heat_map.putpalette(_build_heat_map_palette(), "RGBA")
    heat_map = heat_map.convert("RGBA")
    overlay = Image.fromarray(pixels)
    overlay.paste(heat_map, mask=heat_map)
    draw = ImageDraw.Draw(overlay)
    for point in result.points.tolist():
        draw.circle(point, result.cell[0] / 4, fill="white")
    return overlay


def _build_heat_map_palette() -> bytes:
    """Return 256 RGBA entries, interpolated between the stops."""
    positions, channels = list(_HEAT_MAP_RGBA_STOPS), zip(*_HEAT_MAP_RGBA_STOPS.values(), strict=True)
    palette = [np.interp(np.linspace(0, 1, 256), positions, channel) for channel in channels]
    return np.transpose(palette).astype(np.uint8).tobytes()
