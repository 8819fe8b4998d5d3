"""The public Python names with their parameters, and the size of each package directory."""

import inspect
from collections import Counter
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name

import pytest

import tallyrt
from tallyrt.errors import OutOfMemoryError
from tallyrt.samples import COINS
from tallyrt_training.gaunet import GaussianConv2d
from tests.support.paths import ROOT

MAX_MODULES_PER_DIRECTORY = 16
TOP_LEVEL_NAMES = (
    "Counter DeviceImage Encoded Error Frame Mask Prompt Region Result "
    "draw_overlay load load_regions stream stream_on_ray"
)
MEMBERS = {
    "tallyrt:Counter": (
        "count encode prompt adopt backend precision on_gpu device "
        "supports_exemplars supports_zero_shot produces_density"
    ),
    "tallyrt:Result": (
        "count xyxy confidence masks points size timings density cell density_at to_supervision has_boxes"
    ),
    "tallyrt:Mask": "x y pixels area region full",
    "tallyrt:Prompt": "load save scale",
    "tallyrt:Frame": "source index time result results error image live",
    "tallyrt:Encoded": "pixels",
    "tallyrt:Region": "count contains",
    "tallyrt.datasets:LabeledImage": "path category points exemplars boxes",
}
PARAMETERS = {
    "tallyrt:load": "bundle backend precision threads device",
    "tallyrt:stream": "counter sources prompt options",
    "tallyrt:stream_on_ray": "counter sources prompt workers threads options",
    "tallyrt:draw_overlay": "image result exemplars regions",
    "tallyrt:load_regions": "path",
    "tallyrt:Counter.count": "image boxes prompt masks threshold refine scale",
    "tallyrt:Counter.encode": "image",
    "tallyrt:Counter.prompt": "image boxes",
    "tallyrt:Counter.adopt": "prompt size",
    "tallyrt:DeviceImage": "array stream",
    "tallyrt:Frame": "source image index time results error live",
    "tallyrt:Mask": "x y pixels",
    "tallyrt:Mask.full": "size",
    "tallyrt:Prompt": "prototypes exemplar_sizes scale weights_hash sheet sheet_boxes sheet_scale",
    "tallyrt:Prompt.load": "path",
    "tallyrt:Prompt.save": "path",
    "tallyrt:Region": "corners",
    "tallyrt:Region.count": "result",
    "tallyrt:Region.contains": "points",
    "tallyrt:Result": "xyxy confidence masks size timings density cell peaks",
    "tallyrt:Result.density_at": "size",
    "tallyrt:Result.to_supervision": "class_id",
    "tallyrt.datasets:read_dataset": "root split classes",
    "tallyrt.datasets:merge_classes": "samples",
    "tallyrt_training.gaunet:GaussianConv2d": (
        "in_channels out_channels kernel_size stride padding dilation groups bias padding_mode device dtype "
        "kernels spread sigma"
    ),
    "tallyrt_training.gaunet:swap_convolutions": "network where samples options",
}
OPERATOR_PARAMETERS = {
    "gaussian_readings": "x blur offsets window pads strides",
    "local_max_nms": "scores threshold skip capacity",
}


def test_tallyrt_exports_exactly_the_public_names():
    assert sorted(tallyrt.__all__) == TOP_LEVEL_NAMES.split()
    for name in tallyrt.__all__:
        assert getattr(tallyrt, name).__name__ == name


@pytest.mark.parametrize("class_name", MEMBERS)
def test_class_has_its_public_members(class_name):
    public_class = resolve_name(class_name)
    field_names = {field.name for field in fields(public_class)} if is_dataclass(public_class) else set()
    assert set(MEMBERS[class_name].split()) <= field_names | set(dir(public_class))


@pytest.mark.parametrize("callable_name", PARAMETERS)
def test_callable_keeps_its_parameter_names(callable_name):
    parameters = inspect.signature(resolve_name(callable_name)).parameters
    assert [name for name in parameters if name != "self"] == PARAMETERS[callable_name].split()


@pytest.mark.parametrize("operator_name", OPERATOR_PARAMETERS)
def test_torch_operator_keeps_its_parameter_names(operator_name):
    assert callable(resolve_name(f"tallyrt_export.torch_kernels:{operator_name}"))
    schema = resolve_name(f"torch:ops.tallyrt.{operator_name}").default._schema
    assert [argument.name for argument in schema.arguments] == OPERATOR_PARAMETERS[operator_name].split()


def test_submodules_have_their_public_names():
    assert issubclass(OutOfMemoryError, tallyrt.Error)
    assert COINS.path.is_file() and COINS.exemplars
    assert inspect.ismodule(resolve_name("tallyrt.gpu.kernels"))
    assert GaussianConv2d(4, 4, 3).form in ("factored", "half-folded", "folded")


@pytest.mark.parametrize("package", ["runtime/tallyrt", "training/tallyrt_training", "export/tallyrt_export"])
def test_package_directories_stay_within_the_module_limit(package):
    [(directory, module_count)] = Counter(path.parent for path in (ROOT / package).rglob("*.py")).most_common(1)
    assert module_count <= MAX_MODULES_PER_DIRECTORY, directory
