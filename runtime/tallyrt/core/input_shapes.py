"""The type and the range of shapes of every stage input, for tracing and for TensorRT's optimization profiles."""

from dataclasses import dataclass
from typing import Literal, Self

from .protocols import get_protocol
from .settings import (
    EMBEDDING_CHANNELS,
    MAX_BOXES_PER_CALL,
    MAX_EXEMPLARS,
    TOKEN_STRIDE,
    GauNetSettings,
    GeCoSettings,
)
from .tiling import SIDE_MULTIPLE


@dataclass(frozen=True)
class DynamicAxis:
    """An axis that varies from `min` to `max`. `opt` is what tracing sees, and what TensorRT tunes for."""

    min: int
    opt: int
    max: int

    def __mul__(self, factor: float) -> Self:
        return type(self)(round(self.min * factor), round(self.opt * factor), round(self.max * factor))


DynamicShape = tuple[int | DynamicAxis, ...]
InputSpecs = dict[str, tuple[str, DynamicShape]]
"""The name of each input's dtype, and its shape."""


def get_input_specs(settings: GeCoSettings | GauNetSettings) -> InputSpecs:
    """Return the inputs of all the stages of a model with these `settings`, by name."""
    return _get_gaunet_specs(settings) if isinstance(settings, GauNetSettings) else _get_geco_specs(settings)


def resolve_shape(shape: DynamicShape, bound: Literal["min", "opt", "max"]) -> tuple[int, ...]:
    """Return `shape` with each dynamic axis at `bound`."""
    return tuple(getattr(axis, bound) if isinstance(axis, DynamicAxis) else axis for axis in shape)


def _get_gaunet_specs(settings: GauNetSettings) -> InputSpecs:
    sides = (DynamicAxis(SIDE_MULTIPLE, 768, settings.tile), DynamicAxis(SIDE_MULTIPLE, 1024, settings.tile))
    return {
        "pixels": ("uint8", (*sides, 3)),
        "density": ("float32", tuple(side * (1 / settings.cell) for side in sides)),
        "floor": ("float32", (1,)),
        "skip": ("int32", (1,)),
    }


def _get_geco_specs(settings: GeCoSettings) -> InputSpecs:
    protocol, channels = get_protocol(settings), EMBEDDING_CHANNELS
    min_side, max_side = protocol.tile_sides[0] // TOKEN_STRIDE, protocol.tile_sides[-1] // TOKEN_STRIDE
    rows, columns = (DynamicAxis(min_side, side, max_side) for side in protocol.typical_token_grid)
    row_taps, column_taps = ((2, side * (TOKEN_STRIDE / SIDE_MULTIPLE), SIDE_MULTIPLE) for side in (rows, columns))
    tokens = DynamicAxis(min_side**2, rows.opt * columns.opt, max_side**2)
    exemplars, boxes = DynamicAxis(1, 3, MAX_EXEMPLARS), DynamicAxis(1, 20, MAX_BOXES_PER_CALL)
    window = (DynamicAxis(6, 8, max_side), DynamicAxis(6, 12, max_side))
    source = (DynamicAxis(1, 480, 2 * max_side * TOKEN_STRIDE), DynamicAxis(1, 640, 16384))
    return {
        "pixels": ("uint8", (*source, 3)),
        "rows": ("int32", row_taps),
        "row_weights": ("float32", row_taps),
        "columns": ("int32", column_taps),
        "column_weights": ("float32", column_taps),
        "embedding": ("float32", (1, channels, rows, columns)),
        "hq_8": ("float32", (1, 64, rows * 2, columns * 2)),
        "hq_4": ("float32", (1, 32, rows * 4, columns * 4)),
        "pooling": ("float32", (exemplars, tokens)),
        "sizes": ("float32", (exemplars, 2)),
        "prototypes": ("float32", (2, MAX_EXEMPLARS, channels)),
        "valid": ("float32", (2, MAX_EXEMPLARS)),
        "selection": ("float32", (2,)),
        "skip": ("int32", (1,)),
        "boxes": ("float32", (boxes, 4)),
        "side": ("float32", (1,)),
        "box_tokens": ("float32", (boxes, protocol.box_token_count, channels)),
        "cells": ("int32", (boxes, *window)),
        **dict.fromkeys(("sam_image", "sam_positions", "sam_skip_8"), ("float32", (tokens, channels))),
        **dict.fromkeys(("sam_keys", "sam_values", "sam_queries"), ("float32", (tokens, channels // 2))),
        "sam_skip_4": ("float32", (tokens, 2 * channels)),
    }
