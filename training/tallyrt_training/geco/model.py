"""The complete GeCo model: a frozen SAM backbone and refiner, and a trained head."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS

from .config import GeCoConfig
from .hiera import Hiera
from .layers import build_upscaler
from .prototypes import ExemplarPrototypes, ZeroShotPrototype
from .query_decoder import build_query_decoder
from .query_encoder import QueryEncoder
from .refiner import Refiner
from .vit import RelativeAttention, ViT
from .windows import WindowAttention

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def prepare_network_input(
    pixels: Tensor, rows: Tensor, row_weights: Tensor, columns: Tensor, column_weights: Tensor
) -> Tensor:
    """Resize, pad and normalize uint8 `pixels` [height, width, 3] to [1, 3, tile height, tile width].

    The other arguments are the bilinear taps of `tallyrt.core.tiling`: for each output row and column, two source
    indices and their weights.
    """
    rows, row_weights, columns, column_weights = (
        taps.flatten(1) for taps in (rows, row_weights, columns, column_weights)
    )
    x = pixels.float().flatten(1)
    x = x.index_select(0, rows[0]) * row_weights[0, :, None] + x.index_select(0, rows[1]) * row_weights[1, :, None]
    x = x.unflatten(1, (-1, 3)).permute(2, 0, 1)
    x = x.index_select(2, columns[0]) * column_weights[0] + x.index_select(2, columns[1]) * column_weights[1]
    mean, std = (255 * x.new_tensor(values)[:, None, None] for values in (_IMAGENET_MEAN, _IMAGENET_STD))
    return ((x - mean) / std)[None]


class Standardize(nn.Module):
    """Gives each channel of a frozen feature map zero mean and unit variance, by statistics of the training set."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class _Sam2Features(nn.Module):
    """Standardizes SAM 2's feature pyramid, whose high-resolution maps replace SAM-HQ's."""

    def __init__(self) -> None:
        super().__init__()
        self.maps = nn.ModuleList(Standardize(channels) for channels in (EMBEDDING_CHANNELS, 64, 32))

    def forward(self, *features: Tensor) -> list[Tensor]:
        return [standardize(x).permute(0, 3, 1, 2) for standardize, x in zip(self.maps, features, strict=True)]


class _HqFeatures(nn.Module):
    """Computes SAM-HQ's stride-4 features from the embedding and the output of the first global attention block."""

    def __init__(self, vit_width: int) -> None:
        super().__init__()
        self.embedding_encoder = build_upscaler(EMBEDDING_CHANNELS, 64, 32)
        self.compress_vit_feat = build_upscaler(vit_width, EMBEDDING_CHANNELS, 32)

    def forward(self, embedding: Tensor, early_features: Tensor) -> list[Tensor]:
        embedding, early_features = embedding.permute(0, 3, 1, 2), early_features.permute(0, 3, 1, 2)
        return [embedding, self.embedding_encoder(embedding) + self.compress_vit_feat(early_features)]


def flatten_to_tokens(embedding: Tensor) -> Tensor:
    """Reshape [1, channels, rows, columns] to [1, rows * columns, channels]."""
    return embedding.flatten(2).mT


class Head(nn.Module):
    """The trained part of GeCo. `features` converts the backbone's output to the embedding and the HQ maps."""

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__()
        self.features = _HqFeatures(config.vit.width) if config.vit else _Sam2Features()
        if config.few_shot:
            self.exemplars = ExemplarPrototypes(config)
        if config.zero_shot:
            self.zero_shot = ZeroShotPrototype()
        self.query_encoder = QueryEncoder(config)
        self.query_decoder = build_query_decoder(config)

    def forward(
        self, feature_maps: list[Tensor], prototypes: Tensor, valid: Tensor, positions: Tensor | None = None
    ) -> Tensor:
        """Return the unpacked queries at stride 4, from which `query_decoder` predicts objectness and boxes.

        `feature_maps` is the output of `features`. The other arguments are those of `QueryEncoder.forward`, and
        `positions` defaults to the encoding of the embedding's grid.
        """
        embedding, *hq_maps = feature_maps
        _, _, rows, columns = embedding.shape
        if positions is None:
            positions = self.query_encoder.positions.encode_grid(rows, columns)
        queries = self.query_encoder(flatten_to_tokens(embedding), positions, prototypes, valid)
        return self.query_decoder(queries.reshape(1, rows, columns, -1).permute(0, 3, 1, 2), hq_maps)


class GeCo(nn.Module):
    """Holds the backbone, the head and the refiner. It has no `forward`: callers run the components as stages."""

    def __init__(self, config: GeCoConfig) -> None:
        super().__init__()
        self.config = config
        self.backbone = (ViT(config.vit) if config.vit else Hiera()).requires_grad_(False)
        self.refiner = Refiner(uses_sam2=config.uses_sam2).requires_grad_(False)
        self.head = Head(config)
        self.uses_reference_ops = False

    def use_reference_ops(self, enabled: bool, fused: bool = False) -> None:
        """Select the operations as published (`enabled`), or their exact and faster rewrites, which are the default.

        With `fused`, the ViT's reference attention calls PyTorch's fused kernel.
        """
        self.uses_reference_ops = enabled
        for module in self.modules():
            if isinstance(module, Hiera | Refiner | WindowAttention):
                module.uses_reference_ops = enabled
            if isinstance(module, RelativeAttention):
                module.uses_fused_attention = fused
