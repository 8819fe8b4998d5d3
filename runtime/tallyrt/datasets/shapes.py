"""Axis-aligned bounding boxes (x1, y1, x2, y2) of the shapes that labeling tools draw. Angles are clockwise degrees."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from .label_files import parse_number


def bound_points(points: Iterable[Sequence[Any]]) -> list[float]:
    """Return the bounding box of (x, y) pairs. Raises `ValueError` if there is none, or one is malformed."""
    vertices = [(parse_number(x), parse_number(y)) for x, y in points]
    if not vertices:
        raise ValueError("the shape has no points")
    xs, ys = zip(*vertices, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def bound_rotated_box(box: list[float], degrees: float, pivot: Sequence[float] | None = None) -> list[float]:
    """Return the bounding box of `box` after a rotation about `pivot`, which defaults to its center."""
    x1, y1, x2, y2 = box
    if degrees == 0 or x2 < x1 or y2 < y1:  # an inverted box stays inverted, so that its reader rejects it
        return box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    return bound_points((pivot_x + x * cos - y * sin, pivot_y + x * sin + y * cos) for x, y in offsets)


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    """Return the bounding box of an ellipse that is rotated about its center (`x`, `y`)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return [x - half_width, y - half_height, x + half_width, y + half_height]
