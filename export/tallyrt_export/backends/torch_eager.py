"""The eager PyTorch back end, and the reference counter that bundles are verified and timed against."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from tallyrt.backends.base import Backend
from tallyrt.core.bundle import CHECKPOINT_NAME, Bundle
from tallyrt.core.encoded import Tensors
from tallyrt.counters.base import Counter
from tallyrt.counters.gaunet import GauNetCounter
from tallyrt.counters.geco.counter import GeCoCounter
from tallyrt.counters.geco.pipeline import Pipeline
from tallyrt.counters.geco.refinement import LOGIT_STRIDE, masks_to_boxes
from tallyrt_export.stages import Model, Stage, TorchTensors, get_stages
from tallyrt_training.checkpoints.checkpoint import Checkpoint
from tallyrt_training.gaunet.model import GauNet


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn off TF32 in the block. By default, PyTorch's fp32 convolutions on a GPU keep only 10 mantissa bits."""
    was_allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


class TorchEagerBackend(Backend):
    """Runs each stage eagerly in fp32, on the device that holds the model."""

    name = "torch"

    def __init__(self, model: Model) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.device_index = self.device.index

    @torch.inference_mode()
    def run(self, stage: str, inputs: Tensors) -> Tensors:
        definition = get_stages(self.model)[stage]
        with disable_tf32() if self.device.type == "cuda" else nullcontext():
            outputs = definition.compute(self.model, self._convert_inputs(definition, inputs))
        torch.get_device_module(self.device).synchronize(self.device)  # so that each stage is charged its own time
        return outputs

    def to_host(self, tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.cpu().numpy()
        return array

    def _convert_inputs(self, stage: Stage, inputs: Tensors) -> TorchTensors:
        """Return the inputs that `stage` reads, with each array copied to a tensor on the model's device."""
        return {name: self._to_tensor(inputs[name]) for name in stage.inputs}

    def _to_tensor(self, array: Any) -> torch.Tensor:
        return array if torch.is_tensor(array) else torch.tensor(np.ascontiguousarray(array), device=self.device)


def open_torch(bundle: Bundle, precision: str, threads: int | None) -> TorchEagerBackend:
    """Open the `torch` back end on the checkpoint in `bundle`. It always runs in fp32."""
    if threads is not None:
        torch.set_num_threads(threads)
    return TorchEagerBackend(Checkpoint.load(bundle.verify_file(CHECKPOINT_NAME)).build_model())


class _ReferencePipeline(Pipeline):
    def logits_to_boxes(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Upsample each whole mask and then find its bounds, as the published code does."""
        upsampled = F.interpolate(torch.from_numpy(logits)[None], scale_factor=LOGIT_STRIDE, mode="bilinear")
        return masks_to_boxes((upsampled[0] > 0).numpy())


def copy_sharing_weights(model: Model) -> Model:
    """Return a copy of `model` whose tensors share their storage with it, until either is converted or moved."""
    parameters = {
        id(parameter): torch.nn.Parameter(parameter.data, parameter.requires_grad) for parameter in model.parameters()
    }
    buffers = {id(buffer): buffer for buffer in model.buffers()}
    return copy.deepcopy(model, memo=parameters | buffers)


def create_reference_counter(
    bundle: Bundle, model: Model, create_backend: Callable[[Model], Backend] = TorchEagerBackend, fused: bool = False
) -> Counter:
    """Return a counter that runs `model` as published, with none of the optimizations. `model` is not changed.

    `fused` lets SAM's ViT use PyTorch's fused attention too.
    """
    model = copy_sharing_weights(model)
    if isinstance(model, GauNet):
        return GauNetCounter(bundle, create_backend(model))
    model.use_reference_ops(True, fused)
    return GeCoCounter(bundle, create_backend(model), _ReferencePipeline)
