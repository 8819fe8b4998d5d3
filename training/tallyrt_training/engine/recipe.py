"""The hyperparameters of a training run. Each field is also a flag of `tallyrt train`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

from tallyrt.errors import Error


def _define_field(default: float, help_text: str, minimum: float = 0, maximum: float = math.inf) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (minimum, maximum)})


@dataclass(frozen=True)
class _Recipe:
    """Raises `Error` on construction if a field is outside its range."""

    def __post_init__(self) -> None:
        for recipe_field in fields(self):
            minimum, maximum = recipe_field.metadata["range"]
            value = getattr(self, recipe_field.name)
            if not minimum <= value <= maximum:
                raise Error(f"{recipe_field.name.replace('_', '-')} must be from {minimum} to {maximum}, not {value}")


@dataclass(frozen=True)
class GeCoRecipe(_Recipe):
    """Hyperparameters for GeCo. The defaults are those of the shipped geco-tiny."""

    seed: int = _define_field(0, "random seed of the weights, the views and their order")
    views_per_image: float = _define_field(2.0, "augmented views to cache for each image", minimum=1)
    least_views: int = _define_field(0, "minimum number of views to cache, whatever the number of images")
    held_out_share: float = _define_field(
        0.08, "fraction of images held out, in whole classes if possible, to calibrate the threshold", maximum=0.5
    )
    pretraining_steps: int = _define_field(6000, "steps with the Gaussian loss")
    detection_steps: int = _define_field(
        4000, "steps with the dense detection loss, over which the learning rate decays to zero"
    )
    detection_weight: float = _define_field(
        1.0, "weight of the dense detection loss in the detection steps; 0 leaves only the Gaussian loss"
    )
    gaussian_weight: float = _define_field(0.25, "weight of the Gaussian loss in the detection steps")
    samples_per_step: int = _define_field(2, "episodes in each step", minimum=1)
    learning_rate: float = _define_field(1e-3, "peak learning rate")
    weight_decay: float = _define_field(0.05, "weight decay")


@dataclass(frozen=True)
class GauNetRecipe(_Recipe):
    """Hyperparameters for GauNet. The defaults are those of the shipped gaunet-resnet50."""

    seed: int = _define_field(0, "random seed of the weights, the crops and the annotation noise")
    held_out_share: float = _define_field(
        0.08, "fraction of images held out to measure the error and calibrate the threshold", maximum=0.5
    )
    steps: int = _define_field(7000, "steps, over which the learning rate decays to zero", minimum=1)
    samples_per_step: int = _define_field(4, "crops in each step", minimum=1)
    crop: int = _define_field(256, "side of a crop in pixels, rounded up to a multiple of 32", minimum=64, maximum=4096)
    annotation_noise: float = _define_field(0.0, "move each training point this many pixels, in a random direction")
    learning_rate: float = _define_field(1e-3, "peak learning rate of the layers that are not pretrained")
    weight_decay: float = _define_field(0.01, "weight decay")


FINE_TUNING_DEFAULTS: dict[type, dict[str, float]] = {
    GeCoRecipe: {"least_views": 400, "pretraining_steps": 0, "detection_steps": 1500, "learning_rate": 5e-4},
    GauNetRecipe: {"steps": 500, "learning_rate": 3e-4},
}
"""The defaults that differ when a run starts from trained weights."""
