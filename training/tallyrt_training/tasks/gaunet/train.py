"""Training of GauNet on crops of point-labeled images."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from tallyrt.core.tiling import SIDE_MULTIPLE
from tallyrt.datasets import LabeledImage
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.engine.distributed import get_rank, select_device
from tallyrt_training.engine.recipe import GauNetRecipe
from tallyrt_training.engine.trainer import Trainer, autocast_bf16, build_optimizers
from tallyrt_training.gaunet.config import GauNetConfig
from tallyrt_training.tasks.finished_run import needs_checkpoint, save_new_checkpoint

from .calibration import calibrate_floor
from .crops import CropSampler
from .pretrained import PRETRAINED_SPECS, load_pretrained_weights
from .targets import add_annotation_noise, compute_density_loss

_GEOMETRY_LR_FACTOR = 5.0  # offsets and blur logits are of order 1, much larger than the other weights
_WARMUP_FRACTION = 0.03
_MAX_FITTING_PIXELS = 4_000_000


def train_gaunet(
    config: GauNetConfig,
    samples: list[LabeledImage],
    output_directory: Path,
    recipe: GauNetRecipe,
    initial_checkpoint: Checkpoint | None = None,
) -> Path:
    """Train a new model, or fine-tune `initial_checkpoint`, and return the path of the resulting checkpoint.

    An interrupted run in `output_directory` is resumed.
    A finished run's checkpoint is returned unchanged, and a run with other settings raises `CheckpointError`.
    """
    training_samples, held_out_samples = split_held_out(samples, recipe.held_out_share)
    for sample in tqdm([*training_samples, *held_out_samples], "checking images", disable=None, delay=1, leave=False):
        sample.read_pixels()  # report a corrupt file now, not hours into the run
    trainer = GauNetTrainer(config, training_samples, recipe, output_directory, initial_checkpoint)
    checkpoint_path = output_directory / f"{config.name}.safetensors"
    should_save = get_rank() == 0 and needs_checkpoint(trainer, checkpoint_path)
    trainer.run()
    if should_save:
        model = trainer.ema_model.module.eval()
        held_out_names = [sample.path.name for sample in held_out_samples]
        notes: dict[str, Any] = {"recipe": asdict(recipe), "held_out_images": held_out_names}
        if held_out_samples:
            settings, metrics = calibrate_floor(model, held_out_samples)
            config = replace(config, settings=settings)
            notes |= metrics
        tensors = {name: tensor.detach().cpu() for name, tensor in model.state_dict().items()}
        save_new_checkpoint(Checkpoint(config, tensors, notes), checkpoint_path)
    return checkpoint_path


def split_held_out(samples: list[LabeledImage], fraction: float) -> tuple[list[LabeledImage], list[LabeledImage]]:
    """Return the training samples, and a held-out `fraction` that is evenly spaced in order of object count."""
    by_object_count = sorted(samples, key=lambda sample: len(sample.points))
    held_out_count = int(fraction * len(samples))
    held_out_indices = {int((index + 0.5) * len(samples) / held_out_count) for index in range(held_out_count)}
    training_samples = [sample for index, sample in enumerate(by_object_count) if index not in held_out_indices]
    return training_samples, [by_object_count[index] for index in sorted(held_out_indices)]


class GauNetTrainer(Trainer):
    """Trains a GauNet with the density loss, under a linear warmup and a linear decay of the learning rate."""

    def __init__(
        self,
        config: GauNetConfig,
        samples: list[LabeledImage],
        recipe: GauNetRecipe,
        output_directory: Path,
        initial_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.recipe, self.is_fine_tuning = recipe, initial_checkpoint is not None
        self.pretrained_spec = PRETRAINED_SPECS.get(config.network)
        rng = np.random.default_rng(recipe.seed)  # noise is sampled once: a label has the same error in every epoch
        samples = [
            replace(sample, points=add_annotation_noise(sample.points, recipe.annotation_noise, rng))
            for sample in samples
        ]
        crop_side = math.ceil(recipe.crop / SIDE_MULTIPLE) * SIDE_MULTIPLE
        self.crop_sampler = CropSampler(samples, crop_side, config.settings.cell)
        checkpoint = initial_checkpoint or Checkpoint.create_untrained(config, recipe.seed)
        self.model = checkpoint.build_model().to(select_device())
        # Batches of a few crops would degrade the statistics of pretrained batch norms.
        self.model.train(not (self.pretrained_spec or self.is_fine_tuning))

        labels_checksum = zlib.crc32(
            b"".join(sample.path.name.encode() + sample.points.astype(np.float32).tobytes() for sample in samples)
        )
        initial_digest = initial_checkpoint.compute_digest() if initial_checkpoint else "new"
        run_identity = f"{config.name} {recipe.seed} {labels_checksum} {initial_digest}"
        optimizers = build_optimizers(self._iterate_trained_parameters(), recipe.weight_decay)
        super().__init__(self.model, optimizers, run_identity, recipe, recipe.steps, output_directory)

    def _iterate_trained_parameters(self) -> Iterator[tuple[Tensor, float, bool]]:
        """Yield the items that `build_optimizers` takes."""
        spec = self.pretrained_spec
        for name, parameter in self.model.network.named_parameters():
            if spec and name.startswith(spec.frozen_prefixes):
                continue
            is_geometry = name.endswith(("raw_offsets", "logits"))
            if is_geometry:
                lr_factor = _GEOMETRY_LR_FACTOR
            elif spec and name.startswith(spec.loaded_prefixes):
                lr_factor = spec.lr_factor
            else:
                lr_factor = 1.0
            is_hidden_matrix = parameter.ndim > 1 and not is_geometry and not name.startswith("output.")
            yield parameter, self.recipe.learning_rate * lr_factor, is_hidden_matrix

    def _load_batch(self, batch_size: int, rng: np.random.Generator) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in self.crop_sampler.sample_batch(batch_size, rng)]

    def initialize_weights(self) -> None:
        """Load the ImageNet weights, if the network has any and the run is not fine-tuning."""
        if self.pretrained_spec is None or self.is_fine_tuning:
            return
        max_crop_count = max(1, _MAX_FITTING_PIXELS // self.crop_sampler.side**2)
        crop_count = min(max_crop_count, self.total_steps * self.recipe.samples_per_step)
        pixels, _ = self._load_batch(crop_count, np.random.default_rng(self.seed))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            load_pretrained_weights(self.model, self.pretrained_spec, pixels)

    def get_lr_factor(self) -> float:
        return min((self.step + 1) / (_WARMUP_FRACTION * self.total_steps), 1 - self.step / self.total_steps)

    def compute_losses(self, rng: np.random.Generator) -> Iterator[Tensor]:
        pixels, target = self._load_batch(self.recipe.samples_per_step, rng)
        with autocast_bf16(self.device):
            rates = self.model.compute_rates(pixels)
        yield compute_density_loss(rates, self.model.rates_to_density(rates), target, self.crop_sampler.cell)
