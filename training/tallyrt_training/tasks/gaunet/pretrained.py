"""Initialization of GauNet's backbones from ImageNet weights."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.checkpoints.hub import load_hub_weights
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.gaunet.resnet import KERNEL_COUNT
from tallyrt_training.gaunet.swap import swap_convolutions


@dataclass(frozen=True)
class PretrainedSpec:
    """The source of a backbone's weights, and how they are trained.

    The hub's weights fill the tensors whose names start with one of `loaded_prefixes`. The layers in `frozen_prefixes`
    detect only edges and colors, and are not trained. The others train at `lr_factor` times the recipe's learning rate,
    which follows the magnitude of the weights.
    """

    hub_model: str
    hub_revision: str
    loaded_prefixes: tuple[str, ...]
    frozen_prefixes: tuple[str, ...]
    lr_factor: float


PRETRAINED_SPECS = {
    "csrnet": PretrainedSpec(
        "timm/vgg16.tv_in1k",
        "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
        loaded_prefixes=("features.",),
        frozen_prefixes=("features.0.", "features.2.", "features.5.", "features.7."),
        lr_factor=0.15,
    ),
    "resnet50": PretrainedSpec(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        loaded_prefixes=("conv1.", "bn1.", "layer"),
        frozen_prefixes=("conv1.", "bn1.", "layer1."),
        lr_factor=2.5,
    ),
}


def load_pretrained_weights(model: GauNet, spec: PretrainedSpec, pixels: Tensor) -> None:
    """Load the weights of `spec` into `model`.

    A Gaussian layer that replaces a pretrained convolution is fitted to it on `pixels`, [batch, height, width, 3].
    """
    config = model.config
    pretrained = Checkpoint.create_untrained(config.to_plain()).build_model().network.to(pixels.device)
    pretrained.load_state_dict(load_hub_weights(spec.hub_model, spec.hub_revision), strict=False)
    if config.gaussian and config.network == "resnet50":
        swap_convolutions(
            pretrained,
            lambda name, _: name.endswith("conv2"),
            samples=model.normalize_pixels(pixels),
            kernels=KERNEL_COUNT,
            sigma=config.sigma,
        )
    state = {name: tensor for name, tensor in pretrained.state_dict().items() if name.startswith(spec.loaded_prefixes)}
    model.network.load_state_dict({**model.network.state_dict(), **state})
