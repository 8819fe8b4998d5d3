"""The models and images that the GPU check counts, and the comparison of two back ends' outputs."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tallyrt.core.bundle import Bundle
from tallyrt.counters.base import Counter
from tallyrt.counters.gaunet import GauNetCounter
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.samples import render_crowd_scene
from tallyrt_export.profiling.measure import Workload
from tallyrt_export.profiling.scenes import render_profile_scene
from tallyrt_export.stages import Model, get_stages
from tallyrt_training.checkpoints.checkpoint import SHIPPED_PATHS, Checkpoint
from tallyrt_training.checkpoints.hub import find_cached_weights
from tallyrt_training.checkpoints.presets import PRESETS
from tallyrt_training.gaunet.config import GauNetConfig
from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.model import GeCo
from tallyrt_training.geco.peaks import is_peak

_SEEDED_PEAK_COUNT = 100

type Tensors = dict[str, NDArray[Any]]


def create_workload(model: Model) -> Workload:
    """Return 1024 x 768 pixels with 400 people for GauNet, or 640 x 640 with 100 coins for GeCo."""
    return Workload(render_crowd_scene()) if isinstance(model, GauNet) else Workload(*render_profile_scene())


def has_trained_weights(name: str) -> bool:
    """Return whether the preset `name` is shipped, and needs nothing from the model hub that is not cached."""
    config = PRESETS[name]
    if name not in SHIPPED_PATHS or isinstance(config, GauNetConfig):
        return name in SHIPPED_PATHS
    return bool(find_spec("huggingface_hub") and find_cached_weights(config.hub_model, config.hub_revision))


def load_model(name: str) -> Model:
    """Return the preset `name` with its trained weights or, if it has none here, with seeded random ones."""
    if has_trained_weights(name):
        return Checkpoint.load(SHIPPED_PATHS[name]).build_model()
    config = PRESETS[name]
    assert not isinstance(config, GauNetConfig)
    torch.manual_seed(0)
    return GeCo(config).eval().requires_grad_(False)


def create_bundle(model: Model, directory: Path) -> Bundle:
    """Return a bundle with the stages of `model`, and no graphs yet."""
    stages: dict[str, dict[str, str]] = {stage: {} for stage in get_stages(model)}
    return Bundle(directory, model.config.name, "gpu-check", model.config.settings, stages, {})


def collect_tensors(counter: Counter, workload: Workload) -> Tensors:
    """Return outputs that random weights have too, each [cases, rows, columns]. The first is the map with the peaks."""
    if isinstance(counter, GauNetCounter):
        return {"rates": counter.compute_rates(workload.pixels)[None]}
    assert isinstance(counter, GeCoCounter) and workload.exemplars is not None and workload.boxes is not None
    pipeline = counter.create_pipeline(counter.encode(workload.pixels), workload.exemplars)
    tile, scale = pipeline.image.tiles[0], pipeline.image.scale
    objectness = pipeline.compute_objectness(tile, pipeline.compute_prototypes(workload.exemplars * scale))
    chunks = pipeline.predict_mask_logits(tile, workload.boxes * scale, full=False)
    masks = [mask[:24, :24] for _, _, logits, _ in chunks for mask in logits]
    return {"objectness": objectness[None], "mask_logits": np.array(masks)}


def compute_tensor_errors(actual: Tensors, expected: Tensors) -> dict[str, float]:
    """Return the mean error over the deviation, for the median case: a tie between SAM's masks can go either way."""
    return {
        name: float(np.median((np.abs(actual[name] - tensor).mean(axis=(1, 2))) / tensor.std(axis=(1, 2))))
        for name, tensor in expected.items()
    }


def limit_peak_count(counter: Counter, tensors: Tensors) -> Counter:
    """Return a GeCo with random weights under a higher floor, or thousands of peaks would dominate the timing."""
    assert isinstance(counter, GeCoCounter)
    scores = torch.tensor(tensors["objectness"][0])
    floor = float(scores[is_peak(scores, -np.inf)].sort().values[-_SEEDED_PEAK_COUNT - 1 :][0])
    return counter.derive_counter(settings=replace(counter.settings, floor=floor, ratio=0.0))
