"""The models split into stages: functions with named inputs and outputs, for the exporter and the PyTorch back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tallyrt_training.gaunet.model import GauNet
from tallyrt_training.geco.model import GeCo, flatten_to_tokens, prepare_network_input

from .ops.local_max_nms import local_max_nms

Model = GeCo | GauNet
TorchTensors = dict[str, Tensor]
NmsFunction = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]

# The peaks that one run returns, by protocol. More than that cost another run of the stage.
_PEAK_CAPACITY = {"tiled": 2048, "release": 16384, "density": 16384}
_SAM_PROJECTION_NAMES = ("sam_keys", "sam_values", "sam_queries")


@dataclass(frozen=True)
class Stage:
    """One part of a model: `compute(model, inputs)` reads the tensors named in `inputs`, and returns its outputs.

    If `finds_peaks`, `compute` accepts an `NmsFunction` as a third argument.
    """

    compute: Callable[..., TorchTensors]
    inputs: tuple[str, ...]
    finds_peaks: bool = False


def get_head_input_names(model: GeCo) -> tuple[str, ...]:
    """Return the names of the encoder's outputs that the decoder reads."""
    return ("embedding", "hq_8", "hq_4") if model.config.uses_sam2 else ("embedding", "hq_4")


def get_refiner_input_names(model: GeCo) -> tuple[str, ...]:
    """Return the names of the encoder's outputs that the refiner reads."""
    skip_names = ("sam_skip_8", "sam_skip_4") if model.config.uses_sam2 else ()
    return ("sam_image", "sam_positions", *(() if model.uses_reference_ops else _SAM_PROJECTION_NAMES), *skip_names)


def _run_encoder(model: GeCo, inputs: TorchTensors) -> TorchTensors:
    features = model.backbone(prepare_network_input(**inputs))
    outputs = [*model.head.features(*features), *model.refiner.compute_context(features)]
    return dict(zip(get_head_input_names(model) + get_refiner_input_names(model), outputs, strict=True))


def _run_prototypes(model: GeCo, inputs: TorchTensors) -> TorchTensors:
    return {
        "prototypes": model.head.exemplars(flatten_to_tokens(inputs["embedding"]), inputs["pooling"], inputs["sizes"])
    }


def _run_zero_shot(model: GeCo, inputs: TorchTensors) -> TorchTensors:
    return {"prototypes": model.head.zero_shot(flatten_to_tokens(inputs["embedding"]))}


def _run_decoder(model: GeCo, inputs: TorchTensors, nms: NmsFunction = local_max_nms) -> TorchTensors:
    decoder = model.head.query_decoder
    queries = model.head([inputs[name] for name in get_head_input_names(model)], inputs["prototypes"], inputs["valid"])
    if model.uses_reference_ops:
        objectness, dense_distances = decoder.predict_dense(queries)
    else:
        objectness = decoder.activate_logits(decoder.compute_logits(queries))
    floor, ratio = inputs["selection"].split(1)
    threshold = torch.maximum(floor, ratio * objectness.amax(dim=(0, 1)))
    peaks, count = nms(objectness, threshold, inputs["skip"], _PEAK_CAPACITY[model.config.settings.protocol])
    distances = (
        dense_distances.flatten(0, 1)[peaks.long()]
        if model.uses_reference_ops
        else decoder.predict_distances(queries, peaks)
    )
    scores = objectness.flatten().index_select(0, peaks)
    return {"peaks": peaks, "count": count, "scores": scores, "distances": distances, "objectness": objectness}


def _run_box_encoder(model: GeCo, inputs: TorchTensors) -> TorchTensors:
    return {"box_tokens": model.refiner.encode_boxes(inputs["boxes"], inputs["side"])}


def _run_refiner(model: GeCo, inputs: TorchTensors) -> TorchTensors:
    logits, quality = model.refiner(
        [inputs[name] for name in get_refiner_input_names(model)], inputs["box_tokens"], inputs["cells"]
    )
    return {"logits": logits[:, 0], "quality": quality[:, 0]}


def _run_density(model: GauNet, inputs: TorchTensors) -> TorchTensors:
    rates = model.compute_rates(inputs["pixels"].float()[None])[0]  # TensorRT can do nothing with uint8 but cast it
    return {"density": model.rates_to_density(rates), "rates": rates}


def _run_peaks(_: GauNet, inputs: TorchTensors, nms: NmsFunction = local_max_nms) -> TorchTensors:
    peaks, count = nms(inputs["density"], inputs["floor"], inputs["skip"], _PEAK_CAPACITY["density"])
    return {"peaks": peaks, "count": count}


def get_stages(model: Model) -> dict[str, Stage]:
    """Return the stages of `model` by name, in the order in which they run."""
    if isinstance(model, GauNet):
        return {
            "density": Stage(_run_density, ("pixels",)),
            "peaks": Stage(_run_peaks, ("density", "floor", "skip"), finds_peaks=True),
        }
    stages = {"encoder": Stage(_run_encoder, ("pixels", "rows", "row_weights", "columns", "column_weights"))}
    if model.config.few_shot:
        stages["prototypes"] = Stage(_run_prototypes, ("embedding", "pooling", "sizes"))
    if model.config.zero_shot:
        stages["zero_shot"] = Stage(_run_zero_shot, ("embedding",))
    return stages | {
        "decoder": Stage(
            _run_decoder, (*get_head_input_names(model), "prototypes", "valid", "selection", "skip"), finds_peaks=True
        ),
        "box_encoder": Stage(_run_box_encoder, ("boxes", "side")),
        "refiner": Stage(_run_refiner, (*get_refiner_input_names(model), "box_tokens", "cells")),
    }


class StageModule(nn.Module):
    """A stage with positional inputs, as the ONNX exporter requires."""

    def __init__(self, model: Model, stage: Stage) -> None:
        super().__init__()
        self.model, self.stage = model, stage

    def forward(self, *inputs: Tensor) -> TorchTensors:
        return self.stage.compute(self.model, dict(zip(self.stage.inputs, inputs, strict=True)))
