"""PyTorch and the exported bundle against outputs of the GeCo authors' code."""

import gc
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import tallyrt
from tallyrt.backends.registry import open_backend
from tallyrt.core.bundle import Bundle
from tallyrt.core.encoded import Encoded
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.pipeline import PeakThreshold
from tallyrt_export.backends.torch_eager import TorchEagerBackend, create_reference_counter
from tallyrt_export.export import export_bundle
from tallyrt_training.checkpoints.upstream import import_upstream_checkpoint
from tallyrt_training.geco.model import prepare_network_input
from tests.support import seeded
from tests.support.build_engines import build_all_engines

HEAD_CASES = [("few_shot", 1024), ("few_shot", 1536), ("zero_shot", 1024)]


def assert_head_matches(pipeline, prototypes, expected):
    (tile,) = pipeline.image.tiles
    outputs = pipeline._run_decoder(tile, prototypes, PeakThreshold(0.001, 0), skip=0)
    objectness, count = pipeline.backend.read_outputs(outputs, "objectness", "count")
    np.testing.assert_allclose(objectness[::4, ::4], expected["objectness_every_4th"], atol=1e-3)
    assert count[0] == pytest.approx(expected["peak_total"], rel=1e-3)
    points, boxes, scores = pipeline.find_peaks(tile, prototypes, PeakThreshold(expected["peak_score"].min() - 0.01, 0))
    index_by_cell = {(y, x): index for index, (x, y) in enumerate((points / 2).astype(int).tolist())}
    top_indices = [index_by_cell[y, x] for y, x in expected["peak_yx"].tolist()]
    np.testing.assert_allclose(scores[top_indices], expected["peak_score"], atol=1e-3)
    np.testing.assert_allclose(boxes[top_indices], expected["peak_box"] * tile.size[0], atol=0.5)


@pytest.mark.parametrize(
    ("backend", "kind", "side"),
    [
        *((backend, *case) for backend in ("torch", "openvino") for case in HEAD_CASES),
        ("plain", "few_shot", 1024),
        ("onnxruntime", "zero_shot", 1024),
    ],
)
def test_head_matches_the_reference_outputs(reference, release_bundle, release_checkpoint, backend, kind, side):
    bundle = Bundle.open(release_bundle)
    if backend == "plain":
        release_counter = create_reference_counter(bundle, release_checkpoint.build_model())
    else:
        release_counter = GeCoCounter(bundle, open_backend(bundle, backend, "fp32", None))
    expected, grid = np.load(reference / f"head_{kind}_{side}.npz"), side // 16
    pipeline = release_counter.create_pipeline(Encoded(np.zeros((side, side, 3), np.uint8)), scale=1.0)
    embedding, hq = (
        seeded.generate_feature("embedding", (1, 256, grid, grid)),
        seeded.generate_feature("hq", (1, 32, 4 * grid, 4 * grid)),
    )
    pipeline.encode_tile = lambda tile: {"embedding": embedding, "hq_4": hq}
    if kind == "few_shot":
        prototypes = pipeline.compute_prototypes(expected["exemplars"])
    else:
        prototypes = pipeline.compute_zero_shot_prototype(pipeline.image.tiles[0])
    assert_head_matches(pipeline, prototypes, expected)


def create_coins_pipeline(counter, reference, expected):
    encoded = counter.encode(reference / "coins.png")
    return counter.create_pipeline(encoded, expected["exemplars"])


def test_network_input_matches_the_reference(reference, release_bundle):
    expected = np.load(reference / "coins_1024.npz")
    counter = GeCoCounter(Bundle.open(release_bundle), Mock(prepare_image=np.asarray))
    image = create_coins_pipeline(counter, reference, expected).image
    assert image.scale == pytest.approx(expected["scale"])
    pixels = prepare_network_input(
        **{name: torch.tensor(array) for name, array in image.build_encoder_inputs(image.tiles[0]).items()}
    )
    np.testing.assert_allclose(pixels[0, :, ::8, ::8], expected["input_every_8th"], atol=1e-3)


def assert_coins_match(counter, reference):
    expected = np.load(reference / "coins_1024.npz")
    pipeline = create_coins_pipeline(counter, reference, expected)
    (tile,) = pipeline.image.tiles
    embedding, hq = pipeline.backend.read_outputs(pipeline.encode_tile(tile), "embedding", "hq_4")
    np.testing.assert_allclose(embedding[0, :, ::4, ::4], expected["embedding_every_4th"], atol=1e-3)
    np.testing.assert_allclose(hq[0, :, ::16, ::16], expected["hq_every_16th"], atol=2e-3)
    assert_head_matches(pipeline, pipeline.compute_prototypes(expected["exemplars"] * pipeline.image.scale), expected)
    boxes = expected["prompt_boxes"].astype(float)
    refined, masks = pipeline.refine_boxes(tile, boxes, full=True, masks=True)
    np.testing.assert_allclose(refined, expected["refined_boxes"], atol=1)
    areas = np.array([mask.area for mask in masks]) * pipeline.image.scale**2
    np.testing.assert_allclose(areas, expected["mask_area"], rtol=0.02)
    qualities = np.concatenate([quality for *_, quality in pipeline.predict_mask_logits(tile, boxes, full=True)])
    np.testing.assert_allclose(qualities, expected["refined_score"], atol=1e-3)
    np.testing.assert_allclose(pipeline.refine_boxes(tile, boxes, full=False, masks=False)[0], refined, atol=4)


@pytest.mark.slow
def test_vit_h_model_matches_the_reference_outputs(reference, tmp_path):
    """Import a file laid out like GeCo.pth, whose missing SAM parts come from the hub, and export it."""
    state = seeded.generate_upstream_head(reference, "few_shot")
    torch.save({"model": {f"module.{name}": tensor for name, tensor in state.items()}}, tmp_path / "GeCo.pth")
    checkpoint = import_upstream_checkpoint(tmp_path / "GeCo.pth")
    moved = export_bundle(checkpoint, tmp_path / "exported", "fp32").path.rename(tmp_path / "moved")
    assert sum(file.stat().st_size for file in moved.glob("encoder.*")) > 2**31
    assert_coins_match(tallyrt.load(moved, precision="fp32"), reference)
    gc.collect()
    assert_coins_match(GeCoCounter(Bundle.open(moved), TorchEagerBackend(checkpoint.build_model())), reference)
    gc.collect()
    assert len(build_all_engines(Bundle.open(moved), tmp_path / "engines", worker_count=1)) == 8
