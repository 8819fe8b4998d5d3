"""Prototypes: appearance and shape from exemplars, or the zero-shot prototype from the image alone (section 3)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS

from .config import GeCoConfig
from .layers import MLP
from .query_encoder import CrossAttention

_NARROW_HEAD_SIZE_UNIT = 40.0  # network pixels


class ExemplarPrototypes(nn.Module):
    """Computes the appearance prototype p^A and the shape prototype p^S of each exemplar."""

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__()
        self.size_unit = _NARROW_HEAD_SIZE_UNIT if config.uses_sam2 else 1.0
        self.shape = MLP(2, 64, EMBEDDING_CHANNELS, EMBEDDING_CHANNELS)

    def forward(self, tokens: Tensor, pooling_weights: Tensor, sizes: Tensor) -> Tensor:
        """Return p^A and p^S, stacked as [2, exemplars, 256].

        Args:
            tokens: the image embedding, [1, tokens, 256].
            pooling_weights: each exemplar's RoI pooling weights, [exemplars, tokens].
            sizes: each exemplar's (width, height) in network pixels.
        """
        return torch.stack([pooling_weights @ tokens[0], self.shape(sizes / self.size_unit)])


class ZeroShotPrototype(nn.Module):
    """Computes a prototype with no exemplar, from a learned query that attends to the image."""

    def __init__(self) -> None:
        super().__init__()
        self.objectness = nn.Parameter(torch.randn(1, EMBEDDING_CHANNELS))
        self.attention = CrossAttention(EMBEDDING_CHANNELS, 8)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return p = CA(p^Z, f, f), [1, 1, 256]."""
        return self.attention(self.objectness[None], tokens)
