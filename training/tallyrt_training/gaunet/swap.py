"""Replacement of a network's convolutions by Gaussian convolutions that are fitted to their kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .gaussian_conv import GaussianConv2d, translate_gaussians

_NEIGHBOR_CORRELATION = 0.7  # of adjacent pixels. Feature maps are smooth, so low frequencies must fit best
_OFFSET_FIT_STEPS = 40
_RIDGE_PENALTY = 1e-3
_CONV_ARGUMENTS = (
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
)


def _is_spatial(_name: str, conv: nn.Conv2d) -> bool:
    return conv.kernel_size != (1, 1)


def swap_convolutions[Network: nn.Module](
    network: Network,
    where: Callable[[str, nn.Conv2d], bool] = _is_spatial,
    *,
    samples: Tensor | None = None,
    **options: Any,
) -> Network:
    """Replace convolutions of `network` by fitted `GaussianConv2d` layers, in place.

    Args:
        network: any module, or a single `nn.Conv2d`.
        where: `where(name, layer)` selects the `nn.Conv2d` layers to replace. The default is all but the 1 x 1.
        samples: a batch of real inputs. If given, the mixing weights are also fitted to the output of each replaced
            layer on them, which preserves a deep network's accuracy much better.
        options: `GaussianConv2d`'s `kernels`, `spread` and `sigma`.

    Returns:
        `network`, or its replacement if it is itself a selected convolution.
    """
    container = nn.Sequential(network)  # gives a single convolution a parent module
    convs_by_name = {
        name: module
        for name, module in container.named_modules(remove_duplicate=False)
        if type(module) is nn.Conv2d and where(name.partition(".")[2], module)
    }
    replacements = {conv: convert_convolution(conv, **options) for conv in dict.fromkeys(convs_by_name.values())}
    target_outputs: dict[nn.Module, list[Tensor]] = {}

    def record_output(conv: Any, _inputs: Any, output: Tensor) -> None:
        target_outputs.setdefault(replacements[conv], []).append(output.clone())

    def refit_layer(layer: Any, inputs: tuple[Tensor]) -> None:
        """Compensate for the earlier layers' errors. A layer with several calls is skipped: a fit suits only one."""
        if len(target_outputs[layer]) == 1:
            _fit_to_output(layer, inputs[0], target_outputs[layer].pop())

    if samples is not None:
        _run_with_hooks(container, samples, [conv.register_forward_hook(record_output) for conv in replacements])
    for name, conv in convs_by_name.items():
        container.set_submodule(name, replacements[conv])
    if samples is not None:
        _run_with_hooks(container, samples, [layer.register_forward_pre_hook(refit_layer) for layer in target_outputs])
    return cast(Network, container[0])


@torch.no_grad()
def _run_with_hooks(network: nn.Module, samples: Tensor, hooks: list[RemovableHandle]) -> None:
    """Run `network` in evaluation mode, then remove `hooks` and restore each module's mode."""
    training_flags = {module: module.training for module in network.modules()}
    try:
        network.eval()(samples)
    finally:
        for hook in hooks:
            hook.remove()
        for module, was_training in training_flags.items():
            module.training = was_training


def convert_convolution(conv: nn.Conv2d, **options: Any) -> GaussianConv2d:
    """Return the `GaussianConv2d` whose offsets and weights best approximate `conv` on smooth input."""
    layer = GaussianConv2d(
        **{name: getattr(conv, name) for name in _CONV_ARGUMENTS},
        bias=conv.bias is not None,
        device=conv.weight.device,
        dtype=torch.promote_types(conv.weight.dtype, torch.float32),
        **options,
    )
    if not conv.weight.is_meta:
        _fit_to_kernel(layer, conv)
    return layer.to(conv.weight.dtype).train(conv.training).requires_grad_(conv.weight.requires_grad)


def _fit_to_kernel(layer: GaussianConv2d, conv: nn.Conv2d) -> None:
    """Fit the parameters of `layer` to the kernel of `conv`.

    For given offsets the best weights are a least-squares solution, so only the offsets need gradient steps.
    """
    top, left = layer.margins
    height, width = translate_gaussians(layer.compute_blur_kernel(), layer.compute_taps()).shape[2:]
    target = layer.weight.new_zeros(*conv.weight.shape[:2], height, width)
    target[..., top : -top : layer.dilation[0], left : -left : layer.dilation[1]] = conv.weight.detach()
    target = target.flatten(2).unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)  # [in, out, cells]
    cells = torch.cartesian_prod(torch.arange(height), torch.arange(width)).to(target)
    input_covariance = _NEIGHBOR_CORRELATION ** torch.cdist(cells, cells)
    weighted_target = target @ input_covariance
    target_gram = weighted_target.mT @ weighted_target
    target_gram = F.normalize(target_gram.flatten(1)).view_as(target_gram)

    def compute_bases() -> tuple[Tensor, Tensor]:
        """Return the translated Gaussians [in, K, cells], and their dual basis under `input_covariance`."""
        basis = translate_gaussians(layer.compute_blur_kernel(), layer.compute_taps()).flatten(2)
        ridge = _RIDGE_PENALTY * torch.eye(layer.kernels).to(basis)
        return basis, torch.linalg.solve(basis @ input_covariance @ basis.mT + ridge, basis)

    optimizer = torch.optim.Adam([layer.raw_offsets], lr=0.08)
    with torch.enable_grad():
        for _ in range(_OFFSET_FIT_STEPS):
            basis, dual_basis = compute_bases()
            explained_energy = (dual_basis @ target_gram * basis).sum()
            (-explained_energy).backward(inputs=[layer.raw_offsets])
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        _, dual_basis = compute_bases()
        weight = weighted_target @ dual_basis.mT
        layer.weight.copy_(weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1))
        if layer.bias is not None and conv.bias is not None:
            layer.bias.copy_(conv.bias)


def _fit_to_output(layer: GaussianConv2d, inputs: Tensor, target_output: Tensor) -> None:
    """Update the mixing weights by ridge regression of the residual of `target_output` on the readings of `inputs`."""
    readings = torch.stack(layer.compute_readings(inputs), dim=2).flatten(1, 2)
    regressors, residuals = (  # [groups, channels, pixels]
        maps.transpose(0, 1).flatten(1).float().unflatten(0, (layer.groups, -1))
        for maps in (readings, target_output - layer.forward(inputs))
    )
    gram = (regressors @ regressors.mT).double()
    ridge = _RIDGE_PENALTY * gram.diagonal(dim1=1, dim2=2).mean() + torch.finfo(torch.float32).tiny
    regularized_gram = gram + ridge * torch.eye(regressors.shape[1]).to(gram)
    weight_update = torch.linalg.solve(regularized_gram, (regressors @ residuals.mT).double())
    layer.weight.add_(weight_update.mT.reshape(layer.weight.shape))
