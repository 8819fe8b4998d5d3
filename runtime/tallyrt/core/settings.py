"""Inference settings that are stored with a model's weights, and the constants that the stages share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

TOKEN_STRIDE = 16
"""Network pixels per token."""

EMBEDDING_CHANNELS = 256
"""Channels of SAM's image embedding, and so of a prototype."""

MAX_TILE_PIXELS = 700_000_000
"""The limit on the total area of a pass's tiles. It admits a square of 500 million network pixels."""

MAX_EXEMPLARS = 32
MAX_BOXES_PER_CALL = 64

FP32_STAGES = ("prototypes", "box_encoder", "peaks")
"""In 16 bits, coordinates would move by pixels and peaks would tie. These stages are tiny, and always run in fp32."""


@dataclass(frozen=True)
class GeCoSettings:
    """GeCo's inference settings, stored in checkpoints and bundles.

    `protocol` is "release" for the way GeCo's authors run it (one padded square of 1024 or 1536 pixels,
    NMS after refinement) or "tiled" (scaled to the exemplars, in tiles, NMS before refinement).
    A peak is an object if it scores above `floor` and above `ratio` times its tile's top score.
    """

    protocol: Literal["release", "tiled"]
    floor: float
    ratio: float
    zero_shot_ratio: float
    nms_iou: float = 0.5


@dataclass(frozen=True)
class GauNetSettings:
    """GauNet's inference settings, stored in checkpoints and bundles.

    The map has one value for each square of `cell` pixels. An image with a side above `tile` is cut into tiles, each of
    which extends at least `halo` pixels beyond its core. A peak above `floor` is a point.
    """

    cell: int
    tile: int
    halo: int
    floor: float
    protocol: Literal["density"] = "density"


def parse_settings(fields: dict[str, Any]) -> GeCoSettings | GauNetSettings:
    """Return the settings of the model that `fields["protocol"]` indicates."""
    return GauNetSettings(**fields) if fields["protocol"] == "density" else GeCoSettings(**fields)
