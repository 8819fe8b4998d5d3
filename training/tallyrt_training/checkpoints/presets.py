"""Every model that can be trained and exported, by name."""

from __future__ import annotations

from tallyrt_training.gaunet import config as gaunet
from tallyrt_training.geco import config as geco

PRESETS: dict[str, geco.GeCoConfig | gaunet.GauNetConfig] = {**geco.PRESETS, **gaunet.PRESETS}
