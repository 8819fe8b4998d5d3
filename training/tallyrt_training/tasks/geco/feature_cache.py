"""The frozen backbone's features for augmented views of the training images, cached on disk."""

from __future__ import annotations

import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from tallyrt.core.boxes import clip_boxes
from tallyrt.core.protocols import get_protocol
from tallyrt.counters.geco.scaled_image import ScaledImage
from tallyrt.datasets import LabeledImage
from tallyrt.utils.files import write_atomically
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.engine import distributed
from tallyrt_training.engine.recipe import GeCoRecipe
from tallyrt_training.engine.trainer import autocast_bf16
from tallyrt_training.geco.config import GeCoConfig
from tallyrt_training.geco.model import GeCo, prepare_network_input

from . import augmentation
from .point_boxes import build_centered_boxes, estimate_boxes, estimate_object_size

ViewKind = Literal["plain", "dense", "blank"]
ViewTensors = dict[str, Tensor]

_BLANK_VIEWS_PER_IMAGE = 0.015
_DENSE_PROBABILITY = 0.55  # for the views after each image's first


@dataclass(frozen=True)
class View:
    """One cached scene. The name of the file at `path` is a hash of everything that determines its content."""

    path: Path
    kind: ViewKind
    sample: LabeledImage | None

    @property
    def image_path(self) -> Path | None:
        """The path of the source image, or None for a blank view."""
        return self.sample.path if self.sample else None

    @property
    def category(self) -> str | None:
        """The class of the labeled objects, or None if there are none."""
        return self.sample.category if self.sample and len(self.sample.points) else None

    def load(self, device: torch.device) -> ViewTensors:
        """Read the cached tensors onto `device`. Coordinates are in network pixels.

        `features.N` are the backbone's outputs, `points`, `boxes` and `exemplars` the labels, and `size` the (width,
        height) without padding. `traced` marks the boxes that may serve as exemplars: those that the data set labels
        and the crop leaves whole, and those that come from a SAM mask.
        """
        return load_file(self.path, str(device))


def get_features(tensors: ViewTensors) -> list[Tensor]:
    """Return the backbone's outputs of a loaded view, in fp32."""
    return [tensors[name].float() for name in sorted(tensors) if name.startswith("features.")]


def plan_views(
    samples: list[LabeledImage], checkpoint: Checkpoint, recipe: GeCoRecipe, cache_directory: Path
) -> list[View]:
    """Return the views of a run, without encoding them.

    First comes one plain view of each image, then extra views that favor crowded images, then blank views.
    """
    rng = np.random.default_rng(recipe.seed)
    weights = np.sqrt([len(sample.points) + 1 for sample in samples])
    extra_count = max(round(len(samples) * (recipe.views_per_image - 1)), recipe.least_views - len(samples))
    extra_samples = [samples[index] for index in rng.choice(len(samples), extra_count, p=weights / weights.sum())]
    # Most views of a small data set are plain.
    dense_probability = _DENSE_PROBABILITY * min(1, len(samples) / max(extra_count, 1))
    plan: list[tuple[ViewKind, LabeledImage | None]] = [("plain", sample) for sample in samples]
    for extra_sample in extra_samples:
        is_dense = rng.random() < dense_probability and len(extra_sample.points) > 0
        plan.append(("dense" if is_dense else "plain", extra_sample))
    plan += [("blank", None)] * round(len(samples) * _BLANK_VIEWS_PER_IMAGE + 1)

    config, frozen = checkpoint.config, checkpoint.extract_frozen_components()
    assert isinstance(config, GeCoConfig)
    backbone_id = frozen.compute_digest() if frozen.tensors else config.hub_revision
    compute_checksum = cache(lambda path: zlib.crc32(path.read_bytes()))

    def compute_cache_path(index: int, kind: ViewKind, sample: LabeledImage | None) -> Path:
        sample_key = None
        if sample:
            labels = [array.tolist() for array in (sample.points, sample.exemplars, sample.boxes) if array is not None]
            sample_key = [compute_checksum(sample.path), *labels]
        key = json.dumps([backbone_id, config.settings.protocol, recipe.seed, index, kind, sample_key])
        return cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.safetensors"

    return [View(compute_cache_path(index, kind, sample), kind, sample) for index, (kind, sample) in enumerate(plan)]


def populate_cache(views: list[View], model: GeCo, device: torch.device) -> None:
    """Encode and write the `views` that are not on disk. The workers of each machine divide the work."""
    local_views = views[distributed.get_local_shard()]
    for view in tqdm(local_views, "caching features", unit="view", disable=distributed.get_rank() > 0 or None):
        if not view.path.exists():
            with write_atomically(view.path) as temporary_path:
                tensors = _encode_view(view, model, device)
                save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, temporary_path)
    distributed.wait_for_workers()


def _run_backbone(
    scene: augmentation.Scene, model: GeCo, device: torch.device
) -> tuple[ScaledImage, tuple[Tensor, ...]]:
    image = ScaledImage(get_protocol(model.config.settings), scene.pixels, scene.scale)
    (tile,) = image.tiles
    inputs = {name: torch.tensor(array, device=device) for name, array in image.build_encoder_inputs(tile).items()}
    return image, tuple(feature_map.float() for feature_map in model.backbone(prepare_network_input(**inputs)))


def _load_scene_with_sizes(sample: LabeledImage, model: GeCo, device: torch.device) -> augmentation.Scene:
    """Load `sample`. If it has points but no exemplar, SAM estimates the object size, which sets the scale."""
    scene = augmentation.load_scene(sample)
    if len(scene.exemplars) or len(scene.points) == 0:
        return scene
    crop = augmentation.crop_by_point_spacing(scene, model.config.settings, np.random.default_rng(0))
    image, features = _run_backbone(crop, model, device)
    object_size = estimate_object_size(model.refiner, features, image.tiles[0].size, crop.points * crop.scale)
    return replace(scene, exemplar_sizes=object_size[None] / crop.scale)


@torch.no_grad()
def _encode_view(view: View, model: GeCo, device: torch.device) -> ViewTensors:
    """Return the tensors that `View.load` describes. The view's hash seeds its augmentation."""
    rng = np.random.default_rng(int(view.path.stem, 16))
    with autocast_bf16(device):
        if view.sample:
            augment = augmentation.sample_dense_scene if view.kind == "dense" else augmentation.sample_plain_scene
            scene = augment(_load_scene_with_sizes(view.sample, model, device), model.config.settings, rng)
        else:
            scene = augmentation.generate_blank_scene(rng)
        image, features = _run_backbone(scene, model, device)
        points = np.minimum(scene.points * scene.scale, np.array(image.size) - 0.5)
        if scene.object_sizes is None:
            exemplar_sizes = scene.exemplar_sizes * scene.scale
            boxes, is_traced = estimate_boxes(model.refiner, features, image.tiles[0].size, points, exemplar_sizes)
        else:
            unclipped_boxes = build_centered_boxes(points, np.maximum(scene.object_sizes * scene.scale, 1))
            boxes = clip_boxes(unclipped_boxes, image.size)
            is_traced = np.abs(boxes - unclipped_boxes).max(axis=1) < 1
    labels = {"points": points, "boxes": boxes, "exemplars": scene.exemplars * scene.scale, "size": image.size}
    return {
        **{f"features.{index}": feature_map.half() for index, feature_map in enumerate(features)},
        **{name: torch.tensor(array, dtype=torch.float32) for name, array in labels.items()},
        "traced": torch.tensor(is_traced),
    }
