"""GaussianConv and LocalMaxNMS as Python `IPluginV3` classes, which launch the kernels that NVRTC compiled.

Their names, fields, types and formats are those of the C++ library in `trt_plugins/plugins`, so an engine that was
built with either runs with the other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tallyrt.errors import BackendError

from .plugin_operators import GaussianConv, LocalMaxNMS, Operator, TensorSpec, require

NAMESPACE, VERSION = "tallyrt", "1"


def define_plugin_creators(trt: Any, log_error: Callable[[str], None]) -> list[Any]:
    """Return an `IPluginCreatorV3One` for each operator. `trt` is the TensorRT module, which has the base classes.

    The bindings only print an exception that a plugin raises, so its message also goes to `log_error`.
    """

    @contextmanager
    def log_errors(name: str) -> Iterator[None]:
        try:
            yield
        except BackendError as error:
            log_error(f"{NAMESPACE}::{name}: {error}")
            raise

    def create_fields(values_by_name: dict[str, Any]) -> list[Any]:
        """The caller must keep the list: a `PluginFieldCollection` of it only borrows the names and the values."""
        int64 = trt.PluginFieldType.INT64
        return [trt.PluginField(name, np.array(values, np.int64), int64) for name, values in values_by_name.items()]

    def describe_tensor(descriptor: Any, dims: Any) -> TensorSpec:
        return tuple(dims), descriptor.type.name, descriptor.format.name

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):  # type: ignore[misc]
        def __init__(self, operator: Operator) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = type(operator).__name__, VERSION, NAMESPACE
            self.num_outputs = operator.output_count
            self.timing_cache_id = repr(operator.fields)  # or the builder would time each of the equal layers anew
            self._operator, self._fields = operator, create_fields(operator.fields)
            self._field_collection = trt.PluginFieldCollection(self._fields)

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self._operator)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def set_tactic(self, tactic: int) -> None:
            """The bindings require this method, though there is only the default tactic."""

        def get_fields_to_serialize(self) -> Any:
            return self._field_collection

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            with log_errors(self.plugin_name):
                require(len(input_types) == 3, f"it takes three inputs, got {len(input_types)}")
                names = self._operator.infer_output_types([input_type.name for input_type in input_types])
            return [getattr(trt.DataType, name) for name in names]

        def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], builder: Any) -> list[Any]:
            with log_errors(self.plugin_name):
                shapes = self._operator.infer_output_shapes(inputs, builder, trt.DimensionOperation)
            return [trt.DimsExprs(shape) for shape in shapes]

        def supports_format_combination(self, position: int, tensors: list[Any], input_count: int) -> bool:
            # The descriptors after `position` hold invalid values.
            specs = [describe_tensor(tensor.desc, ()) for tensor in tensors[: position + 1]]
            return self._operator.supports_format(position, specs)

        def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
            with log_errors(self.plugin_name):
                return self._operator.compute_workspace_bytes(
                    [describe_tensor(tensor.desc, tensor.max) for tensor in inputs]
                )

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            self.get_workspace_size(inputs, outputs)

        def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
            with log_errors(self.plugin_name):
                self._operator.compute_workspace_bytes([describe_tensor(tensor, tensor.dims) for tensor in inputs])

        def enqueue(
            self,
            inputs: list[Any],
            outputs: list[Any],
            input_addresses: list[int],
            output_addresses: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            with log_errors(self.plugin_name):
                specs = [describe_tensor(tensor, tensor.dims) for tensor in inputs]
                self._operator.launch_kernels(specs, input_addresses + output_addresses, workspace, stream)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, operator_type: type[Operator]) -> None:
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = operator_type.__name__, VERSION, NAMESPACE
            lengths = operator_type.field_lengths
            self._fields = create_fields({name: [0] * length for name, length in lengths.items()})
            self.field_names = self._field_collection = trt.PluginFieldCollection(self._fields)
            self._operator_type = operator_type

        def create_plugin(self, layer_name: str, collection: Any, phase: Any) -> Any:
            # ONNX parsers differ in the width that they give an integer attribute. Other fields are ignored.
            integer_types = (trt.PluginFieldType.INT32, trt.PluginFieldType.INT64)
            field_values = {
                field.name: tuple(field.data.tolist()) for field in collection if field.type in integer_types
            }
            lengths = self._operator_type.field_lengths
            with log_errors(self.name):
                for name, length in lengths.items():
                    require(
                        len(field_values.get(name, ())) == length, f"the field {name} must hold {length} int32 or int64"
                    )
                return Plugin(self._operator_type({name: field_values[name] for name in lengths}))

    return [Creator(GaussianConv), Creator(LocalMaxNMS)]
