"""The types, shapes, formats and launches of the two plugins. Only `launch_kernels` calls CUDA."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tallyrt.errors import BackendError
from tallyrt.gpu.driver import get_current_device
from tallyrt.gpu.kernel_limits import compute_gaussian_output_sides, compute_nms_workspace_bytes
from tallyrt.gpu.kernel_module import load_kernel_module
from tallyrt.gpu.kernels import FP16, FP32, NCHW, NHWC, NHWC8, Gaussian, Nms

type Fields = dict[str, tuple[int, ...]]
type TensorSpec = tuple[tuple[int, ...], str, str]
"""A tensor's shape, and the names of its `DataType` and `TensorFormat`."""

_KERNEL_TYPES = {"FLOAT": FP32, "HALF": FP16}
_KERNEL_LAYOUTS = {"LINEAR": NCHW, "HWC": NHWC, "HWC8": NHWC8}


def require(condition: bool, message: str) -> None:
    """Raise `BackendError(message)` unless `condition` holds."""
    if not condition:
        raise BackendError(message)


class Operator(ABC):
    """What distinguishes one plugin from the other. It has three inputs, and no state but its integer fields."""

    field_lengths: ClassVar[dict[str, int]]
    output_count: ClassVar[int]

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    @abstractmethod
    def infer_output_types(self, input_types: Sequence[str]) -> list[str]:
        """Return the names of the outputs' types. Raises `BackendError` for unsupported input types."""

    @abstractmethod
    def infer_output_shapes(self, shapes: Sequence[Any], builder: Any, operations: Any) -> list[list[Any]]:
        """Return the outputs' shape expressions, given an `IExprBuilder` and the `DimensionOperation` enumeration."""

    @abstractmethod
    def supports_format(self, position: int, tensors: Sequence[TensorSpec]) -> bool:
        """Return whether the tensor at `position`, counting inputs and then outputs, suits those before it."""

    @abstractmethod
    def compute_workspace_bytes(self, inputs: Sequence[TensorSpec]) -> int:
        """Return the size of the workspace in bytes. Raises `BackendError` unless the kernels accept `inputs`."""

    @abstractmethod
    def launch_kernels(self, inputs: Sequence[TensorSpec], addresses: list[int], workspace: int, stream: int) -> None:
        """Launch on the current GPU. `addresses` are those of the inputs and then the outputs."""


class GaussianConv(Operator):
    """(x, blur, offsets) to the readings."""

    field_lengths: ClassVar = {"channels": 1, "window": 2, "pads": 4, "strides": 2}
    output_count = 1
    _SHAPE_MESSAGE = "x must be [N, channels, H, W], blur [s, s] and offsets [channels, K, 2]"

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self._geometry = fields["window"], fields["pads"], fields["strides"]
        # Only the fields can be invalid in an empty batch of images that every window fits.
        compute_gaussian_output_sides(Gaussian(FP32, NCHW, 0, *fields["channels"], 32, 32, 1, 3, *self._geometry))

    def infer_output_types(self, input_types: Sequence[str]) -> list[str]:
        x, *constants = input_types
        require(x in _KERNEL_TYPES and constants == ["FLOAT"] * 2, "x must be fp32 or fp16, and blur and offsets fp32")
        return [x]

    def infer_output_shapes(self, shapes: Sequence[Any], builder: Any, operations: Any) -> list[list[Any]]:
        require([len(shape) for shape in shapes] == [4, 2, 3], self._SHAPE_MESSAGE)
        (x, blur, offsets), (window, pads, strides) = shapes, self._geometry
        shape = [x[0], builder.operation(operations.PROD, builder.constant(*self.fields["channels"]), offsets[1])]
        for axis, stride in enumerate(strides):
            margin = builder.constant(pads[axis] + pads[axis + 2] + 1 - window[axis] + stride)
            span = builder.operation(operations.SUB, builder.operation(operations.SUM, x[2 + axis], margin), blur[0])
            shape.append(builder.operation(operations.FLOOR_DIV, span, builder.constant(stride)))
        return [shape]

    def supports_format(self, position: int, tensors: Sequence[TensorSpec]) -> bool:
        _, data_type, layout = tensors[position]
        if position == 0:
            return data_type in _KERNEL_TYPES and layout in ("LINEAR", "HWC8" if data_type == "HALF" else "HWC")
        return (data_type, layout) == (tensors[0][1:] if position == 3 else ("FLOAT", "LINEAR"))

    def compute_workspace_bytes(self, inputs: Sequence[TensorSpec]) -> int:
        (x, blur, offsets), (channels,) = (shape for shape, _, _ in inputs), self.fields["channels"]
        require((len(x), len(blur), len(offsets)) == (4, 2, 3), self._SHAPE_MESSAGE)
        require(x[1] == channels and blur[0] == blur[1] and offsets[::2] == (channels, 2), self._SHAPE_MESSAGE)
        compute_gaussian_output_sides(self._describe_problem(inputs))
        return 0

    def launch_kernels(self, inputs: Sequence[TensorSpec], addresses: list[int], workspace: int, stream: int) -> None:
        x, blur, offsets, readings = addresses
        kernels = load_kernel_module(get_current_device())
        kernels.gaussian_readings(self._describe_problem(inputs), x, blur, offsets, readings, stream)

    def _describe_problem(self, inputs: Sequence[TensorSpec]) -> Gaussian:
        """TensorRT gives dimensions in NCHW order and without padding, whatever the format."""
        (x, data_type, layout), (blur, _, _), (offsets, _, _) = inputs
        return Gaussian(_KERNEL_TYPES[data_type], _KERNEL_LAYOUTS[layout], *x, offsets[1], blur[0], *self._geometry)


class LocalMaxNMS(Operator):
    """(scores, threshold, skip) to (peaks, count)."""

    field_lengths: ClassVar = {"capacity": 1}
    output_count = 2

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        (self._capacity,) = fields["capacity"]
        compute_nms_workspace_bytes(Nms(FP32, FP32, 1, 1, 1, self._capacity))

    def infer_output_types(self, input_types: Sequence[str]) -> list[str]:
        is_valid = set(input_types[:2]) <= set(_KERNEL_TYPES) and input_types[2] == "INT32"
        require(is_valid, "scores and threshold must be fp32 or fp16, and skip int32")
        return ["INT32", "INT32"]

    def infer_output_shapes(self, shapes: Sequence[Any], builder: Any, operations: Any) -> list[list[Any]]:
        require(len(shapes[0]) >= 2, "scores must be [..., H, W]")
        batch_shape = [shapes[0][axis] for axis in range(len(shapes[0]) - 2)]
        return [[*batch_shape, builder.constant(self._capacity)], batch_shape or [builder.constant(1)]]

    def supports_format(self, position: int, tensors: Sequence[TensorSpec]) -> bool:
        _, data_type, layout = tensors[position]
        return layout == "LINEAR" and (data_type in _KERNEL_TYPES if position < 2 else data_type == "INT32")

    def compute_workspace_bytes(self, inputs: Sequence[TensorSpec]) -> int:
        require(all(math.prod(shape) == 1 for shape, _, _ in inputs[1:]), "threshold and skip must each hold one value")
        return compute_nms_workspace_bytes(self._describe_problem(inputs))

    def launch_kernels(self, inputs: Sequence[TensorSpec], addresses: list[int], workspace: int, stream: int) -> None:
        scores, threshold, skip, peaks, count = addresses
        kernels = load_kernel_module(get_current_device())
        kernels.local_max_nms(self._describe_problem(inputs), scores, threshold, skip, peaks, count, workspace, stream)

    def _describe_problem(self, inputs: Sequence[TensorSpec]) -> Nms:
        (shape, score_type, _), (_, threshold_type, _), _ = inputs
        types = _KERNEL_TYPES[score_type], _KERNEL_TYPES[threshold_type]
        return Nms(*types, math.prod(shape[:-2]), *shape[-2:], self._capacity)
