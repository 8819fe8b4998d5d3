"""The architecture options of GauNet, and its presets."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from tallyrt.core.settings import GauNetSettings


@dataclass(frozen=True)
class GauNetConfig:
    """The architecture and the inference settings of a GauNet.

    If `gaussian` is False, the network is the plain baseline, with `nn.Conv2d` for every `GaussianConv2d`. `sigma` is
    the Gaussians' unit of length, in feature map pixels.
    """

    name: str
    network: str
    settings: GauNetSettings
    gaussian: bool = True
    sigma: float = 1.0

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict."""
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> GauNetConfig:
        """Return the config that `to_json` serialized as `fields`."""
        return cls(**{**fields, "settings": GauNetSettings(**fields["settings"])})

    def to_plain(self) -> GauNetConfig:
        """Return the config of the same network with plain convolutions."""
        return replace(self, name=f"plain-{self.network}", gaussian=False)


_FLOOR = 0.01  # recalibrated at the end of training
_GAUSSIAN_CONFIGS = (
    GauNetConfig("gaunet-mcnn", "mcnn", GauNetSettings(cell=4, tile=2048, halo=160, floor=_FLOOR)),
    GauNetConfig("gaunet-csrnet", "csrnet", GauNetSettings(cell=8, tile=1536, halo=256, floor=_FLOOR)),
    GauNetConfig("gaunet-sanet", "sanet", GauNetSettings(cell=4, tile=1280, halo=192, floor=_FLOOR)),
    GauNetConfig("gaunet-resnet50", "resnet50", GauNetSettings(cell=4, tile=2048, halo=128, floor=_FLOOR), sigma=0.5),
)
PRESETS = {config.name: config for gaunet in _GAUSSIAN_CONFIGS for config in (gaunet, gaunet.to_plain())}
