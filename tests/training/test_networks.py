"""SAM and SAM 2 against the transformers package, and each optimized rewrite against its reference ops."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.checkpoints.hub import convert_hub_state
from tallyrt_training.geco.config import PRESETS, ViTConfig
from tallyrt_training.geco.model import GeCo
from tests.support import seeded

BOXES = torch.tensor([[100.0, 200, 400, 500], [610, 40, 655, 130]])


@pytest.fixture(autouse=True)
def seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def generate_image(height, width):
    return F.interpolate(torch.randn(1, 3, 24, 24), (height, width), mode="bicubic")


def assert_same_masks(model, features, expected, side=1024):
    refiner, grid = model.refiner, side // 16
    cells = torch.arange(grid * grid).reshape(grid, grid).expand(len(BOXES), -1, -1)
    arguments = refiner.compute_context(features), refiner.encode_boxes(BOXES, torch.tensor(float(side))), cells
    logits, predicted_iou = refiner(*arguments, best_only=False)
    assert_close(logits[:, 1:], expected.pred_masks[0], atol=1e-3, rtol=1e-3)
    assert_close(predicted_iou[:, 1:], expected.iou_scores[0], atol=1e-4, rtol=1e-3)
    assert_close(
        refiner(*arguments)[0][:, 0], logits[range(len(BOXES)), predicted_iou.argmax(dim=1)], atol=1e-4, rtol=1e-4
    )


def test_sam2_matches_transformers():
    config, image = PRESETS["geco-tiny"], generate_image(1024, 1024)
    model = Checkpoint.create_untrained(config).build_model()
    reference_model = transformers.Sam2Model.from_pretrained(config.hub_model, revision=config.hub_revision)
    outputs = reference_model(pixel_values=image, input_boxes=BOXES[None])
    features = model.backbone(image)
    for actual, expected in zip(features, reversed(outputs.image_embeddings), strict=True):
        assert_close(actual.permute(0, 3, 1, 2), expected, atol=1e-4, rtol=1e-4)
    assert_same_masks(model, features, outputs)


@pytest.mark.parametrize("uses_reference_ops", [True, False])
@pytest.mark.parametrize("side", [1024, 1536])
def test_sam_matches_transformers(side, uses_reference_ops):
    """At 1536, the transformers model gets position tables that are interpolated as in the GeCo release."""

    def interpolate_table(table):
        return F.interpolate(table, scale_factor=side / 1024, mode="bilinear", align_corners=True)

    vision_config = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "global_attn_indexes": [1]}
    reference_model = transformers.SamModel(
        transformers.SamConfig(vision_config=vision_config, mask_decoder_config={"layer_norm_eps": 1e-5})
    )
    for name, tensor in reference_model.eval().state_dict().items():
        tensor.copy_(seeded.generate_weight("gaussian_matrix" if "positional_emb" in name else name, tensor.shape))
    model = GeCo(replace(PRESETS["geco-b"], vit=ViTConfig(32, 2, 2, (1,))))
    missing_keys = model.load_state_dict(convert_hub_state(reference_model.state_dict()), strict=False).missing_keys
    assert all(name.startswith("head.") for name in missing_keys)
    model.use_reference_ops(uses_reference_ops)

    encoder, positions = (
        reference_model.vision_encoder,
        interpolate_table(reference_model.get_image_wide_positional_embeddings()),
    )
    encoder.pos_embed.data = interpolate_table(encoder.pos_embed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    encoder.patch_embed.image_size = (side, side)
    reference_model.get_image_wide_positional_embeddings = lambda: positions
    reference_model.prompt_encoder.image_embedding_size, reference_model.prompt_encoder.input_image_size = (
        (side // 16,) * 2,
        side,
    )
    image = generate_image(side, side)
    embedding, features = reference_model.get_image_embeddings(image), model.backbone(image)
    assert_close(features[0].permute(0, 3, 1, 2), embedding, atol=1e-3, rtol=1e-3)
    assert_same_masks(model, features, reference_model(image_embeddings=embedding, input_boxes=BOXES[None]), side)


@pytest.mark.parametrize("shape", [(128, 128), (448, 192), (256, 576)])
def test_hiera_rewrites_match_the_reference_ops(shape):
    model, image = seeded.randomize_position_tables(GeCo(PRESETS["geco-tiny"])), generate_image(*shape)
    rewritten = model.backbone(image)
    model.use_reference_ops(True)
    assert_close(rewritten, model.backbone(image), atol=1e-4, rtol=1e-4)


def test_refiner_upscaling_matches_the_transposed_convolutions():
    refiner, image = GeCo(replace(PRESETS["geco-b"], vit=seeded.SMALL_VIT)).refiner, torch.randn(1, 256, 3, 5)
    expected = F.gelu(refiner.output_upscaling(image)).reshape(32, 3, 2, 2, 5, 2, 2).permute(1, 4, 2, 5, 3, 6, 0)
    assert_close(refiner._upscale_tokens(image.flatten(2).mT, [])[0], expected.reshape(-1, 32))


@pytest.mark.parametrize("preset", ["geco-tiny", "geco-b"])
def test_query_decoder_at_peaks_matches_the_dense_output(preset):
    config = PRESETS[preset]
    decoder = GeCo(replace(config, vit=config.vit and seeded.SMALL_VIT)).head.query_decoder
    unpacked = torch.randn(1, config.decoder_widths[-1], 12, 20)
    objectness, distances = decoder.predict_dense(unpacked)
    assert_close(decoder.activate_logits(decoder.compute_logits(unpacked)), objectness)
    assert_close(decoder.predict_distances(unpacked, torch.arange(objectness.numel())), distances.flatten(0, 1))


def test_head_ignores_masked_prototypes():
    head = GeCo(PRESETS["geco-tiny"]).head
    maps = [torch.randn(1, channels, 8 * step, 8 * step) for channels, step in ((256, 1), (64, 2), (32, 4))]
    prototypes, valid = torch.randn(2, 32, 256), (torch.arange(32) < 3).float().expand(2, -1)
    assert_close(head(maps, prototypes, valid), head(maps, prototypes[:, :3], valid[:, :3]))
