import copy

import numpy as np
import onnx.checker
import onnx.helper
import onnx.parser
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.numpy_helper import from_array
from torch import nn

from tallyrt.backends.cpu_features import import_openvino
from tallyrt.backends.onnxruntime import import_onnxruntime
from tallyrt.samples import render_crowd_scene
from tallyrt_export.graph import gaussian_lowering
from tallyrt_export.ops import gaussian_conv
from tallyrt_training.gaunet import GaussianConv2d, swap_convolutions
from tallyrt_training.gaunet.bank import sample_bank, select_representatives
from tallyrt_training.gaunet.gaussian_conv import fold_kernel, translate_gaussians
from tests.support.gaussian_oracle import compute_direct_convolution

FORMS = ("factored", "half-folded", "folded")


def integer_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


CONV_GEOMETRIES = st.fixed_dictionaries(
    {
        "kernel_size": integer_pairs(1, 4),
        "stride": integer_pairs(1, 3),
        "padding": integer_pairs(0, 3),
        "dilation": integer_pairs(1, 2),
    }
)


def build_random_layer(seed, *arguments, **options):
    torch.manual_seed(seed)
    layer = GaussianConv2d(*arguments, spread=0.5, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@given(
    CONV_GEOMETRIES,
    st.integers(1, 2),
    st.integers(1, 3),
    st.sampled_from([0.5, 1.0]),
    integer_pairs(7, 8),
    st.integers(0, 999),
)
def test_gaussian_conv_matches_the_definition_in_every_form(shape, groups, kernels, sigma, size, seed):
    layer = build_random_layer(seed, 4, 6, **shape, groups=groups, kernels=kernels, sigma=sigma, dtype=torch.float64)
    x = torch.randn(2, 4, *size, dtype=torch.float64)
    expected = compute_direct_convolution(layer, x)
    for layer.form in FORMS:
        np.testing.assert_allclose(layer(x).detach(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
def test_gaussian_conv_passes_gradcheck_for_input_and_parameters(form):
    layer = build_random_layer(0, 2, 2, 3, stride=2, padding=2, dilation=2, kernels=2, dtype=torch.float64)
    layer.form, x = form, torch.randn(1, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    names, parameters = zip(*layer.named_parameters(), strict=True)
    assert set(names) == {"logits", "raw_offsets", "weight", "bias"}

    def call_layer(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(call_layer, (x, *parameters))
    layer(x).square().sum().backward()
    assert all(parameter.grad.abs().min() > 0 for parameter in parameters)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(
    CONV_GEOMETRIES,
    st.sampled_from([None, "same", "valid"]),
    st.sampled_from(["zeros", "replicate", "reflect", "circular"]),
)
def test_gaussian_conv_has_the_output_shape_of_conv2d(shape, padding_name, mode):
    shape = {**shape, "padding": padding_name, "stride": 1} if padding_name else shape
    original, layer = (layer_type(2, 3, **shape, padding_mode=mode) for layer_type in (nn.Conv2d, GaussianConv2d))
    for x in (torch.rand(2, 2, 11, 12), torch.rand(2, 9, 9)):
        outputs = [layer(x) for layer.form in FORMS]
        assert outputs[0].shape == original(x).shape
        torch.testing.assert_close(outputs[1:], outputs[:1] * 2)


@pytest.mark.parametrize("kernel_count", [1, 2, 16, 256])
def test_select_representatives_returns_distinct_gaussians_of_the_bank(kernel_count):
    selected, bank = select_representatives(kernel_count, 0.5, 1.0), sample_bank(0.5, 1.0)
    assert (
        len({index for kernel in selected for index in np.flatnonzero((bank == kernel).all(axis=(1, 2)))})
        == kernel_count
    )
    assert (
        selected.min() > 0
        and np.allclose(selected.sum(axis=(1, 2)), 1)
        and np.allclose(selected, selected[:, ::-1, ::-1])
    )


def test_select_representatives_has_lower_error_than_random_selection():
    bank, rng = sample_bank(0.5, 1.0), np.random.default_rng(0)

    def compute_error(selected):
        return np.square(bank[:, None] - selected).sum(axis=(2, 3)).min(axis=1).mean()

    assert compute_error(select_representatives(8, 0.5, 1.0)) < min(
        compute_error(rng.choice(bank, 8)) for _ in range(10)
    )


def test_swap_convolutions_recovers_a_representable_kernel():
    source = build_random_layer(0, 3, 8, 3, kernels=2, sigma=0.5)
    original = nn.Conv2d(3, 8, 5, padding=2)
    original.weight.data = fold_kernel(
        source.weight, translate_gaussians(source.compute_blur_kernel(), source.compute_taps())
    ).detach()
    x = torch.tensor(render_crowd_scene((64, 64), 10)).permute(2, 0, 1) / 255
    layer = swap_convolutions(original, kernels=8, sigma=0.5)
    assert isinstance(layer, GaussianConv2d) and (layer(x) - original(x)).norm() < 0.05 * original(x).norm()


def test_swap_convolutions_approximates_the_network_and_improves_with_samples():
    torch.manual_seed(0)
    shared_conv = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
    layers = (
        nn.Conv2d(3, 8, 5, stride=2),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        shared_conv,
        nn.ReLU(),
        shared_conv,
        nn.Conv2d(8, 4, 1),
    )
    original = nn.Sequential(*layers).eval()
    fitting_input, test_input = (torch.tensor(render_crowd_scene((256, 256), 30)).permute(2, 0, 1)[None] / 64).chunk(
        2, dim=3
    )
    fitted, refitted = (
        swap_convolutions(copy.deepcopy(original), samples=samples, kernels=8, sigma=0.5)
        for samples in (None, fitting_input)
    )
    assert [type(fitted[index]) for index in (0, 3, 6)] == [GaussianConv2d, GaussianConv2d, nn.Conv2d]
    assert fitted[3] is fitted[5] and torch.equal(refitted[1].running_mean, original[1].running_mean)
    expected = original(test_input)
    fitted_error, refitted_error = (
        (network(test_input) - expected).norm() / (expected - expected.mean(dim=(2, 3), keepdim=True)).norm()
        for network in (fitted, refitted)
    )
    assert (
        refitted_error < 0.95 * fitted_error and fitted_error < 0.6
    )  # random kernels are mostly detail, which a blur removes


@given(CONV_GEOMETRIES, st.integers(0, 999))
def test_onnx_function_and_lowered_forms_match_the_definition(shape, seed):
    layer = build_random_layer(seed, 2, 3, **shape, kernels=2, sigma=0.5)
    node, x = gaussian_conv._FrozenGaussianLayer(layer, None), torch.randn(1, 2, 7, 8)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20, "tallyrt" : 1]>
        one (float[1, 2, h, w] x) => (float[1, 3, rows, columns] y) {{
            readings = tallyrt.GaussianConv
                <channels = 2, window = {node.window}, pads = {node.pads}, strides = {node.strides}>
                (x, blur, offsets)
            y = Conv (readings, mixing, bias)
        }}""")
    model.graph.initializer.extend(from_array(value.numpy(), name) for name, value in node.named_buffers())
    model.functions.append(onnx.parser.parse_function(gaussian_conv.BODY))
    lowered = gaussian_lowering.find_gaussian_layers(model)["y"]
    graphs = [gaussian_lowering.build_layer_graph(lowered, form).SerializeToString() for form in FORMS]
    outputs = [
        import_onnxruntime().InferenceSession(graph).run(None, {"x": x.numpy()})[0]
        for graph in (model.SerializeToString(), *graphs)
    ]
    core = import_openvino().Core()
    outputs.append(
        core.compile_model(core.read_model(graphs[seed % 3]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x.numpy())[0]
    )
    body_output, *lowered_outputs = outputs
    np.testing.assert_allclose(body_output, compute_direct_convolution(layer, x), atol=1e-5)
    for output in lowered_outputs:
        np.testing.assert_allclose(output, body_output, atol=1e-5)
