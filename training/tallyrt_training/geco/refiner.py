"""The prompt encoder and mask decoder of SAM and SAM 2 (section 3.3), on any window of tokens."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tallyrt.core.settings import EMBEDDING_CHANNELS

from .layers import MLP, Attention, FourierPositionEncoding, build_upscaler

_HEAD_COUNT = 8
_MASK_COUNT = 4
_CROSS_ATTENTION_WIDTH = EMBEDDING_CHANNELS // 2
_STRIDE_8_CHANNELS, _STRIDE_4_CHANNELS = 64, 32


class _TwoWayBlock(nn.Module):
    """SAM's transformer block, in which the prompt tokens attend to the image and then the image to the tokens."""

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.self_attn = Attention(EMBEDDING_CHANNELS, _HEAD_COUNT)
        self.cross_attn_token_to_image = Attention(EMBEDDING_CHANNELS, _HEAD_COUNT, _CROSS_ATTENTION_WIDTH)
        self.cross_attn_image_to_token = Attention(EMBEDDING_CHANNELS, _HEAD_COUNT, _CROSS_ATTENTION_WIDTH)
        self.mlp = MLP(EMBEDDING_CHANNELS, 2048, EMBEDDING_CHANNELS)
        self.norm1, self.norm2, self.norm3, self.norm4 = (nn.LayerNorm(EMBEDDING_CHANNELS) for _ in range(4))

    def project_image(self, image: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the keys, values and queries of the image tokens."""
        to_image, to_token = self.cross_attn_token_to_image, self.cross_attn_image_to_token
        with_positions = image + positions
        return [to_image.k_proj(with_positions), to_image.v_proj(image), to_token.q_proj(with_positions)]

    def forward(
        self, tokens: Tensor, prompt: Tensor, image: Tensor, image_projections: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `tokens` and `image`. `prompt` is the first block's `tokens`, their position encoding."""
        to_image, to_token = self.cross_attn_token_to_image, self.cross_attn_image_to_token
        keys, values, queries = image_projections
        if self.is_first:
            tokens = self.norm1(self.self_attn(tokens, tokens, tokens))
        else:
            tokens = self.norm1(tokens + self.self_attn(tokens + prompt, tokens + prompt, tokens))
        tokens = self.norm2(tokens + to_image.attend_projected(to_image.q_proj(tokens + prompt), keys, values))
        tokens = self.norm3(tokens + self.mlp(tokens))
        image_update = to_token.attend_projected(queries, to_token.k_proj(tokens + prompt), to_token.v_proj(tokens))
        return tokens, self.norm4(image + image_update)


class Refiner(nn.Module):
    """Predicts masks from box or point prompts.

    The context is computed once for each image, and `forward` decodes each prompt in its own window of the context.
    """

    uses_reference_ops = False

    def __init__(self, uses_sam2: bool) -> None:
        super().__init__()
        width = EMBEDDING_CHANNELS
        self.uses_sam2 = uses_sam2
        self.positions = FourierPositionEncoding(width, interpolate=not uses_sam2)
        self.point_embed = nn.Embedding(4, width)  # background point, object point, top left, bottom right
        self.not_a_point_embed, self.no_mask_embed, self.iou_token = (nn.Embedding(1, width) for _ in range(3))
        self.obj_score_token = nn.Embedding(1, width) if uses_sam2 else None
        self.mask_tokens = nn.Embedding(_MASK_COUNT, width)
        self.first, self.second = _TwoWayBlock(is_first=True), _TwoWayBlock(is_first=False)
        self.final_attn_token_to_image = Attention(width, _HEAD_COUNT, _CROSS_ATTENTION_WIDTH)
        self.norm_final_attn = nn.LayerNorm(width)
        self.output_upscaling = build_upscaler(width, _STRIDE_8_CHANNELS, _STRIDE_4_CHANNELS)
        self.output_hypernetworks_mlps = nn.ModuleList(
            MLP(width, width, width, _STRIDE_4_CHANNELS) for _ in range(_MASK_COUNT)
        )
        self.iou_prediction_head = MLP(width, width, width, _MASK_COUNT)

    def encode_boxes(self, boxes: Tensor, side: Tensor) -> Tensor:
        """Return the prompt tokens of [n, 4] `boxes` in pixels. The position encoding spans `side` pixels."""
        corners = self.positions((boxes.reshape(-1, 2, 2) + 0.5) / side) + self.point_embed.weight[2:]
        return self._append_padding_token(corners) if self.uses_sam2 else corners

    def encode_points(self, points: Tensor, side: float) -> Tensor:
        """Return the prompt tokens of [n, 2] `points` on objects. The position encoding spans `side` pixels."""
        return self._append_padding_token(self.positions((points[:, None] + 0.5) / side) + self.point_embed.weight[1])

    def _append_padding_token(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, self.not_a_point_embed.weight.expand(tokens.shape[0], 1, -1)], dim=1)

    def compute_context(self, features: tuple[Tensor, ...]) -> list[Tensor]:
        """Return the prompt-independent inputs of `forward`, as tables with a row for each image token.

        `features` is the backbone's output. The first block's image projections are the same for every prompt, so they
        are computed here. SAM 2's high-resolution maps are regrouped by token, so that one index gathers every table.
        """
        _, rows, columns, _ = features[0].shape
        image = features[0].flatten(0, 2) + self.no_mask_embed.weight
        positions = self.positions.encode_grid(rows, columns)[0]
        tables = [image, positions]
        if not self.uses_reference_ops:
            tables += self.first.project_image(image, positions)
        if self.uses_sam2:
            stride_8 = features[1].reshape(rows, 2, columns, 2 * _STRIDE_8_CHANNELS).transpose(1, 2)
            stride_4 = features[2].reshape(rows, 2, 2, columns, 2, 2 * _STRIDE_4_CHANNELS).permute(0, 3, 1, 4, 2, 5)
            tables += [stride_8.reshape(-1, 4 * _STRIDE_8_CHANNELS), stride_4.reshape(-1, 16 * _STRIDE_4_CHANNELS)]
        return tables

    def forward(
        self, context: list[Tensor], prompts: Tensor, cells: Tensor, best_only: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Decode `prompts` [n, tokens, 256], each in its window `cells` [n, rows, columns] of indices into `context`.

        Returns logits [n, masks, 4 * rows, 4 * columns] and predicted IoUs [n, masks]. With `best_only` there is one
        mask, that of the highest predicted IoU. Otherwise there are four.
        """
        prompt_count, rows, columns = cells.shape
        image, positions, *other_tables = (F.embedding(cells.flatten(1), table) for table in context)
        embeddings = (self.obj_score_token, self.iou_token, self.mask_tokens)
        output_tokens = torch.cat([embedding.weight for embedding in embeddings if embedding is not None])
        prompts = torch.cat([output_tokens.expand(prompt_count, -1, -1), prompts], dim=1)
        projections = self.first.project_image(image, positions) if self.uses_reference_ops else other_tables[:3]
        tokens, image = self.first(prompts, prompts, image, projections)
        tokens, image = self.second(tokens, prompts, image, self.second.project_image(image, positions))

        iou_token_index = int(self.uses_sam2)  # after SAM 2's object score token
        iou_and_masks = slice(iou_token_index, iou_token_index + 1 + _MASK_COUNT)
        attended = self.final_attn_token_to_image((tokens + prompts)[:, iou_and_masks], image + positions, image)
        tokens = self.norm_final_attn(tokens[:, iou_and_masks] + attended)
        iou = self.iou_prediction_head(tokens[:, 0])
        filters = torch.stack(
            [mlp(tokens[:, 1 + index]) for index, mlp in enumerate(self.output_hypernetworks_mlps)], dim=1
        )
        if best_only:
            best_index = iou.argmax(dim=1, keepdim=True)
            iou = iou.gather(1, best_index)
            filters = filters.gather(1, best_index[..., None].expand(-1, -1, _STRIDE_4_CHANNELS))
        logits = filters @ self._upscale_tokens(image, other_tables[-2:]).mT
        logits = logits.reshape(-1, rows, columns, 2, 2, 2, 2).permute(0, 1, 3, 5, 2, 4, 6)
        return logits.reshape(prompt_count, -1, 4 * rows, 4 * columns), iou.sigmoid() if self.uses_sam2 else iou

    def _upscale_tokens(self, image: Tensor, skips: list[Tensor]) -> Tensor:
        """Apply `output_upscaling` to [n, tokens, 256], and return [n, 16 * tokens, 32]. Only SAM 2 reads `skips`.

        A 2 x 2 transposed convolution of stride 2 is computed as a linear layer on each token.
        """

        def apply_transposed_conv(x: Tensor, stage: int, out_channels: int) -> Tensor:
            conv = self.output_upscaling[3 * stage]
            weight, bias = conv.get_parameter("weight"), conv.get_parameter("bias")
            x = F.linear(x, weight.permute(2, 3, 1, 0).flatten(0, 2), bias.repeat(4))
            if self.uses_sam2:
                x = x + skips[stage].reshape(x.shape)
            return x.reshape(x.shape[0], -1, out_channels)

        norm = self.output_upscaling[1]
        x = apply_transposed_conv(image, 0, _STRIDE_8_CHANNELS)
        x = F.layer_norm(x, (_STRIDE_8_CHANNELS,), norm.get_parameter("weight"), norm.get_parameter("bias"), 1e-6)
        return F.gelu(apply_transposed_conv(F.gelu(x), 1, _STRIDE_4_CHANNELS))
