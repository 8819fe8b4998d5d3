"""Deterministic weights and features, seeded by name: the inputs of the reference outputs of GeCo's upstream code."""

import json
import zlib

import numpy as np
import torch

from tallyrt_training.geco.config import ViTConfig

SMALL_VIT = ViTConfig(width=32, depth=2, heads=1, global_blocks=(1,))
FROZEN_PREFIXES = ("backbone.backbone.", "prompt_encoder_sam", "mask_decoder.")


def _sample_normal(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def generate_feature(name, shape):
    """Return a standard normal float32 array, seeded by `name`."""
    return _sample_normal(name, shape).astype(np.float32)


def generate_weight(name, shape):
    """Return a tensor seeded by `name`, at a scale that suits the type of parameter that `name` denotes."""
    noise = _sample_normal(name, shape)
    if name.endswith("gaussian_matrix"):
        scaled = noise
    elif len(shape) > 1:
        scaled = noise / np.sqrt(np.prod(shape[1:]))
    else:
        scaled = 1 + 0.1 * noise if name.endswith("weight") else 0.1 * noise
    return torch.from_numpy(scaled.astype(np.float32))


def read_upstream_shapes(reference, kind):
    """Return the shape of each tensor of the upstream checkpoint of `kind`, "few_shot" or "zero_shot"."""
    return json.loads((reference / "keys.json").read_text())[kind]


def generate_upstream_head(reference, kind):
    """Return a seeded state dict with the upstream names, without SAM's frozen components."""
    shapes = read_upstream_shapes(reference, kind)
    return {
        name: generate_weight(name, shape) for name, shape in shapes.items() if not name.startswith(FROZEN_PREFIXES)
    }


def randomize_position_tables(model):
    """Randomize the position tables in place: they are initialized to zero, which would hide an indexing error."""
    for name, parameter in model.named_parameters():
        if "pos" in name or "no_memory" in name:
            parameter.data.normal_(std=0.2)
    return model.eval()
