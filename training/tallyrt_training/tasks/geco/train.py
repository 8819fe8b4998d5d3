"""Training of GeCo's head on cached features: Gaussian pretraining, then the dense detection loss."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tallyrt.datasets import LabeledImage
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.engine.distributed import get_rank, select_device
from tallyrt_training.engine.recipe import GeCoRecipe
from tallyrt_training.engine.trainer import Trainer, build_optimizers
from tallyrt_training.geco.config import GeCoConfig
from tallyrt_training.geco.model import Head, Standardize
from tallyrt_training.tasks.finished_run import needs_checkpoint, save_new_checkpoint

from .calibration import calibrate_threshold, score_views
from .episodes import EpisodeSampler
from .feature_cache import View, get_features, plan_views, populate_cache
from .losses import compute_dense_detection_loss, compute_gaussian_loss

_WARMUP_STEPS = 200
_STATISTICS_VIEW_COUNT = 200


def train_geco(
    config: GeCoConfig,
    samples: list[LabeledImage],
    output_directory: Path,
    recipe: GeCoRecipe,
    cache_directory: Path,
    initial_checkpoint: Checkpoint | None = None,
) -> Path:
    """Train a new head, or fine-tune that of `initial_checkpoint`, and return the path of the resulting checkpoint.

    The backbone's features are cached in `cache_directory`. An interrupted run in `output_directory` is resumed.
    A finished run's checkpoint is returned unchanged, and a run with other settings raises `CheckpointError`.
    """
    device = select_device()
    checkpoint = initial_checkpoint or Checkpoint.create_untrained(config, recipe.seed)
    # Fine-tuning must learn every class of the data set.
    held_out_classes = set() if initial_checkpoint else select_held_out_classes(samples, recipe)
    held_out_paths = {sample.path for sample in samples if sample.category in held_out_classes}
    held_out_paths = held_out_paths or select_held_out_images(samples, recipe)
    views = plan_views(samples, checkpoint, recipe, cache_directory)
    training_views = [view for view in views if view.image_path not in held_out_paths]
    model = checkpoint.build_model().to(device)
    trainer = GeCoTrainer(config, model.head, recipe, training_views, output_directory, initial_checkpoint)
    checkpoint_path = output_directory / f"{config.name}.safetensors"
    should_save = get_rank() == 0 and needs_checkpoint(trainer, checkpoint_path)
    populate_cache(views, model, device)
    del model

    trainer.run()
    if should_save:
        head = trainer.ema_model.module
        # Dense views are too difficult to calibrate on.
        calibration_views = [view for view in views if view.image_path in held_out_paths and view.kind == "plain"]
        notes: dict[str, Any] = {"recipe": asdict(recipe), "held_out_classes": sorted(held_out_classes)}
        if scored_views := score_views(config, head, calibration_views):
            settings, notes["held_out_mae"] = calibrate_threshold(config.settings, scored_views)
            config = replace(config, settings=settings)
        trained = Checkpoint.from_head(config, head, **notes)
        tensors = checkpoint.extract_frozen_components().tensors | trained.tensors
        save_new_checkpoint(replace(trained, tensors=tensors), checkpoint_path)
    return checkpoint_path


def select_held_out_images(samples: list[LabeledImage], recipe: GeCoRecipe) -> set[Path]:
    """Return the paths of a random `recipe.held_out_share` of the images, for a run that holds out no class."""
    paths = sorted({sample.path for sample in samples})
    held_out_count = min(round(recipe.held_out_share * len(paths)), len(paths) - 1)
    permutation = np.random.default_rng(recipe.seed).permutation(len(paths))
    return {paths[index] for index in permutation[:held_out_count]}


def select_held_out_classes(samples: list[LabeledImage], recipe: GeCoRecipe) -> set[str]:
    """Return several small classes that together have about `recipe.held_out_share` of the images."""
    class_sizes = Counter(sample.category for sample in samples)
    remaining_count = recipe.held_out_share * len(samples)
    max_class_size = max(remaining_count / 3, 1)
    selected = set()
    for name in np.random.default_rng(recipe.seed).permutation(sorted(class_sizes)).tolist():
        if class_sizes[name] <= min(remaining_count, max_class_size):
            selected.add(name)
            remaining_count -= class_sizes[name]
    return selected


def _is_hidden_matrix(parameter: Tensor) -> bool:
    """Return False for vectors, and for output layers, the zero-shot query and layers with two inputs."""
    return parameter.ndim > 1 and min(parameter.shape[:2]) > 4


class GeCoTrainer(Trainer):
    """Trains `head` on episodes from `views`, whose features must be cached before `run`."""

    def __init__(
        self,
        config: GeCoConfig,
        head: Head,
        recipe: GeCoRecipe,
        views: list[View],
        output_directory: Path,
        initial_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.config, self.recipe, self.views, self.head = config, recipe, views, head
        self.is_fine_tuning = initial_checkpoint is not None
        views_checksum = zlib.crc32(" ".join(view.path.name for view in views).encode())
        initial_digest = initial_checkpoint.compute_digest() if initial_checkpoint else "new"
        run_identity = f"{config.name} {views_checksum} {initial_digest}"
        optimizers = build_optimizers(
            ((parameter, recipe.learning_rate, _is_hidden_matrix(parameter)) for parameter in head.parameters()),
            recipe.weight_decay,
        )
        total_steps = recipe.pretraining_steps + recipe.detection_steps
        super().__init__(head, optimizers, run_identity, recipe, total_steps, output_directory)
        self.milestones = (recipe.pretraining_steps,)
        self.episode_sampler = EpisodeSampler(config, views, self.device)

    def initialize_weights(self) -> None:
        """Set the statistics of the `Standardize` layers from a subset of the views, unless the run is fine-tuning."""
        if self.is_fine_tuning:
            return
        views = self.views[:: max(1, len(self.views) // _STATISTICS_VIEW_COUNT)]
        layers = [module for module in self.head.modules() if isinstance(module, Standardize)]
        for index, layer in enumerate(layers):
            tokens = [get_features(view.load(self.device))[index].flatten(0, 2) for view in views]
            layer.deviation, layer.mean = torch.std_mean(torch.cat(tokens), dim=0)

    def get_lr_factor(self) -> float:
        detection_step = self.step - self.recipe.pretraining_steps
        decay = 1 - detection_step / self.recipe.detection_steps if detection_step >= 0 else 1.0
        return min((self.step + 1) / _WARMUP_STEPS, decay)

    def compute_losses(self, rng: np.random.Generator) -> Iterator[Tensor]:
        for _ in range(self.recipe.samples_per_step):
            episode = self.episode_sampler.sample_episode(rng)
            prediction = episode.run_head(self.config, self.head, rng)
            loss = compute_gaussian_loss(prediction, *episode.labels)
            if self.step >= self.recipe.pretraining_steps and self.recipe.detection_weight:
                detection_loss = compute_dense_detection_loss(prediction, *episode.labels)
                loss = self.recipe.detection_weight * detection_loss + self.recipe.gaussian_weight * loss
            yield loss
