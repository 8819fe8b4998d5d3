"""The architecture options of GeCo, and its presets."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from tallyrt.core.settings import EMBEDDING_CHANNELS, GeCoSettings


@dataclass(frozen=True)
class ViTConfig:
    """The size of a SAM ViT. `global_blocks` are the indices of the blocks with global attention."""

    width: int
    depth: int
    heads: int
    global_blocks: tuple[int, ...]


@dataclass(frozen=True)
class GeCoConfig:
    """The architecture, the source of the frozen weights and the inference settings of a GeCo.

    `vit` selects SAM with the paper's head. If it is None, the model is SAM 2's Hiera-tiny with the narrow head, which
    has fewer channels and predicts at stride 4.
    """

    name: str
    hub_model: str
    hub_revision: str
    settings: GeCoSettings
    vit: ViTConfig | None = None
    width: int = EMBEDDING_CHANNELS
    heads: int = 8
    decoder_widths: tuple[int, ...] = (256, 256, 256)
    few_shot: bool = True
    zero_shot: bool = True

    @property
    def uses_sam2(self) -> bool:
        """Whether the model is SAM 2 with the narrow head."""
        return self.vit is None

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict."""
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> GeCoConfig:
        """Return the config that `to_json` serialized as `fields`."""
        vit = fields["vit"] and ViTConfig(**{**fields["vit"], "global_blocks": tuple(fields["vit"]["global_blocks"])})
        nested = {"settings": GeCoSettings(**fields["settings"]), "decoder_widths": tuple(fields["decoder_widths"])}
        return cls(**{**fields, **nested, "vit": vit})


_RELEASE_SETTINGS = GeCoSettings("release", floor=0.05, ratio=1 / 8, zero_shot_ratio=1 / 12)

PRESETS = {
    config.name: config
    for config in (
        GeCoConfig(
            "geco-tiny",
            "facebook/sam2.1-hiera-tiny",
            "de431c4043854a71d8101e17995dfe596bf101a5",
            GeCoSettings("tiled", floor=0.3, ratio=0.0, zero_shot_ratio=0.0),  # recalibrated at the end of training
            width=128,
            heads=4,
            decoder_widths=(96, 64, 32),
        ),
        GeCoConfig(
            "geco-b",
            "facebook/sam-vit-base",
            "70c1a07f894ebb5b307fd9eaaee97b9dfc16068f",
            _RELEASE_SETTINGS,
            ViTConfig(768, 12, 12, (2, 5, 8, 11)),
        ),
        GeCoConfig(
            "geco-l",
            "facebook/sam-vit-large",
            "6851e0441005b0fb96f2cc4dfac472f3d1b14af1",
            _RELEASE_SETTINGS,
            ViTConfig(1024, 24, 16, (5, 11, 17, 23)),
        ),
        GeCoConfig(
            "geco-h",
            "facebook/sam-vit-huge",
            "87aecf0df4ce6b30cd7de76e87673c49644bdf67",
            _RELEASE_SETTINGS,
            ViTConfig(1280, 32, 16, (7, 15, 23, 31)),
        ),
    )
}
