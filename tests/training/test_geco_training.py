import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tallyrt.core.boxes import compute_iou, get_box_centers
from tallyrt.core.protocols import get_protocol
from tallyrt.counters.geco.scaled_image import ScaledImage
from tallyrt.datasets.readers.fsc147 import read_fsc147
from tallyrt.errors import CheckpointError
from tallyrt.evaluation.evaluate import evaluate_counter
from tallyrt.samples import COINS
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint
from tallyrt_training.engine.recipe import GeCoRecipe
from tallyrt_training.geco.config import PRESETS
from tallyrt_training.geco.model import GeCo, prepare_network_input
from tallyrt_training.tasks.geco import augmentation, feature_cache
from tallyrt_training.tasks.geco.calibration import calibrate_threshold
from tallyrt_training.tasks.geco.episodes import concatenate_views
from tallyrt_training.tasks.geco.losses import Prediction, compute_dense_detection_loss, match_boxes
from tallyrt_training.tasks.geco.point_boxes import build_centered_boxes, estimate_boxes, estimate_object_size
from tallyrt_training.tasks.geco.train import GeCoTrainer, select_held_out_classes, train_geco
from tests.support import seeded

TINY_CONFIG, CPU = PRESETS["geco-tiny"], torch.device("cpu")


@given(st.sampled_from([augmentation.sample_plain_scene, augmentation.sample_dense_scene]), st.integers(0, 9999))
def test_augmentation_keeps_labels_on_their_objects(augment, seed):
    pixels, boxes = np.zeros((200, 300, 3), np.uint8), np.array([[20, 30, 80, 70], [200, 120, 240, 180]])
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255
    sizes = boxes[:, 2:] - boxes[:, :2]
    original = augmentation.Scene(pixels, 1.0, get_box_centers(boxes), boxes.astype(float), sizes, sizes)
    scene = augment(original, TINY_CONFIG.settings, np.random.default_rng(seed))
    x, y = np.concatenate([scene.points, get_box_centers(scene.exemplars)]).astype(int).T
    assert len(scene.points) and (scene.pixels[y, x] > 100).all()
    if len(scene.exemplars):
        assert (
            compute_iou(scene.exemplars[:, None], build_centered_boxes(scene.points, scene.object_sizes))
            .max(axis=1)
            .min()
            > 0.75
        )


def test_estimate_boxes_recovers_object_boxes_from_points(coins):
    model, boxes = Checkpoint.create_untrained(TINY_CONFIG).build_model(), np.array(COINS.exemplars, float)
    image = ScaledImage(get_protocol(TINY_CONFIG.settings), coins.pixels, 1.0)
    (tile,) = image.tiles
    inputs = {name: torch.tensor(array) for name, array in image.build_encoder_inputs(tile).items()}
    features = model.backbone(prepare_network_input(**inputs))
    estimated_boxes, is_segmented = estimate_boxes(
        model.refiner, features, tile.size, get_box_centers(boxes) + 4, np.array([[48.0, 48]])
    )
    assert is_segmented.all() and compute_iou(estimated_boxes, boxes).min() > 0.85
    assert estimate_object_size(model.refiner, features, tile.size, get_box_centers(boxes)) == pytest.approx(50, abs=5)


@given(st.integers(0, 9999))
def test_concatenate_views_keeps_only_the_labels_of_the_first_view(seed):
    rng, views = np.random.default_rng(seed), []
    for marker in (1, -1):
        size = rng.integers(20, 400, 2)
        points, (columns, rows) = rng.random((30, 2)) * size, -(-size // 64) * 4
        coarse, fine = torch.full((1, rows, columns, 1), marker), torch.zeros(1, 4 * rows, 4 * columns, 1)
        fine[0, points[:, 1] // 4, points[:, 0] // 4] = marker
        labels = {"points": points, "boxes": build_centered_boxes(points, np.full(2, 30)), "size": size}
        label_tensors = {name: torch.tensor(array).float() for name, array in labels.items()}
        views.append({"features.0": coarse, "features.1": fine} | label_tensors)
    concatenated = concatenate_views(*views, rng)
    x, y = (concatenated["points"] // 4).long().T
    marked_cells = (concatenated["features.1"][0, ..., 0] == 1).nonzero().tolist()
    assert set(zip(y.tolist(), x.tolist(), strict=True)) == set(map(tuple, marked_cells))
    assert concatenated["features.0"].unique().tolist() == [-1, 1]
    assert concatenated["size"].tolist() == [16 * side for side in concatenated["features.0"].shape[2:0:-1]]
    assert (
        (concatenated["boxes"][:, :2] <= concatenated["points"])
        & (concatenated["points"] <= concatenated["boxes"][:, 2:])
    ).all()


def test_match_boxes_is_one_to_one_and_requires_overlap():
    boxes = torch.tensor([[0.0, 0, 10, 10], [6, 0, 16, 10], [90, 90, 99, 99]])
    predicted = torch.tensor([[4.0, 0, 14, 10], [1, 0, 11, 10], [50, 50, 60, 60]])
    assert [indices.tolist() for indices in match_boxes(predicted, torch.zeros(3), boxes)] == [[0, 1], [1, 0]]


def test_dense_detection_loss_raises_object_scores_and_lowers_false_positives():
    decoder = GeCo(TINY_CONFIG).head.query_decoder
    prediction = Prediction(TINY_CONFIG.settings, decoder, torch.zeros(1, 32, 64, 64), torch.tensor([256.0, 256]))
    scores = prediction.scores = torch.zeros(64, 64)
    scores[10, 10], scores[50, 50] = 0.6, 0.7
    points = torch.tensor([[44.0, 44], [200, 40]])
    scores.requires_grad_()
    compute_dense_detection_loss(prediction, points, torch.cat([points - 20, points + 20], dim=1)).backward()
    assert scores.grad.nonzero().tolist() == [[10, 10], [10, 50], [50, 50]]
    assert (scores.grad[scores.grad != 0] * 8).tolist() == pytest.approx([2 * (0.6 - 1), 2 * (0 - 1), 2 * 0.7])


def test_calibrate_threshold_minimizes_the_count_error():
    scored_views = [(np.array([0.9, 0.8, 0.41, 0.39]), 3), (np.array([0.39, 0.2]), 0)]
    settings, error = calibrate_threshold(TINY_CONFIG.settings, scored_views)
    assert (settings.floor, error) == (0.4, 0)


def test_train_geco_lowers_the_loss_and_resumes_exactly(dataset, tmp_path, monkeypatch):
    recipe = GeCoRecipe(
        held_out_share=0.5, pretraining_steps=30, detection_steps=6, samples_per_step=1, learning_rate=5e-3
    )
    samples = read_fsc147(dataset, "train")
    uninterrupted = Checkpoint.load(
        train_geco(TINY_CONFIG, samples, tmp_path / "uninterrupted", recipe, tmp_path / "cache")
    )
    losses = [json.loads(line)["loss"] for line in (tmp_path / "uninterrupted" / "log.jsonl").read_text().splitlines()]
    assert losses[2] < 0.9 * losses[0] and len(uninterrupted.notes["held_out_classes"]) == 1

    run_step = GeCoTrainer._run_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GeCoTrainer, "_run_step", lambda self: 1 / 0 if self.step == 25 else run_step(self))
        train_geco(TINY_CONFIG, samples, tmp_path / "interrupted", recipe, tmp_path / "cache")
    resumed = Checkpoint.load(train_geco(TINY_CONFIG, samples, tmp_path / "interrupted", recipe, tmp_path / "cache"))
    torch.testing.assert_close(resumed.tensors, uninterrupted.tensors, atol=1e-4, rtol=0)
    with pytest.raises(CheckpointError, match="another preset, data set or seed"):
        train_geco(TINY_CONFIG, samples, tmp_path / "uninterrupted", replace(recipe, seed=1), tmp_path / "cache")
    with pytest.raises(CheckpointError, match="--detection-steps 6, not 9"):
        train_geco(
            TINY_CONFIG, samples, tmp_path / "interrupted", replace(recipe, detection_steps=9), tmp_path / "cache"
        )


def test_geco_trainer_trains_the_head_of_the_paper(dataset, tmp_path):
    config = replace(PRESETS["geco-b"], vit=seeded.SMALL_VIT, decoder_widths=(16, 16, 16))
    recipe = GeCoRecipe(views_per_image=1, pretraining_steps=1, detection_steps=1, samples_per_step=1)
    model = GeCo(config)
    views = feature_cache.plan_views(read_fsc147(dataset, "train"), Checkpoint(config, {}), recipe, tmp_path)[:1]
    feature_cache.populate_cache(views, model, CPU)
    initial_weight = model.head.features.compress_vit_feat[0].weight.clone()
    GeCoTrainer(config, model.head, recipe, views, tmp_path).run()
    assert not torch.equal(model.head.features.compress_vit_feat[0].weight, initial_weight)


def test_shipped_threshold_was_calibrated_on_classes_outside_val(fsc147):
    held_out = set(Checkpoint.load(SHIPPED_PATHS["geco-tiny"]).notes["held_out_classes"])
    assert held_out == select_held_out_classes(read_fsc147(fsc147, "train"), GeCoRecipe())
    assert held_out and not held_out & {sample.category for sample in read_fsc147(fsc147, "val")}


def test_default_bundle_counts_photographs_of_unseen_classes(fsc147, counter):
    images = evaluate_counter(counter, read_fsc147(fsc147, "val")[::80])["images"]
    assert np.median([abs(row["error"]) / row["truth"] for row in images]) < 0.2
