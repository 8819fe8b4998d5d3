"""The dense object query encoder (section 3.1). Tokens are [1, rows * columns, channels]."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS

from .config import GeCoConfig
from .layers import MLP, Attention, FourierPositionEncoding

_PROTOTYPE_LAYER_COUNT = 3
_QUERY_LAYER_COUNT = 2
_MASK_PENALTY = 1e4  # subtracted from the scores of unused slots; finite in fp16


class CrossAttention(nn.Module):
    """The paper's CA: attention, a skip connection and LayerNorm."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.cross_attention = Attention(width, head_count)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, source: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.norm(x + self.cross_attention(x, source, source, bias))


class _QueryLayer(nn.Module):
    """Equation 2. As in the release, positions are added to query, key and value, but not to the skip connection."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = Attention(width, head_count), Attention(width, head_count)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, image: Tensor, queries: Tensor, positions: Tensor) -> Tensor:
        with_positions, queries = image + positions, queries + positions
        x = self.norm1(image + self.self_attention(with_positions, with_positions, with_positions))
        return self.norm2(x + self.cross_attention(x + positions, queries, queries))


class _InputAdapter(nn.Module):
    """The narrow head's first layer: reduces the channels to `width` and adds each token's similarity to the exemplars.

    In equation 2 the prototypes reach the output only through attention, which is slow to learn. This is a direct path.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(EMBEDDING_CHANNELS, width)
        self.adapt = MLP(EMBEDDING_CHANNELS, EMBEDDING_CHANNELS, width, activation=nn.GELU)
        self.compare = MLP(3 * width + 4, 2 * width, width, activation=nn.GELU)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, image: Tensor, prototypes: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return `image` and `prototypes` with `width` channels."""
        reduced, reduced_prototypes = (self.norm1(self.reduce(x) + self.adapt(x)) for x in (image, prototypes))
        slot_weights = (valid[0] / valid[0].sum())[None, :, None]
        means = (reduced_prototypes * slot_weights).sum(dim=1, keepdim=True)  # appearance, then shape
        similarities = [reduced * means[:1], (reduced - means[:1]).abs(), reduced + means[-1:]]
        for tokens, appearance in ((image, prototypes[:1]), (reduced, reduced_prototypes[:1])):
            cosine = 4 * F.normalize(tokens, dim=-1, eps=1e-4) @ F.normalize(appearance, dim=-1, eps=1e-4).mT
            mean_cosine = cosine @ slot_weights
            max_cosine = (cosine + (valid[0] - 1) * _MASK_PENALTY).amax(dim=-1, keepdim=True)
            similarities += [mean_cosine, max_cosine]
        return self.norm2(reduced + self.compare(torch.cat(similarities, dim=-1))), reduced_prototypes


class QueryEncoder(nn.Module):
    """Computes one object query for each image token from the prototypes (equations 1 and 2)."""

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__()
        width, heads = config.width, config.heads
        self.narrowing = _InputAdapter(width) if config.uses_sam2 else None
        self.positions = FourierPositionEncoding(
            width, interpolate=not config.uses_sam2, frequency_std=2.0 if config.uses_sam2 else 1.0
        )
        self.prototype_attention = nn.ModuleList(CrossAttention(width, heads) for _ in range(_PROTOTYPE_LAYER_COUNT))
        self.image_attention = nn.ModuleList(_QueryLayer(width, heads) for _ in range(_QUERY_LAYER_COUNT))

    def forward(self, image: Tensor, positions: Tensor, prototypes: Tensor, valid: Tensor) -> Tensor:
        """Return the queries, [1, tokens, width].

        Args:
            image: the embedding, [1, tokens, 256].
            positions: its position encoding, [1, tokens, width].
            prototypes: [2, slots, 256], appearance and then shape.
            valid: [2, slots], 1 where a slot is in use and 0 elsewhere.
        """
        if self.narrowing is not None:
            image, prototypes = self.narrowing(image, prototypes, valid)
        prototypes = prototypes.flatten(0, 1)[None]
        attention_bias = (valid.reshape(1, 1, 1, -1) - 1) * _MASK_PENALTY
        queries = image
        for layer in self.prototype_attention:  # equation 1
            queries = layer(queries, prototypes, attention_bias)
        for layer in self.image_attention:  # equation 2
            queries = layer(image, queries, positions)
        return queries
